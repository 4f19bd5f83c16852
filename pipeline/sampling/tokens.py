"""Choosing tokens by inverting their distribution at numbers that are drawn beforehand, from each sample's seed."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from pipeline.sampling.sampler import Decoding, Sample
from pipeline.tensors import to_device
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


class TokenSampler:
    def __init__(self, seeds: Sequence[int], decoding: Decoding, watch: Callable[[Tokens], None] | None) -> None:
        count = decoding.max_new_tokens
        self.draws = np.stack([np.random.default_rng(seed).random(count, np.float32) for seed in seeds])
        self.decoding, self.watch = decoding, watch
        self.samples = [Sample([], []) for _ in seeds]
        self.step = 0

    def done(self, row: int) -> bool:
        tokens, logprobs = self.samples[row]
        if not tokens:
            return False
        stopped = tokens[-1] in self.decoding.stop_tokens or math.isnan(logprobs[-1])
        return stopped or len(tokens) == self.decoding.max_new_tokens

    def pick(self, logits: Tensor, rows: list[int]) -> tuple[Tensor, Tensor]:
        """logits [len(rows), V] to the next tokens and their log-probabilities. The logits are used up."""
        weights = (logits.cpu() if logits.is_mps else logits).float()  # MPS has no float64
        weights.div_(self.decoding.temperature or 1)
        weights.sub_(weights.amax(-1, keepdim=True)).exp_()
        total = weights.sum(-1)
        if self.decoding.top_p < 1:
            ordered, order = weights.sort(descending=True)
            weights.scatter_(1, order, ordered * (ordered.cumsum(-1) - ordered < self.decoding.top_p * total[:, None]))
        if self.decoding.temperature:
            tokens = invert(weights, to_device(self.draws[rows, self.step], weights.device))
        else:
            tokens = weights.argmax(-1)
        return tokens, (weights.gather(1, tokens[:, None])[:, 0] / total).log()

    def choose(self, logits: Tensor, rows: list[int]) -> Tensor:
        """Picks the next tokens, and adds them to those rows' samples."""
        tokens, logprobs = self.pick(logits, rows)
        chosen = torch.stack([tokens.double(), logprobs.double()], 1).tolist()  # the step's one wait for the device
        for row, (token, logprob) in zip(rows, chosen, strict=True):
            if not self.done(row):
                self.samples[row].tokens.append(int(token))
                self.samples[row].logprobs.append(logprob)
        self.step += 1
        if self.watch and not math.isnan(self.samples[0].logprobs[-1]):
            self.watch(self.samples[0].tokens)
        return tokens.to(logits.device)
