"""What every file format shares: opening a file, its rows' form, and the words for a fault in it."""

import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.data import limits
from pipeline.errors import UserError

NumberedRow = tuple[int, dict[str, Any]]  # the line on which a row starts, and its values by column name

IN_MEMORY = "(in memory)"  # ends the name of rows that are passed in Python
NOT_UTF8 = re.compile("[\x00\udc80-\udcff]")


class LeftOut(str):
    """Names a part of a source that holds no rows for us, such as a title, another sheet or a held-out file."""


Rows = Iterator[NumberedRow | LeftOut]


def place_of(path: Path | str, line: int) -> str:
    return f"{path}, {'row' if str(path).endswith(IN_MEMORY) else 'line'} {line}"


def malformed(path: Path | str, line: int, cause: object) -> UserError:
    return UserError(f"{place_of(path, line)}: {str(cause).rstrip('.')}.")


def open_binary(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def pieces(path: Path, size: int) -> Iterator[tuple[int, str]]:
    """A UTF-8 file's lines with their numbers. One of more than `size` characters comes in several pieces."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    line, at_start = 1, True
    with opener(path, "rt", encoding="utf-8", errors="surrogateescape") as file:
        while piece := file.readline(size):
            if bad := NOT_UTF8.search(piece):
                cause = "this is not UTF-8 text. Save the file as UTF-8"
                if bad[0] == "\x00":
                    cause = "the text holds a NUL byte, as UTF-16 does. Save the file as UTF-8, or remove the byte"
                raise malformed(path, line, cause)
            yield line, piece.lstrip("\ufeff") if at_start else piece  # files joined with `cat` keep their marks
            if at_start := piece.endswith("\n"):
                line += 1


def lines(path: Path) -> Iterator[str]:
    for line, piece in pieces(path, limits.ROW_CHARACTERS + 1):
        if len(piece) > limits.ROW_CHARACTERS:
            raise malformed(path, line, limits.ROW_TOO_LARGE)
        yield piece
