"""Choosing tokens by inverting their distribution at numbers that are drawn beforehand, from each sample's seed."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from pipeline.sampling.sampler import Decoding, Sample
from pipeline.tokenization.rows import Tokens


@cache
def block_size(vocabulary: int) -> int:
    return max(size for size in range(1, math.isqrt(vocabulary) + 1) if vocabulary % size == 0)


def invert(weights: Tensor, points: Tensor) -> Tensor:
    """Where the running share of weights [N, V] passes points [N]: first the block, then the token within it."""

    def search(weights: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        ends = weights.double().cumsum(-1).contiguous()
        points = points.clamp(0, 1 - 1e-12) * ends[:, -1:]
        found = torch.searchsorted(ends, points, right=True).clamp_(max=ends.shape[1] - 1)
        return found, 1 - (ends.gather(1, found) - points) / weights.gather(1, found)

    size = block_size(weights.shape[1])
    block, within = search(weights.unflatten(1, (-1, size)).sum(-1), points.double()[:, None])
    members = block * size + torch.arange(size, device=weights.device)
    return (block * size + search(weights.gather(1, members), within)[0])[:, 0]


def pick(decoding: Decoding, logits: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """logits [N, V] and points [N] to the next tokens and their log-probabilities. The logits are used up."""
    weights = (logits.cpu() if logits.is_mps else logits).float()  # MPS has no float64
    if decoding.temperature not in (0, 1):
        weights.div_(decoding.temperature)
    weights.sub_(weights.amax(-1, keepdim=True)).exp_()
    total = weights.sum(-1)
    if decoding.top_p < 1:
        ordered, order = weights.sort(descending=True)
        weights.scatter_(1, order, ordered * (ordered.cumsum(-1) - ordered < decoding.top_p * total[:, None]))
    tokens = invert(weights, points.to(weights.device)) if decoding.temperature else weights.argmax(-1)
    return tokens, (weights.gather(1, tokens[:, None])[:, 0] / total).log()


class Draft:
    """A response that is being written."""

    def __init__(self, seed: int, decoding: Decoding) -> None:
        self.seed, self.decoding = seed, decoding
        self.watch: Callable[[Tokens], None] | None = None
        self.sample, self.is_done = Sample([], []), False

    @cached_property
    def points(self) -> np.ndarray:
        return np.random.default_rng(self.seed).random(self.decoding.max_new_tokens, np.float32)

    @property
    def tokens_left(self) -> int:
        return self.decoding.max_new_tokens - len(self.sample.tokens)

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        """What follows its end is ignored."""
        for token, logprob in zip(tokens, logprobs, strict=True):
            if self.is_done:
                return
            self.sample.tokens.append(token)
            self.sample.logprobs.append(logprob)
            self.is_done = token in self.decoding.stop_tokens or math.isnan(logprob) or not self.tokens_left
            if self.watch and not math.isnan(logprob):
                self.watch(self.sample.tokens)


def next_points(drafts: Sequence[Draft], steps: int) -> np.ndarray:
    """[steps, drafts]. A draft that is done gets its first ones again."""
    starts = [0 if draft.is_done else len(draft.sample.tokens) for draft in drafts]
    return np.stack([draft.points[start : start + steps] for draft, start in zip(drafts, starts, strict=True)], 1)


def write(drafts: Sequence[Draft], tokens: Tensor, logprobs: Tensor) -> None:
    """Appends [steps, drafts] of each. Only here does sampling wait for the device."""
    for draft, *chosen in zip(drafts, tokens.T.tolist(), logprobs.T.tolist(), strict=True):
        draft.extend(*chosen)
