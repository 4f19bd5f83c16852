"""Checkpoints: one file of tensors and plain values each, written beside the others and then renamed."""

import errno
import zipfile
from pathlib import Path
from typing import Any

import torch

from pipeline.console import say
from pipeline.errors import UserError, first_line
from pipeline.outputs.workspace import flush, flush_names


def save(folder: Path, step: int, state: dict[str, Any], keep: int) -> None:
    draft = folder / "partial"
    try:
        folder.mkdir(exist_ok=True)
        with draft.open("wb") as file:
            torch.save(state, file)
        flush(draft)
        draft.replace(folder / f"step-{step:09d}.pt")
        flush_names(folder)
    except (OSError, RuntimeError) as error:  # torch reports a short write as a RuntimeError
        draft.unlink(missing_ok=True)
        cause = first_line(error.__context__ if isinstance(error.__context__, OSError) else error)
        raise UserError(
            f"The checkpoint could not be written in {folder}: {cause}. Free some space and repeat the command, "
            "which resumes from the checkpoint before."
        ) from None
    for old in sorted(folder.glob("step-*.pt"))[:-keep]:
        old.unlink()


def is_whole(path: Path) -> bool:
    """torch.load does not check the checksums that torch.save writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except OSError as error:
        if error.errno not in (None, errno.EINVAL):  # a file that cannot be read just now may well be whole
            raise
        return False
    except Exception:  # a changed bit can name any compression or encryption, each with errors of its own
        return False


def newest(folder: Path) -> Path | None:
    """The latest checkpoint that is whole. Damaged later ones are removed, so that they push no good one out."""
    found = sorted(folder.glob("step-*.pt"), reverse=True)
    good = next((path for path in found if is_whole(path)), None)
    if found and not good:
        raise UserError(f"Every checkpoint in {folder} is damaged. Remove that folder to start again.")
    for damaged in found[: found.index(good)] if good else []:
        say(f"{damaged} is damaged, so the one before it is used.")
        damaged.unlink()
    return good


def load(path: Path) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    except Exception as error:  # pickle and torch raise many kinds
        raise UserError(f"{path} is not a checkpoint of plain values, and was not run. Remove it.") from error
