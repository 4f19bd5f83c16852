"""Decoding in the shared layout. Prompts come and go as others are answered, and a step reads nothing back."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.attention import layouts
from pipeline.engine.attention.tree import Tree
from pipeline.engine.backbone import Backbone
from pipeline.engine.decoding import replay
from pipeline.engine.decoding.key_value_cache import Band, KeyValueCache, Places, banded
from pipeline.engine.head import Head
from pipeline.engine.paths import FastPath
from pipeline.tensors import to_device
from pipeline.tokenization.rows import Tokens

# From logits [rows, V] and a number for each row [rows], the next tokens and their log-probabilities.
Choose = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

RECORDED_STEPS = 128  # that a recording has columns for
FEW_ROWS = 64  # below which a GPU's step is hardly faster


class Size(NamedTuple):
    rows: int
    slots: int
    columns: int

    def holds(self, other: "Size") -> bool:
        return all(own >= theirs for own, theirs in zip(self, other, strict=True))


@dataclass(eq=False)
class Slot:
    length: int  # of its prompt
    steps: int = 0  # tokens that each of its members has read since


class Row(NamedTuple):
    slot: Slot
    member: int
    token: int  # the last that was chosen


def step(
    backbone: Backbone,
    cache: KeyValueCache,
    choose: Choose,
    bands: Sequence[Band],
    tokens: Tensor,
    points: Tensor,
    *given: Tensor,
) -> tuple[Tensor, Tensor]:
    """Reads a token in each row, and chooses the next. `given` are the `Places`."""
    places = Places(*given)
    inputs = {"input_ids": tokens[:, None], "position_ids": places.positions[places.slots][:, None]}
    hidden = backbone.body(**inputs, attend=cache.appending(places, bands), use_cache=False)[0][:, 0]
    return choose(Head(backbone.model).logits(hidden), points)


class SharedDecoder:
    """Use it without gradients, while the backbone is `running` and tensors are `reusing`."""

    def __init__(self, backbone: Backbone, choose: Choose, capacity: Size, members: int) -> None:
        self.backbone, self.choose, self.capacity, self.members = backbone, choose, capacity, members
        self.cache = KeyValueCache(capacity.slots, capacity.columns, backbone.device)
        self.slots: list[Slot] = []  # in the cache's order
        self.recorded: tuple[Size, replay.Function] | None = None

    def admit(self, prompts: Sequence[Tokens]) -> tuple[list[Slot], Tensor]:
        """Reads the prompts into free slots. Returns those, and the logits [prompts, V] of the first tokens."""
        backbone, first, states = self.backbone, len(self.slots), []
        for batch in layouts.micro_batches(
            range(len(prompts)), lambda index: [prompts[index]], backbone.plan.token_budget, shared=True
        ):
            tree = Tree.of([prompts[index] for index in batch], FastPath.FUSED_ATTENTION in backbone.paths)
            attend = self.cache.filling(tree, [first + index for index in batch])
            output = backbone.body(**tree.inputs(backbone.device) | {"attend": attend}, use_cache=False)
            states.append(output[0][0].index_select(0, to_device([path[-1] for path in tree.paths], backbone.device)))
        added = [Slot(len(prompt)) for prompt in prompts]
        self.slots += added
        if self.in_bands:
            self.put_widest_first()
        return added, Head(backbone.model).logits(torch.cat(states))

    @property
    def in_bands(self) -> bool:
        """Whether narrow slots are read apart from wide ones. On a GPU, the further calls would cost too much."""
        return self.backbone.device.type == "cpu" and FastPath.REPLAY not in self.backbone.paths

    def put_widest_first(self) -> None:
        order = sorted(range(len(self.slots)), key=lambda index: -self.width(self.slots[index]))
        if moves := {source: target for target, source in enumerate(order) if source != target}:
            self.cache.move(list(moves), list(moves.values()), max(self.width(self.slots[index]) for index in moves))
            self.slots = [self.slots[index] for index in order]

    def keep(self, wanted: Collection[Slot]) -> None:
        """Frees the other slots. The last ones fill the gaps, so few are copied."""
        gaps = [index for index, slot in enumerate(self.slots[: len(wanted)]) if slot not in wanted]
        late = [index for index in range(len(wanted), len(self.slots)) if self.slots[index] in wanted]
        if gaps:
            self.cache.move(late, gaps, max(self.width(self.slots[index]) for index in late))
        for gap, index in zip(gaps, late, strict=True):
            self.slots[gap] = self.slots[index]
        del self.slots[len(wanted) :]

    def width(self, slot: Slot, more_steps: int = 0) -> int:
        return slot.length + (slot.steps + more_steps) * self.members

    def advance(self, rows: Sequence[Row], points: np.ndarray, more_to_come: bool = False) -> tuple[Tensor, Tensor]:
        """A step for each line of points [steps, rows]. Returns tokens and log-probabilities of that shape."""
        device, steps = self.backbone.device, len(points)
        size, take_step = self.stepper(len(rows), [self.width(slot, steps) for slot in self.slots], more_to_come)
        self.cache.clear(size.columns)

        # A recorded step has a fixed size. Spare rows repeat the first, and spare slots attend to their first column.
        order = [*range(len(rows)), *[0] * (size.rows - len(rows))]
        index = {slot: number for number, slot in enumerate(self.slots)}
        by_row = np.array([(index[row.slot], row.member, row.token) for row in rows])
        by_slot = [(slot.length, slot.length + slot.steps) for slot in self.slots]
        grid = np.zeros((size.slots, self.members), dtype=np.int64)
        grid[by_row[:, 0], by_row[:, 1]] = range(len(rows))
        slots, members, tokens = to_device(by_row[order].T.copy(), device)
        lengths, positions = to_device(by_slot + [(1, 0)] * (size.slots - len(by_slot)), device).T
        places, chosen = Places(lengths, positions, to_device(grid, device), slots, members), []

        originals = to_device(order, device)  # a spare row might round differently, and choose another token
        for number, line in enumerate(to_device(points[:, order].copy(), device)):
            chosen.append(take_step(tokens, line, *places._replace(positions=positions + number)))
            tokens = chosen[-1][0].to(device)[originals]
        for slot in self.slots:
            slot.steps += steps
        tokens, logprobs = (torch.stack(part)[:, : len(rows)] for part in zip(*chosen, strict=True))
        return tokens, logprobs

    def stepper(self, rows: int, widths: Sequence[int], more_to_come: bool) -> tuple[Size, replay.Function]:
        """A function for a step of at least these rows and slots, and the size that it takes."""
        needed, of_bands = Size(rows, len(widths), max(widths)), partial(step, self.backbone, self.cache, self.choose)
        if FastPath.REPLAY not in self.backbone.paths:
            bands = banded(widths) if self.in_bands else [Band(slice(needed.slots), needed.columns)]
            return needed, partial(of_bands, bands)
        columns = min(self.capacity.columns, needed.columns + RECORDED_STEPS * self.members)
        best = (self.capacity if more_to_come else needed)._replace(columns=columns)
        size = self.recorded[0] if self.recorded else None
        if not size or not size.holds(needed) or size.rows >= 2 * max(best.rows, FEW_ROWS):
            self.recorded = best, replay.Replayed(partial(of_bands, [Band(slice(best.slots), columns)]))
        assert self.recorded
        return self.recorded
