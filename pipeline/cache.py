"""The place for files that can be made again."""

import os
from pathlib import Path

from pipeline.hashing import digest, digest_files

LARGE_FILE = 1 << 26


def cache_folder() -> Path:
    """$ALIGN_CACHE, or ~/.cache/align. Whoever writes there creates it."""
    return Path(os.environ.get("ALIGN_CACHE") or "~/.cache/align").expanduser().absolute()


def file_hash(path: Path) -> str:
    """Weights are hashed once for as long as the file stays untouched."""
    status = path.stat()
    if status.st_size < LARGE_FILE:
        return digest_files([path])
    note = cache_folder() / "hashes" / digest(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if not note.exists() or len(known := note.read_text()) != 64:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(known := digest_files([path]))
    return known
