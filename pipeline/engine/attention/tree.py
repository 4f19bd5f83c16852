"""The shared layout: one row that holds the sequences' prefix tree in depth-first order.

A common prompt is computed once, and nothing is padded. A token's position is its depth, and it attends to its
ancestors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pipeline import internals
from pipeline.engine import cpu_tuning
from pipeline.engine.attention import kernels
from pipeline.tensors import to_device
from pipeline.tokenization.rows import Tokens, common_length

ATTENTION = "align_shared"
# What a layer may hand its attention besides `AttentionOptions`. Any other tensor would change it in an unknown way.
HARMLESS = {"position_ids", "cache_position", "s_aux"}
CPU_BLOCK, GPU_BLOCK = 64, 1024  # queries in one attention call


def block_size(device: torch.device) -> int:
    return CPU_BLOCK if device.type == "cpu" else GPU_BLOCK


class AttentionOptions(NamedTuple):
    """How one layer attends."""

    layer: int
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None  # [heads]: a logit that takes part in each softmax, and has no value

    @property
    def by_hand(self) -> bool:
        """Whether it needs what no fused kernel does."""
        return bool(self.softcap) or self.sinks is not None


def dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, None]:
    """transformers builds no mask for this implementation, and hands it the `attend` given to the model."""
    if attention_mask is not None or any(isinstance(given[name], Tensor) for name in given.keys() - HARMLESS):
        raise NotImplementedError("this model's attention has a mask or bias of its own")
    window = given["sliding_window"] if "sliding_window" in given else configured_window(module)
    options = AttentionOptions(module.layer_idx, given.get("scaling"), window, given.get("softcap"), given.get("s_aux"))
    return given["attend"](query, key, value, options), None


def configured_window(module: Any) -> int | None:
    """Some models put their window only into the mask. Others have one in their config that their code never reads."""
    if not internals.builds_sliding_masks(module):
        return None
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: AttentionOptions) -> Tensor:
    """query [B, heads, Q, D], key and value [B, key heads, K, D], bias [..., Q, K] of 0 or -inf."""
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and (options.by_hand or query.is_cuda):  # CUDA's fused kernels take a mask or groups, not both
        key, value, repeats = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1), 1
    if not options.by_hand:
        return scaled_dot_product_attention(query, key, value, bias, scale=options.scale, enable_gqa=repeats > 1)
    scores = query @ key.mT * (options.scale or query.shape[-1] ** -0.5)
    scores = (torch.tanh(scores / options.softcap) * options.softcap if options.softcap else scores) + bias
    if options.sinks is not None:  # in decoding, heads that share a key are that key's queries
        sinks = options.sinks.view(1, query.shape[1], -1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks.to(scores.dtype)], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype) @ value


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """visible [..., K] to 0 or -inf. Each row starts at a multiple of 16 values, as CUDA's attention kernel needs."""
    keys = visible.shape[-1]
    rows = torch.zeros(*visible.shape[:-1], keys + -keys % 16, dtype=dtype, device=visible.device)
    return rows[..., :keys].masked_fill_(~visible, -torch.inf)


@dataclass
class Tree:
    """Node j is visible from node i when j <= i < ends[j]."""

    tokens: np.ndarray  # [T]
    depths: np.ndarray  # [T]
    ends: np.ndarray  # [T], one past each node's last descendant
    paths: list[np.ndarray]  # the nodes of each sequence
    fused: bool = False  # attend with one FlashAttention call
    blocks: dict[int | None, tuple[Tensor, list[Tensor]]] = field(default_factory=dict)  # by sliding window
    runs: tuple[Tensor, tuple[Tensor, Tensor, int, int]] | None = None

    @classmethod
    def of(cls, sequences: Sequence[Tokens], fused: bool = False) -> "Tree":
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
        return cls(tokens[:count], depths[:count], ends[:count], paths, fused)

    def inputs(self, device: torch.device) -> dict[str, Any]:
        tokens, depths = (to_device(values, device)[None] for values in (self.tokens, self.depths))
        return {"input_ids": tokens, "position_ids": depths, "attend": self.attend}

    def cut_into_blocks(self, window: int | None, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        """For blocks of queries: the keys that any of them can see, all in one index, and each block's bias."""
        keys, biases = [], []
        size = block_size(like.device)
        if like.is_cpu:
            size = cpu_tuning.attention_block(size, float(self.depths.mean()))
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

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """[1, heads, T, D] in, [1, T, heads, D] out."""
        fused = self.fused and not options.by_hand
        return (self.attend_in_runs if fused else self.attend_in_blocks)(query, key, value, options)

    def attend_in_runs(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """The nodes that a sequence adds to the tree are a run of queries, whose keys are that sequence's path."""
        if self.runs is None:
            paths, ends = [], [0]
            for path in sorted(self.paths, key=lambda path: path[-1]):
                if path[-1] >= ends[-1]:
                    paths.append(path)
                    ends.append(int(path[-1]) + 1)
            lengths = [len(path) for path in paths]
            starts = [to_device(offsets, query.device, torch.int32) for offsets in (ends, np.cumsum([0, *lengths]))]
            bounds = starts[0], starts[1], int(np.diff(ends).max()), max(lengths)
            self.runs = to_device(np.concatenate(paths), query.device), bounds
        index, bounds = self.runs
        keys, values = (part[0].transpose(0, 1).index_select(0, index) for part in (key, value))
        queries = query[0].transpose(0, 1).contiguous()
        return kernels.flash_attention(queries, keys, values, bounds, options.scale, options.window)[None]

    def attend_in_blocks(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.window not in self.blocks:
            self.blocks[options.window] = self.cut_into_blocks(options.window, value)
        index, biases = self.blocks[options.window]
        sizes = [bias.shape[1] for bias in biases]
        # Tokens are the outer dimension in memory, so these gathers and their gradients move whole rows.
        queries = query.transpose(1, 2).split([len(bias) for bias in biases], 1)
        keys, values = (part.transpose(1, 2)[0].index_select(0, index)[None].split(sizes, 1) for part in (key, value))
        blocks = [
            attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, options).transpose(1, 2)
            for q, k, v, bias in zip(queries, keys, values, biases, strict=True)
        ]
        return torch.cat(blocks, 1)
