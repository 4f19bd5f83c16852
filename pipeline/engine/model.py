"""A policy, reference, reward model or critic: a backbone, perhaps an adapter, and perhaps a score head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from pipeline.engine import layouts
from pipeline.engine.adapters import SCORE, Adapter
from pipeline.engine.backbone import Backbone
from pipeline.engine.head import picked
from pipeline.engine.kernels import to_device
from pipeline.engine.layouts import TokenRow, Tokens
from pipeline.tokenization.examples import Example

T = TypeVar("T")


def response_rows(prompt: Tokens, responses: Sequence[Tokens]) -> list[TokenRow]:
    return [TokenRow(prompt + response, range(len(prompt), len(prompt) + len(response))) for response in responses]


def whole_rows(sequences: Sequence[Tokens]) -> list[TokenRow]:
    return [TokenRow(sequence, [len(sequence) - 1]) for sequence in sequences]


def before(rows: Sequence[TokenRow]) -> list[TokenRow]:
    """The positions from which the rows' tokens are predicted."""
    return [TokenRow(row.tokens, [position - 1 for position in row.at]) for row in rows]


@dataclass(eq=False)
class Model:
    backbone: Backbone
    adapter: Adapter | None = None
    score: Tensor | None = None  # [1, H]
    # Only a critic has these: a bias [1], and the mean and deviation [2, H] that standardise its head's inputs.
    bias: Tensor | None = None
    features: Tensor | None = None

    def parameters(self) -> dict[str, Tensor]:
        """What training changes: the adapter if there is one, else the model; and the score head."""
        own = self.backbone.model.named_parameters()
        weights = self.adapter.weights if self.adapter else {n: each for n, each in own if not n.startswith("score.")}
        head = {SCORE: self.score, "score.bias": self.bias}
        return {**weights, **{name: each for name, each in head.items() if each is not None}}

    @contextmanager
    def active(self) -> Iterator[Backbone]:
        self.backbone.active = self.adapter
        with self.backbone.world.autocast():
            yield self.backbone

    def logprobs(self, rows: Sequence[TokenRow], temperature: float = 1) -> Tensor:
        """The log-probability of the token at each wanted position, as fp32 [N], row after row."""
        targets = to_device([row.tokens[at] for row in rows for at in row.at], self.backbone.world.device)
        with self.active() as backbone:
            if not backbone.head or not backbone.head.exact:
                return picked(backbone.own_logits(before(rows)), targets, temperature)
            hidden = backbone.hidden(before(rows))
            return backbone.head.logprobs(hidden, backbone.row_logits(hidden), backbone.tokens, targets, temperature)

    def states(self, rows: Sequence[TokenRow]) -> Tensor:
        """The last hidden state at each wanted position, as fp32 [N, H]."""
        with self.active() as backbone:
            return backbone.hidden(rows).float()

    def scores(self, rows: Sequence[TokenRow]) -> Tensor:
        """The score head's output at each wanted position, as fp32 [N]."""
        assert self.score is not None
        hidden = self.states(rows)
        if self.features is not None:
            hidden = (hidden - self.features[0]) / self.features[1]
        return torch.nn.functional.linear(hidden, self.score, self.bias)[:, 0]

    def idle(self) -> None:
        """A pass that changes nothing, made so that other processes can make theirs."""
        with self.active() as backbone:
            nothing = backbone.hidden([TokenRow([0], [0])]).sum() * 0
        if nothing.requires_grad:
            nothing.backward()

    def passes(self, items: Sequence[T], sequences: Callable[[T], Sequence[Tokens]]) -> Iterator[list[T]]:
        """This process's items in micro-batches. Make exactly one pass, of the same kind, for each."""
        with self.backbone.in_step(self.idle):
            yield from layouts.even_batches(items, sequences, self.backbone.plan.token_budget, self.backbone.shared)

    def costs(self, items: Sequence[T], sequences: Callable[[T], Sequence[Tokens]]) -> list[int]:
        return [layouts.cost(sequences(item), self.backbone.shared) for item in items]

    @torch.no_grad()
    def infer(
        self, groups: Sequence[Sequence[TokenRow]], measure: Callable[[list[TokenRow]], Tensor]
    ) -> list[list[Tensor]]:
        """`logprobs`, `scores` or `states` for any number of groups, over all processes: a CPU tensor for each row."""

        def sequences(group: Sequence[TokenRow]) -> list[Tokens]:
            return [row.tokens for row in group]

        def work(mine: list[Sequence[TokenRow]]) -> list[list[Tensor]]:
            passes = [measure([row for group in batch for row in group]) for batch in self.passes(mine, sequences)]
            sizes = [len(row.at) for group in mine for row in group]
            parts = iter(torch.cat(passes).cpu().split(sizes) if passes else ())
            return [[next(parts).clone() for _ in group] for group in mine]

        costs = self.costs(groups, sequences)
        return self.backbone.world.spread(groups, costs, lambda mine: self.backbone.retrying(lambda: work(mine)))

    def response_logprobs(self, examples: Sequence[Example]) -> list[list[float]]:
        """The log-probability of each whole response of each example."""
        groups = self.infer([response_rows(each.prompt, each.responses) for each in examples], self.logprobs)
        return [[float(response.sum()) for response in group] for group in groups]
