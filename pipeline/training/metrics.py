"""The record of a run's steps: metrics.jsonl, and any trackers."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.distributed.launch import accelerate_state
from pipeline.errors import UserError, first_line
from pipeline.outputs.output import METRICS
from pipeline.settings.training import TrainingSettings


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise UserError(f"The tracker {name} is not installed. Run `pip install {name}`.")


def start_tracker(name: str, settings: TrainingSettings, done: int) -> Any:
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    accelerate_state(settings.device == "cpu")
    kind = LOGGER_TYPE_TO_CLASS[name]
    try:
        if name == "tensorboard":  # it hides the points of lost steps, and would show settings as a run of their own
            tracker = kind(name, settings.out, purge_step=done + 1)
            tracker.start()
        else:
            tracker = kind(f"align-{settings.stage}")
            tracker.start()
            tracker.store_init_configuration(
                {key: str(value) for key, value in settings.model_dump(mode="json").items()}
            )
    except Exception as error:  # each tracker raises kinds of its own
        raise UserError(f"The tracker {name} did not start: {first_line(error)}. Mend that, or drop it.") from error
    return tracker


@contextmanager
def recording(folder: Path, settings: TrainingSettings, done: int, active: bool) -> Iterator[Callable[..., None]]:
    """Yields `log(metrics)`. Lines past step `done` are from work that was lost, and are dropped."""
    if not active:
        yield lambda _: None
        return
    with ExitStack() as stack:
        file = stack.enter_context((folder / METRICS).open("ab"))
        with (folder / METRICS).open("rb") as earlier:
            file.truncate(sum(len(earlier.readline()) for _ in range(done)))
        trackers = [start_tracker(name, settings, done) for name in settings.trackers]
        for tracker in trackers:
            stack.callback(tracker.finish)

        def log(metrics: dict[str, Any]) -> None:
            numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
            finite = {name: value for name, value in numbers.items() if math.isfinite(value)}
            file.write(json.dumps(metrics | dict.fromkeys(numbers.keys() - finite.keys())).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of these lines
            for tracker in trackers:
                tracker.log(finite, step=metrics["step"])

        yield log
