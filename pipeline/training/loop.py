"""The loop that every training stage runs.

All randomness is drawn from the seed and the step's number, so a checkpoint needs no generator's state.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.console import progress, say
from pipeline.engine import layouts, memory
from pipeline.errors import Interrupted, UserError
from pipeline.hashing import number
from pipeline.outputs.workspace import CHECKPOINTS
from pipeline.settings.training import TrainingSettings
from pipeline.tokenization.corpus import Corpus
from pipeline.tokenization.examples import Example
from pipeline.training import checkpoints
from pipeline.training.metrics import recording
from pipeline.training.optimizer import Optimizer
from pipeline.training.signals import deferred_signals

SHOWN = ("loss", "accuracy", "reward", "kl", "length")


class Step(NamedTuple):
    number: int  # from 1
    indices: list[int]  # of the examples in the corpus
    examples: list[Example]


class Findings(NamedTuple):
    results: dict[str, Any]
    summary: list[str]
    samples: Sequence[dict[str, Any]] = ()
    offset: float | None = None  # a reward model's mean score


@dataclass(frozen=True)
class Method:
    """What a stage gives the loop."""

    learners: Sequence[Optimizer]  # the first one's network is the stage's result
    step: Callable[[Step], dict[str, Any]] | None  # trains on a batch and returns its metrics; a probe has none
    conclude: Callable[[], Findings]
    begin: Callable[[], None] = lambda: None  # runs before step 1, and so not when resuming
    state: dict[str, Any] = field(default_factory=dict)  # is checkpointed; a "stopped" entry ends the run


@lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(number(seed, "order", epoch)).permutation(count)


def batch(count: int, step: int, settings: TrainingSettings) -> list[int]:
    epoch, place = divmod(step - 1, math.ceil(count / settings.batch_size))
    start = place * settings.batch_size
    return list(shuffled(count, settings.seed, epoch)[start : start + settings.batch_size].tolist())


def total_steps(count: int, settings: TrainingSettings) -> int:
    return settings.max_steps or math.ceil(round(settings.epochs * math.ceil(count / settings.batch_size), 9))


def rate_share(step: int, total: int, settings: TrainingSettings) -> float:
    """The share of the peak rate. It is never 0, which would waste a step."""
    warmup = int(settings.warmup * total)
    if step <= warmup:
        return step / (warmup + 1)
    passed = (step - 1 - warmup) / (total - warmup)
    return {"constant": 1.0, "linear": 1 - passed, "cosine": (1 + math.cos(math.pi * passed)) / 2}[settings.schedule]


def conditions(method: Method) -> dict[str, Any]:
    """What may differ when a run is resumed, and then changes its rounding."""
    backbone = method.learners[0].network.backbone
    return {
        "processes": backbone.world.size,
        "device": backbone.world.device.type,
        "precision": backbone.world.precision,
        "threads": torch.get_num_threads(),
        "token budget": backbone.plan.token_budget,
    }


def resume(method: Method, folder: Path) -> int:
    """The number of steps that are done already."""
    path = method.learners[0].world.once(lambda: checkpoints.newest(folder / CHECKPOINTS))
    if path is None:
        method.begin()
        return 0
    saved = checkpoints.load(path)
    for learner, state in zip(method.learners, saved["learners"], strict=True):
        learner.load_state(state)
    method.state.update(saved["method"])
    then = saved["conditions"]
    changed = [f"{name} {then[name]} to {now}" for name, now in conditions(method).items() if then[name] != now]
    note = f" Rounding will differ from an unbroken run's: {', '.join(changed)}." if changed else ""
    say(f"Resuming after step {saved['step']}.{note}")
    return int(saved["step"])


def train(method: Method, corpus: Corpus, settings: TrainingSettings, folder: Path) -> int:
    """Returns the number of steps taken."""
    if method.step is None:
        return 0
    world, total = method.learners[0].world, total_steps(len(corpus), settings)
    done = resume(method, folder)
    memory.reset_peak(world.device)

    def save() -> None:
        state = {"step": done, "learners": [learner.state() for learner in method.learners], "method": method.state}
        state["conditions"] = conditions(method)
        world.once(lambda: checkpoints.save(folder / CHECKPOINTS, done, state, settings.keep_checkpoints))

    with (
        recording(folder, settings, done, world.is_main) as log,
        progress(settings.stage, total, done) as advance,
        deferred_signals(world) as received,
    ):
        while done < total and not method.state.get("stopped"):
            done, started = done + 1, time.perf_counter()
            indices, share = batch(len(corpus), done, settings), rate_share(done, total, settings)
            examples = [corpus[index] for index in indices]
            for learner in method.learners:
                learner.set_rate(share)
            metrics = {"step": done} | method.step(Step(done, indices, examples))
            tokens = metrics.pop("tokens", None) or sum(layouts.tree_size(example.sequences) for example in examples)
            metrics |= {
                "learning_rate": method.learners[0].peak_rate * share,
                "tokens": tokens,
                "tokens_per_second": round(tokens / (time.perf_counter() - started), 1),
                "peak_memory_gb": round(max(world.gather(memory.peak_bytes(world.device))) / 1e9, 3),
            }
            log(metrics)
            last = done == total or bool(method.state.get("stopped"))  # measuring the result can take long, too
            if received() or last or done % settings.checkpoint_every == 0:
                save()
                if kind := received():
                    raise Interrupted(
                        f"Stopped and saved after step {done} of {total}. The same command continues.", kind
                    )
            advance(1, "  ".join(f"{name} {metrics[name]:.3g}" for name in SHOWN if metrics.get(name) is not None))
    if not method.learners[0].updates:
        raise UserError("No update could be applied, for the reasons above, so there is no model to save.")
    return done
