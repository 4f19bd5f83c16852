"""The keys and values of the prompts that are being answered.

A prompt and its responses, the *members*, share one *slot*. The prompt comes first. After it the members take turns, so
with two of them the columns are: prompt, prompt, ..., a0, b0, a1, b1, ... One attention call then serves all members,
and reads the prompt once.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.attention.tree import AttentionOptions, Tree, as_bias, attention
from pipeline.tensors import to_device

Attend = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]
CLEARED_AHEAD = 64  # columns
WORTH_A_CALL = 512  # masked columns, over all slots, estimated to cost a CPU as much as one more attention call


class Places(NamedTuple):
    """Where the rows of one decoding step lie."""

    lengths: Tensor  # [slots], of the prompts
    positions: Tensor  # [slots], of the token that each of its members reads now
    rows: Tensor  # [slots, members]. A member that has finished names any row, and its result is not read
    slots: Tensor  # [rows]
    members: Tensor  # [rows]


class Band(NamedTuple):
    """Neighbouring slots, which one attention call reads up to one width."""

    slots: slice
    width: int


def banded(widths: Sequence[int]) -> list[Band]:
    """For slots of these widths. The nearer they are to widest first, the fewer masked columns are read."""
    needed, starts = list(accumulate(reversed(widths), max))[::-1], [0]
    for index, width in enumerate(needed):
        if (needed[starts[-1]] - width) * (len(widths) - index) >= WORTH_A_CALL:
            starts.append(index)
    return [Band(slice(start, end), needed[start]) for start, end in pairwise([*starts, len(widths)])]


def visible(places: Places, width: int, window: int | None) -> Tensor:
    """[slots, members, width]: the columns that each member attends to."""
    count, device = places.rows.shape[1], places.rows.device
    lengths, positions = places.lengths[:, None, None], places.positions[:, None, None]
    columns, members = torch.arange(width, device=device), torch.arange(count, device=device)[:, None]
    in_prompt, past_prompt = columns < lengths, columns - lengths
    behind = positions - torch.where(in_prompt, columns, lengths + past_prompt // count)
    return (in_prompt | (past_prompt % count == members)) & (behind >= 0) & (behind < (window or width))


class KeyValueCache:
    def __init__(self, slots: int, columns: int, device: torch.device) -> None:
        self.slots, self.columns, self.device = slots, columns, device
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, each [slots, key heads, columns, D]
        self.cleared = 0

    def clear(self, width: int) -> None:
        """Even a masked column must be finite. Those that no answer reaches are never touched, and so cost nothing."""
        if width > self.cleared:
            start, self.cleared = self.cleared, width + CLEARED_AHEAD
            for held in chain(*self.layers.values()):
                held[:, :, start : self.cleared] = 0

    def filling(self, tree: Tree, slots: Sequence[int]) -> Attend:
        """An `attend` that reads the prompts in `tree`, and copies each to its slot."""
        width = max(map(len, tree.paths))
        padded = np.stack([np.pad(path, (0, width - len(path)), "edge") for path in tree.paths])
        nodes, targets = to_device(padded, self.device), to_device(slots, self.device)
        self.clear(width)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            if options.layer not in self.layers:
                shape = self.slots, key.shape[1], self.columns
                self.layers[options.layer] = [value.new_empty(*shape, part.shape[3]) for part in (key, value)]
                for held in self.layers[options.layer]:
                    held[:, :, : self.cleared] = 0
            for held, part in zip(self.layers[options.layer], (key, value), strict=True):
                held[targets, :, :width] = part[0, :, nodes].transpose(0, 1).to(held.dtype)
            return tree.attend(query, key, value, options)

        return attend

    def appending(self, places: Places, bands: Sequence[Band]) -> Attend:
        """An `attend` for one new token in each row: [rows, heads, 1, D] in, [rows, 1, heads, D] out."""
        (slots, members), width = places.rows.shape, bands[0].width
        columns = (places.lengths + (places.positions - places.lengths) * members)[places.slots] + places.members

        @cache
        def bias(window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
            seen = visible(places, width, window)[:, :, None].expand(-1, -1, repeats, -1)
            return as_bias(seen.reshape(slots, 1, -1, width), dtype)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            for held, part in zip(self.layers[options.layer], (key, value), strict=True):
                held[places.slots, :, columns] = part[:, :, 0].to(held.dtype)
            keys, values = self.layers[options.layer]
            # A key head's queries are those of all members, in all the heads that share it.
            heads, repeats = key.shape[1], query.shape[1] // key.shape[1]
            queries = query[:, :, 0].unflatten(1, (heads, repeats))[places.rows].transpose(1, 2).flatten(2, 3)
            if options.sinks is not None:
                options = options._replace(sinks=options.sinks.view(heads, repeats).repeat(1, members))
            mask = bias(options.window, repeats, values.dtype)
            parts = [
                attention(queries[at], keys[at, :, :end], values[at, :, :end], mask[at, ..., :end], options)
                for at, end in bands
            ]
            mixed = torch.cat(parts) if len(parts) > 1 else parts[0]
            return mixed.unflatten(2, (members, repeats))[places.slots, :, places.members].flatten(1, 2)[:, None]

        return attend

    def move(self, sources: Sequence[int], targets: Sequence[int], width: int) -> None:
        taken, given = to_device(sources, self.device), to_device(targets, self.device)
        for held in chain(*self.layers.values()):
            held[given, :, :width] = held[taken, :, :width]
