"""The models that a run wrote as it was watched, told apart from anything else in `snapshots/`."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pipeline.errors import UserError
from pipeline.outputs.output import MANIFEST, read_record
from pipeline.outputs.work_files import set_aside

SNAPSHOTS = "snapshots"


def snapshots_in(folder: Path) -> dict[int, Path]:
    """By step."""
    found = {}
    for path in (folder / SNAPSHOTS).glob("step-*"):
        with suppress(UserError):  # a manifest that cannot be read may be the user's
            step = (read_record(path / MANIFEST) or {}).get("snapshot")
            if path.name == f"step-{step}" and step and not path.is_symlink():
                found[step] = path
    return found


def remove_snapshot(path: Path) -> None:
    """What the user has put in it stays."""
    for name in [*(read_record(path / MANIFEST) or {}).get("files", ()), MANIFEST]:
        (path / Path(name).name).unlink(missing_ok=True)
    with suppress(OSError):
        path.rmdir()


def remove_snapshots(folder: Path, but: Collection[int] = ()) -> None:
    doomed = [path for step, path in snapshots_in(folder).items() if step not in but]
    for path in doomed:
        remove_snapshot(path)
    if doomed:
        with suppress(OSError):
            (folder / SNAPSHOTS).rmdir()


def place_snapshot(whole: Path, folder: Path, step: int) -> None:
    """Moves a finished snapshot to its place in an output folder."""
    if (folder / SNAPSHOTS).is_file():
        set_aside(folder / SNAPSHOTS)
    (target := folder / SNAPSHOTS / f"step-{step}").parent.mkdir(exist_ok=True)
    if step in snapshots_in(folder):
        remove_snapshot(target)
    if os.path.lexists(target):
        set_aside(target)
    whole.rename(target)


def replace_snapshots(out: Path, source: Path, steps: Collection[int]) -> None:
    """Leaves in `out` only those of the run that worked in `source`. It can be repeated after a kill."""
    remove_snapshots(out, but=steps)
    if source != out:
        for step, path in snapshots_in(source).items():
            place_snapshot(path, out, step)
        with suppress(OSError):
            (source / SNAPSHOTS).rmdir()
