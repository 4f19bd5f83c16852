"""Content hashes, which key caches and decide whether a stage must run again."""

import hashlib
import json
import zlib
from collections.abc import Iterable
from pathlib import Path

ENCODER = json.JSONEncoder(sort_keys=True, default=str)


def digest(*values: object) -> str:
    return hashlib.sha256(ENCODER.encode(values).encode()).hexdigest()


def digest_files(paths: Iterable[Path]) -> str:
    hashes = []
    for path in paths:
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(hashes)


def checksum(path: Path) -> int:
    """Finds damage, and is far quicker than a digest."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


def number(*values: object) -> int:
    """A stable 63-bit hash, for seeds and compact keys."""
    return int(digest(*values)[:16], 16) >> 1
