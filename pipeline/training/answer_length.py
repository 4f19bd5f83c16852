"""A limit on new tokens within which the normal answers of the data and of the starting model end."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.console import say
from pipeline.hashing import number
from pipeline.sampling.sampler import Decoding, Request, Sampler
from pipeline.tokenization.rows import Tokens

PROBED_PROMPTS = 16
NORMAL_SHARE = 0.9  # of the answers. The others may be loops that never end
HEADROOM = 1.5


def normal_length(lengths: Sequence[float]) -> float:
    return float(np.quantile(lengths, NORMAL_SHARE, method="lower")) if lengths else 0


def sampled_lengths(sampler: Sampler, prompts: Sequence[Tokens], decoding: Decoding, most: int) -> list[float]:
    """Infinity for an answer that does not stop. The limit doubles, up to `most`, until the normal ones do."""
    requests = [Request(prompts[index % len(prompts)], [number("length", index)]) for index in range(PROBED_PROMPTS)]
    lengths = [math.inf] * len(requests)
    while True:
        going = [index for index, length in enumerate(lengths) if length == math.inf]
        for index, (sample,) in zip(going, sampler.sample([requests[index] for index in going], decoding), strict=True):
            if sample.tokens[-1] in decoding.stop_tokens:
                lengths[index] = len(sample.tokens)
        if normal_length(lengths) < math.inf or decoding.max_new_tokens >= most:
            return lengths
        decoding = replace(decoding, max_new_tokens=min(2 * decoding.max_new_tokens, most))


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
