"""Which examples a step takes, and at what rate. Both follow from the seed and the step's number."""

import math
from functools import lru_cache

import numpy as np

from pipeline.hashing import number
from pipeline.settings.training import TrainingSettings


@lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(number(seed, "order", epoch)).permutation(count)


def batch(count: int, step: int, settings: TrainingSettings) -> list[int]:
    epoch, place = divmod(step - 1, math.ceil(count / settings.batch_size))
    start = place * settings.batch_size
    return list(shuffled(count, settings.seed, epoch)[start : start + settings.batch_size].tolist())


def total_steps(count: int, settings: TrainingSettings) -> int:
    return settings.max_steps or math.ceil(round(settings.epochs * math.ceil(count / settings.batch_size), 9))


def revisits(count: int, settings: TrainingSettings) -> bool:
    """Whether the run goes past its first epoch."""
    return total_steps(count, settings) > math.ceil(count / settings.batch_size)


def rate_share(step: int, total: int, settings: TrainingSettings) -> float:
    """The share of the peak rate. It is never 0, which would waste a step."""
    warmup = int(settings.warmup * total)
    if step <= warmup:
        return step / (warmup + 1)
    passed = (step - 1 - warmup) / (total - warmup)
    return {"constant": 1.0, "linear": 1 - passed, "cosine": (1 + math.cos(math.pi * passed)) / 2}[settings.schedule]
