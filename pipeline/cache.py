"""The place for files that can be made again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """$ALIGN_CACHE, or ~/.cache/align. Whoever writes there creates it."""
    return Path(os.environ.get("ALIGN_CACHE") or "~/.cache/align").expanduser().absolute()
