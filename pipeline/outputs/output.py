"""A finished stage, as read from its folder."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.data.conversations import Conversations
from pipeline.errors import UserError
from pipeline.outputs.upgrade import upgraded

FORMAT = 3
MANIFEST = "manifest.json"
RUN = "run.json"  # stands in a folder from the start of a run until its manifest does
METRICS = "metrics.jsonl"
WATCHED = "watched.jsonl"
ROLLOUTS = "rollouts.jsonl"
CURVES = "curves.png"
PROMPTS = "trained_prompts.txt"


@dataclass(frozen=True)
class Output:
    """It can stand wherever a path can, so one stage's result is the next one's `model`."""

    path: Path
    manifest: dict[str, Any] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        """A report's summary says where it was written, and it may have moved since."""
        then, now = (f"Open {Path(out, 'report.html')} " for out in (self.written_to, self.path))
        return "\n".join([*(line.replace(then, now) for line in self.manifest["summary"]), f"Saved in {self.path}"])

    @property
    def written_to(self) -> str:
        return str(self.manifest.get("settings", {}).get("out", self.path))

    def to_json(self) -> dict[str, Any]:
        return {"stage": self.stage, "out": str(self.path), **self.results}

    @property
    def stage(self) -> str:
        return str(self.manifest["stage"])

    @property
    def results(self) -> dict[str, Any]:
        return dict(self.manifest["results"])

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_log(self.path / METRICS)

    @property
    def watched(self) -> list[dict[str, Any]]:
        return read_log(self.path / WATCHED)

    def trained_prompts(self) -> Conversations:
        """Those that this stage or any before it learnt from. Format 1 lists only their first questions."""
        try:
            with (self.path / PROMPTS).open("rb") as file:
                return Conversations.of([int(word, 16) for word in line.split()] for line in file if line.strip())
        except (OSError, ValueError, OverflowError):
            raise UserError(
                f"{self.path / PROMPTS} is missing or damaged. Restore it, or run that stage again."
            ) from None


def read_log(path: Path) -> list[dict[str, Any]]:
    """A last line that is still being written is left out."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def trained_prompts(outputs: Iterable[Output | None]) -> Conversations:
    """What any of these models learnt from. None stands for a model that no stage made."""
    return sum((output.trained_prompts() for output in outputs if output), Conversations())


def write_prompts(folder: Path, prompts: Conversations) -> None:
    with (folder / PROMPTS).open("w") as file:
        file.writelines(" ".join(f"{point:016x}" for point in path) + "\n" for path in prompts.distinct())


def read_record(path: Path) -> dict[str, Any] | None:
    """A manifest or a run's record. None if there is none, or if the file is some other program's."""
    if not path.is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is damaged. Restore it, or remove the folder and run that stage again.") from None
    if not isinstance(record, dict) or not {"format", "stage", "identity"} <= record.keys():
        return None
    if record["format"] > FORMAT:
        raise UserError(f"{path.parent} was written by a newer version of align (format {record['format']}). Upgrade.")
    return upgraded(record)


def read_output(path: Path) -> Output | None:
    manifest = read_record(path / MANIFEST)
    return Output(path, manifest) if manifest else None
