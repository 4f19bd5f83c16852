"""Content hashes, which key caches and decide whether a stage must run again."""

import hashlib
import json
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


def number(*values: object) -> int:
    """A stable 63-bit hash, for seeds and compact keys."""
    return int(digest(*values)[:16], 16) >> 1
