"""The batch size, epochs and rate of a run that names none. docs/training.md states the rules, with their evidence."""

import math

import numpy as np

from pipeline.methods.method import Method, TrainingSettings

SMALLEST_BATCH, LARGEST_BATCH = 4, 128
SHORT_RUN, LONG_RUN = 32, 1000  # steps
MOST_EPOCHS = 4  # beyond this, a model learns its examples by heart
NEARLY = 0.2  # of an epoch. A run that falls short by less gets no further one
WIDTH_OF_8B = 4096


def batch_size(examples: int) -> int:
    """The power of two nearest to half the square root, so that more data buys both more steps and steadier ones."""
    return int(np.clip(2 ** round(math.log2(math.sqrt(examples) / 2)), SMALLEST_BATCH, LARGEST_BATCH))


def epochs(method: Method, steps_in_epoch: int) -> int:
    """Enough to fill a short run. A method that samples new answers on each visit has none to learn by heart."""
    needed = max(1, math.ceil(method.fewest_steps / steps_in_epoch - NEARLY))
    return needed if method.samples else min(needed, MOST_EPOCHS)


def learning_rate(settings: TrainingSettings, steps: int, width: int) -> float:
    """A straight line between the two ends, with steps and rate on log scales. `width` is the model's hidden size."""
    ends = settings.rates().full if settings.full else settings.rates().lora
    rate = math.exp(np.interp(math.log(steps), np.log([SHORT_RUN, LONG_RUN]), np.log(ends)))
    if settings.full:  # the same change in each weight moves a wider layer's output further
        rate *= min(1, WIDTH_OF_8B / width)
    return float(f"{rate:.1e}")
