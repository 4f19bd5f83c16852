"""The two ways to lay token sequences out for a forward pass.

*Plain* is one right-padded row for each sequence. It serves every model, and is the reference.
*Shared* is one row that holds the sequences' prefix tree in depth-first order, so that a common prompt is
computed once and nothing is padded. A token's position is its depth, and it attends to its ancestors.
"""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from pipeline.engine import kernels
from pipeline.engine.kernels import to_device

T = TypeVar("T")
Tokens = list[int]

ATTENTION = "align_shared"
# Attention is all that mixes these models' tokens, and they hand it their window and soft cap. Each is tested.
EXACT_MODELS = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text"),
    *("phi", "phi3", "gpt2", "gpt_neox", "olmo2", "granite", "smollm3", "cohere"),
)
BLOCK = {"cpu": 64, "cuda": 1024}  # queries in one attention call
DEEP = 256  # past this mean depth little of a block is masked, and a CPU is faster on three times the queries


class TokenRow(NamedTuple):
    tokens: Tokens
    at: Sequence[int]  # the positions that the caller wants a result for


class Options(NamedTuple):
    """How one layer attends."""

    layer: int
    scale: float | None
    window: int | None
    softcap: float | None


def dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **given: Any) -> tuple[Tensor, None]:
    """transformers builds no mask for this implementation, and hands it the `attend` given to the model."""
    options = Options(module.layer_idx, given.get("scaling"), given.get("sliding_window"), given.get("softcap"))
    return given["attend"](query, key, value, options), None


AttentionInterface.register(ATTENTION, dispatch)


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: Options) -> Tensor:
    """query [B, heads, Q, D], key and value [B, key heads, K, D], bias [..., Q, K] of 0 or -inf."""
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and (options.softcap or query.is_cuda):  # CUDA's fused kernels take a mask or groups, not both
        key, value, repeats = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1), 1
    if not options.softcap:
        return scaled_dot_product_attention(query, key, value, bias, scale=options.scale, enable_gqa=repeats > 1)
    scores = query @ key.mT * (options.scale or query.shape[-1] ** -0.5)
    weights = (torch.tanh(scores / options.softcap) * options.softcap + bias).softmax(-1, dtype=torch.float32)
    return weights.to(value.dtype) @ value


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def common_length(first: Tokens, second: Tokens) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def tree_size(sequences: Sequence[Tokens]) -> int:
    return sum(map(len, sequences)) - sum(common_length(*pair) for pair in pairwise(sorted(sequences)))


@dataclass
class Tree:
    """Node j is visible from node i when j <= i < ends[j]."""

    tokens: np.ndarray  # [T]
    depths: np.ndarray  # [T]
    ends: np.ndarray  # [T], one past each node's last descendant
    paths: list[np.ndarray]  # the nodes of each sequence
    plans: dict[int | None, tuple[Tensor, list[Tensor]]] = field(default_factory=dict)
    runs: tuple[Tensor, tuple[Tensor, Tensor, int, int]] | None = None

    @classmethod
    def of(cls, sequences: Sequence[Tokens]) -> "Tree":
        tokens, depths, ends = np.zeros((3, sum(map(len, sequences))), dtype=np.int64)
        paths = [np.arange(0)] * len(sequences)
        count, previous = 0, None
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            common = 0 if previous is None else common_length(sequences[previous], sequence)
            fresh = np.arange(count, count + len(sequence) - common)
            tokens[fresh], depths[fresh] = sequence[common:], np.arange(common, len(sequence))
            paths[index] = np.concatenate([paths[previous or 0][:common], fresh])
            count, previous = count + len(fresh), index
            ends[paths[index]] = count
        return cls(tokens[:count], depths[:count], ends[:count], paths)

    def inputs(self, device: torch.device) -> dict[str, Any]:
        tokens, depths = (to_device(values, device)[None] for values in (self.tokens, self.depths))
        return {"input_ids": tokens, "position_ids": depths, "attend": self.attend}

    def plan(self, window: int | None, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        """For blocks of queries: the keys that any of them can see, all in one index, and each block's bias."""
        keys, biases = [], []
        size = BLOCK[like.device.type] * (3 if like.is_cpu and self.depths.mean() > DEEP else 1)
        for start in range(0, len(self.tokens), size):
            queries = np.arange(start, min(start + size, len(self.tokens)))[:, None]
            seen = np.flatnonzero(self.ends[: start + size] > start)
            visible = (seen <= queries) & (queries < self.ends[seen])
            if window:
                visible &= self.depths[queries] - self.depths[seen] < window
            needed = visible.any(0)
            keys.append(seen[needed])
            biases.append(as_bias(to_device(np.ascontiguousarray(visible[:, needed]), like.device), like.dtype))
        return to_device(np.concatenate(keys), like.device), biases

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """[1, heads, T, D] in, [1, T, heads, D] out."""
        shape = query.shape[1], key.shape[1], query.shape[3]
        fused = not options.softcap and runs_work(value.device, value.dtype, *shape)
        return (self.attend_in_runs if fused else self.attend_in_blocks)(query, key, value, options)

    def attend_in_runs(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """The nodes that a sequence adds to the tree are a run of queries, whose keys are that sequence's path."""
        if self.runs is None:
            paths, ends = [], [0]
            for path in sorted(self.paths, key=lambda path: path[-1]):
                if path[-1] >= ends[-1]:
                    paths.append(path)
                    ends.append(int(path[-1]) + 1)
            lengths = [len(path) for path in paths]
            starts = [to_device(own, query.device, torch.int32) for own in (ends, np.cumsum([0, *lengths]))]
            bounds = starts[0], starts[1], int(np.diff(ends).max()), max(lengths)
            self.runs = to_device(np.concatenate(paths), query.device), bounds
        index, bounds = self.runs
        keys, values = (each[0].transpose(0, 1).index_select(0, index) for each in (key, value))
        queries = query[0].transpose(0, 1).contiguous()
        return kernels.flash_attention(queries, keys, values, bounds, options.scale, options.window)[None]

    def attend_in_blocks(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if options.window not in self.plans:
            self.plans[options.window] = self.plan(options.window, value)
        index, biases = self.plans[options.window]
        sizes = [bias.shape[1] for bias in biases]
        # Tokens are the outer dimension in memory, so these gathers and their gradients move whole rows.
        queries = query.transpose(1, 2).split([len(bias) for bias in biases], 1)
        keys, values = (each.transpose(1, 2)[0].index_select(0, index)[None].split(sizes, 1) for each in (key, value))
        blocks = [
            attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, options).transpose(1, 2)
            for q, k, v, bias in zip(queries, keys, values, biases, strict=True)
        ]
        return torch.cat(blocks, 1)


@cache
def runs_work(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int) -> bool:
    """It is first asked by a backbone's own probe, and so never inside a pass that is recomputed."""
    if not kernels.fusable(device) or dtype == torch.float32:
        return False
    tree = Tree.of([[*range(9)], [*range(6), 0, 0], [1, 2, 3]])
    shapes = [(1, count, len(tree.tokens), size) for count in (heads, key_heads, key_heads)]

    def both_windows(attend: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return torch.cat([attend(*inputs, Options(0, 0.1, window, None)) for window in (None, 3)])

    fused, portable = (partial(both_windows, each) for each in (tree.attend_in_runs, tree.attend_in_blocks))
    return kernels.passes_probe("attention", fused, portable, shapes, torch.empty(0, dtype=dtype, device=device))


def padded(sequences: Sequence[Tokens], device: torch.device) -> dict[str, Any]:
    width = max(map(len, sequences))
    tokens = to_device([sequence + [0] * (width - len(sequence)) for sequence in sequences], device)
    mask = torch.arange(width) < torch.tensor([len(sequence) for sequence in sequences])[:, None]
    return {"input_ids": tokens, "attention_mask": to_device(mask.long(), device)}


def lay_out(rows: Sequence[TokenRow], shared: bool, device: torch.device) -> tuple[dict[str, Any], Tensor]:
    """A model's inputs, and where the rows' wanted positions lie in its output once that is flattened."""
    sequences = [row.tokens[: row.at[-1] + 1] for row in rows]
    if shared:
        tree = Tree.of(sequences)
        inputs, paths = tree.inputs(device), tree.paths
    else:
        inputs = padded(sequences, device)
        paths = list(np.arange(inputs["input_ids"].numel()).reshape(len(rows), -1))
    wanted = np.concatenate([path[np.asarray(row.at)] for row, path in zip(rows, paths, strict=True)])
    return inputs, to_device(wanted, device)


def cost(sequences: Sequence[Tokens], shared: bool) -> int:
    return tree_size(sequences) if shared else len(sequences) * max(map(len, sequences))


def micro_batches(
    items: Sequence[T], sequences: Callable[[T], Sequence[Tokens]], budget: int, shared: bool
) -> Iterator[list[T]]:
    """Cut items, in order, into runs of at most `budget` tokens. An item is never split."""
    batch: list[T] = []
    held: list[Tokens] = []  # in sorted order, where a sequence shares most with its neighbours
    size = 0
    for item in items:
        own = sequences(item)
        for sequence in own:
            held.insert(place := bisect(held, sequence), sequence)
            neighbours = held[max(0, place - 1) : place] + held[place + 1 : place + 2]
            size += len(sequence) - max((common_length(sequence, other) for other in neighbours), default=0)
        if batch and (size if shared else cost(held, shared)) > budget:
            yield batch
            batch, held, size = [], sorted(own), tree_size(own)
        batch.append(item)
    if batch:
        yield batch


def even_batches(
    items: Sequence[T], sequences: Callable[[T], Sequence[Tokens]], budget: int, shared: bool
) -> list[list[T]]:
    """As few runs, but of like size: a small last one is slow, and the largest sets the peak memory."""
    full = list(micro_batches(items, sequences, budget, shared))
    if len(full) < 2:
        return full
    mean = fmean(cost([each for item in batch for each in sequences(item)], shared) for batch in full)
    lower = [int(mean * slack) for slack in (1.05, 1.15) if mean * slack < budget]
    tries = (list(micro_batches(items, sequences, each, shared)) for each in lower)
    return next((batches for batches in tries if len(batches) == len(full)), full)
