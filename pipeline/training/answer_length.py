"""A limit on new tokens within which the normal answers of the data and of the starting model end."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.console import say
from pipeline.episodes.rolling_out import LocalActor, Task, roll_out
from pipeline.hashing import number
from pipeline.tokenization.rows import Tokens

PROBED_PROMPTS = 16
NORMAL_SHARE = 0.9  # of the answers. The others may be loops that never end
HEADROOM = 1.5


def normal_length(lengths: Sequence[float]) -> float:
    return float(np.quantile(lengths, NORMAL_SHARE, method="lower")) if lengths else 0


def sampled_lengths(actor: LocalActor, prompts: Sequence[Tokens], most: int) -> list[float]:
    """Infinity for an answer that does not stop. The limit doubles, up to `most`, until the normal ones do."""
    tasks = [Task([number("length", index)], prompt=prompts[index % len(prompts)]) for index in range(PROBED_PROMPTS)]
    lengths = [math.inf] * len(tasks)
    while True:
        going = [index for index, length in enumerate(lengths) if length == math.inf]
        for index, (episode,) in zip(going, roll_out(actor, [tasks[index] for index in going]), strict=True):
            if episode.stopped:
                lengths[index] = episode.length
        limit = actor.decoding.max_new_tokens
        if normal_length(lengths) < math.inf or limit >= most:
            return lengths
        actor = replace(actor, decoding=replace(actor.decoding, max_new_tokens=min(2 * limit, most)))


def fitting_limit(in_data: Sequence[float], sampled: Sequence[float], least: int, most: int) -> int:
    """From the lengths of the data's responses and of the model's own. `least` is the setting's default."""
    stopped = [length for length in sampled if length < math.inf]
    if normal_length(sampled) == math.inf:
        say(
            f"Only {len(stopped)} of {len(sampled)} answers of the starting model stop within {most:,} tokens. If its "
            "answers are meant to be longer, raise --max-length and --max-new-tokens."
        )
    needed = HEADROOM * max(normal_length(in_data), normal_length(stopped))
    return max(least, math.ceil(min(needed, most)))
