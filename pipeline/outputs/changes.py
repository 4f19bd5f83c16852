"""The record of what changed while a run was unfinished, when `--resume` let it go on."""

from pathlib import Path
from typing import Any

from pipeline.outputs.identity import changed_entries
from pipeline.outputs.output import PROMPTS, Output

Change = dict[str, Any]  # what, after_step, was and now

PROGRESS = ".align-progress"  # holds the prompts that an unfinished run has trained on so far


def with_changes(earlier: list[Change], old: dict[str, Any], new: dict[str, Any], step: int) -> list[Change]:
    """A reward or data that never got as far as a checkpoint left no trace in the model, and leaves none here."""
    changes = [change for change in earlier if change["after_step"] < step]
    trained_with = old | {change["what"]: change["was"] for change in earlier if change["after_step"] >= step}
    return changes + [
        {"what": name, "after_step": step, "was": trained_with.get(name), "now": new.get(name)}
        for name in changed_entries(trained_with, new)
    ]


def describe(change: Change) -> str:
    flag = change["what"].removesuffix("_function").replace("_", "-")
    return f"--{flag} changed after step {change['after_step']}."


def progress_of(folder: Path) -> Output | None:
    """The unfinished run in `folder`, as an ancestor of itself: its data may have changed since it trained."""
    return Output(folder / PROGRESS, {}) if (folder / PROGRESS / PROMPTS).exists() else None
