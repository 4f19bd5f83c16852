"""The batch size, epochs and rate of a run that names none. docs/training.md states the rules, with their evidence."""

import math

import numpy as np

from pipeline.data.uses import Purpose
from pipeline.settings.training import DpoSettings, KtoSettings, TrainingSettings

SMALLEST_BATCH, LARGEST_BATCH = 4, 128
SHORT_RUN, LONG_RUN = 32, 1000  # steps
MOST_EPOCHS = 4  # beyond this, a model learns its examples by heart
NEARLY = 0.2  # of an epoch. A run that falls short by less gets no further one
WIDTH_OF_8B = 4096

# For a short run and for a long one. The first are measured on small models, and the second are published for large
# ones: LoRA's by tinker-cookbook, and the others by Lambert et al. 2024 (Tulu 3).
LORA_RATES = {"sft": (5e-4, 2e-4), "reward": (3e-4, 3e-4), "dpo": (1e-4, 1e-5), "ppo": (3e-4, 2e-5)}
FULL_RATES = {"sft": (2e-5, 5e-6), "reward": (1e-5, 3e-6), "dpo": (1e-6, 5e-7), "ppo": (2e-6, 3e-7)}
ANCHORED_RATES = (8e-4, 1e-5)  # for DPO with LoRA. Without its anchor, half of the first makes it write garbage


def batch_size(examples: int) -> int:
    """The power of two nearest to half the square root, so that more data buys both more steps and steadier ones."""
    return int(np.clip(2 ** round(math.log2(math.sqrt(examples) / 2)), SMALLEST_BATCH, LARGEST_BATCH))


def epochs(stage: Purpose, steps_in_epoch: int) -> int:
    """Enough to fill a short run, or two for a reward model, whose head starts from nothing.

    PPO samples new answers on each visit, so it has none to learn by heart.
    """
    needed = max(1, math.ceil(SHORT_RUN * (2 if stage == "reward" else 1) / steps_in_epoch - NEARLY))
    return needed if stage == "ppo" else min(needed, MOST_EPOCHS)


def learning_rate(settings: TrainingSettings, steps: int, width: int) -> float:
    """A straight line between the two ends, with steps and rate on log scales. `width` is the model's hidden size."""
    ends = (FULL_RATES if settings.full else LORA_RATES)["dpo" if settings.stage == "kto" else settings.stage]
    if isinstance(settings, DpoSettings | KtoSettings) and settings.anchor_strength >= 1 and not settings.full:
        ends = ANCHORED_RATES
    rate = math.exp(np.interp(math.log(steps), np.log([SHORT_RUN, LONG_RUN]), np.log(ends)))
    if settings.full:  # the same change in each weight moves a wider layer's output further
        rate *= min(1, WIDTH_OF_8B / width)
    return float(f"{rate:.1e}")
