"""An unfinished run's files in its output folder, told apart from the user's."""

import json
import os
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from pipeline.console import say
from pipeline.outputs.changes import PROGRESS
from pipeline.outputs.output import MANIFEST, METRICS, RUN, read_record

CHECKPOINTS = "checkpoints"
CHECKPOINT = re.compile(r"step-(\d{9})(\.pt)?")
PARTIAL_CHECKPOINT = "partial"
# These are removed whole, so they have names that a user would not choose.
DRAFT = ".align-draft"  # the result is written here, and moves up once it is whole
REPLACEMENT = ".align-replacement"  # a run works here while the folder still holds another run's result
LOCK = ".align-lock"
FORMER_DRAFT, FORMER_REPLACEMENT = "draft", "replacement"  # in releases up to 0.2.0


def replacement_folder(out: Path) -> Path:
    """An earlier release's unfinished replacement goes on where it is. Any other folder of that name is the user's."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        record = json.loads((out / FORMER_REPLACEMENT / RUN).read_bytes())
        is_replacement = (record["format"] == 1 and "identity" in record) or record["is_replacement"]
        if is_replacement and ((out / MANIFEST).exists() or (out / RUN).exists()):
            return out / FORMER_REPLACEMENT
    return out / REPLACEMENT


def saved_step(folder: Path) -> int:
    """That of the newest checkpoint, or 0."""
    names = (CHECKPOINT.fullmatch(path.name) for path in (folder / CHECKPOINTS).glob("*"))
    return max((int(name[1]) for name in names if name), default=0)


def remove_work(folder: Path) -> None:
    """Remove a run's checkpoints and drafts, and nothing that the user has put beside them."""
    for path in (folder / CHECKPOINTS).glob("*"):
        if CHECKPOINT.fullmatch(path.name) or path.name == PARTIAL_CHECKPOINT:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
    with suppress(OSError):
        (folder / CHECKPOINTS).rmdir()
    for name in (DRAFT, PROGRESS):
        shutil.rmtree(folder / name, ignore_errors=True)


def logs_of(record: dict[str, Any] | None) -> list[str]:
    """The files that a run writes as it goes."""
    return [METRICS, *(Path(name).name for name in (record or {}).get("logs", ()))]


def discard_work(folder: Path) -> None:
    """Remove all that an unfinished run has made, but its record."""
    remove_work(folder)
    for name in logs_of(read_record(folder / RUN)):
        (folder / name).unlink(missing_ok=True)


def is_whole_draft(draft: Path) -> bool:
    if draft.name == DRAFT:
        return bool(read_record(draft / MANIFEST))
    with suppress(OSError, ValueError, TypeError, KeyError):  # an earlier release's, or else a folder of the user's
        manifest, run = (json.loads(path.read_bytes()) for path in (draft / MANIFEST, draft.parent / RUN))
        return bool(manifest["format"] == 1 and manifest["identity"] == run["identity"])
    return False


def set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    say(f"The result has a {path.name} of its own, so yours is now {kept}.")
