"""A recipe replaces a stage's result unasked only if it made that result, and never discards an unfinished run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.hashing import digest
from pipeline.outputs.output import read_output
from pipeline.outputs.workspace import unfinished_records

MARK = ".recipe"


def signature(recipe: Path, out: Path) -> str | None:
    """Of the finished result in `out` as this recipe's. It stays the same if both are moved together."""
    if not (output := read_output(out)):
        return None
    return digest(
        os.path.relpath(recipe.resolve(), out.resolve()), output.manifest["finished"], output.manifest["identity"]
    )


def is_marked(recipe: Path, out: Path) -> bool:
    with suppress(OSError):
        return (out / MARK).read_text() == signature(recipe, out)
    return False


@contextmanager
def owning(recipe: Path, settings: Any) -> Iterator[Any]:
    """Yields the settings to run a stage with, and marks any new result afterwards."""
    if not hasattr(settings, "out"):
        yield settings
        return
    out, before = settings.out, signature(recipe, settings.out)
    if "overwrite" not in settings.model_fields_set and is_marked(recipe, out) and not unfinished_records(out):
        settings = settings.model_copy(update={"overwrite": True})
    yield settings
    if (after := signature(recipe, out)) and after != before:
        (out / MARK).write_text(after)
