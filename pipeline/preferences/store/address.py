"""Telling a store from other data, without loading a database library."""

import os
import re
from pathlib import Path

DATABASE_URL = re.compile(r"(sqlite|postgres(ql)?|mysql|mariadb|mssql|oracle)(\+\w+)?://", re.IGNORECASE)
SQLITE_HEADER = b"SQLite format 3\x00"
ENDINGS = (".db", ".sqlite", ".sqlite3")


def is_sqlite(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(SQLITE_HEADER)) == SQLITE_HEADER
    except OSError:
        return False


def is_store(address: str) -> bool:
    """A missing or damaged file with a store's ending counts too, so that the error speaks of a store."""
    if DATABASE_URL.match(address):
        return True
    path = Path(os.path.expanduser(address))
    return (path.suffix.lower() in ENDINGS and not os.path.isdir(path)) or is_sqlite(path)
