"""The loss that keeps a router from favouring a few experts (after Fedus et al. 2022, eq. 4 to 6).

It is the product of two means over all of an update's tokens and layers: how often each expert is chosen, and its
probability. Only the second has a gradient. So once the first is known, the loss is a sum over tokens, and can be
taken pass by pass and process by process.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline import internals
from pipeline.console import say
from pipeline.engine import structure

COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


@dataclass(frozen=True)
class Balancing:
    coefficient: float
    active: int  # experts for each token

    def usage(self, logits: Sequence[Tensor], tokens: Tensor) -> Tensor:
        """[2, experts]: how often each is chosen, and its summed probability.

        `logits` are each layer's [positions, experts]. `tokens` [N] are the positions that count, once for each
        sequence that holds them.
        """
        layers = []
        for layer in logits:
            odds = layer.index_select(0, tokens).float().softmax(-1)
            chosen = torch.zeros_like(odds).scatter_(1, odds.topk(self.active).indices, 1)
            layers.append(torch.stack([chosen.sum(0), odds.sum(0)]))
        return torch.stack(layers).sum(0)

    def loss(self, part: Tensor, total: Tensor) -> Tensor:
        """The share of an update's loss that is due to one `part` of its `total` usage."""
        routed = total[0].sum() / self.active
        return self.coefficient * len(total[0]) * (total[0] / routed) @ (part[1] / routed)


@dataclass(frozen=True)
class Balance:
    """The loss of one update."""

    balancing: Balancing
    total: Tensor  # the usage of all its passes
    units: int  # by which its summed loss is divided

    @property
    def mean(self) -> float:
        return float(self.balancing.loss(self.total, self.total))

    def summed(self, usage: Sequence[Tensor]) -> Tensor:
        """What passes with this usage add to the summed loss."""
        return self.units * self.balancing.loss(torch.stack(list(usage)).sum(0), self.total)


def model_balancing(model: Any, router_logits: Callable[[], Any]) -> Balancing | None:
    """None where the model has no such loss, as those that balance by a bias have not.

    `router_logits` makes a short pass, on which our loss is compared with the model's own.
    """
    stack = structure.decoder(model)
    defined = internals.own_balancing_loss(stack)
    coefficient = next((getattr(stack.config, name) for name in COEFFICIENTS if hasattr(stack.config, name)), 0)
    if not (defined and coefficient and structure.has_experts(stack.config)):
        return None
    balancing, layers = Balancing(coefficient, structure.active_experts(stack.config)), router_logits()
    if layers and all(isinstance(layer, Tensor) and layer.ndim == 2 for layer in layers):
        logits = tuple(layer.float() for layer in layers)
        usage = balancing.usage(logits, torch.arange(len(logits[0]), device=logits[0].device))
        expected = coefficient * defined(logits, usage.shape[1], balancing.active)
        if torch.isclose(balancing.loss(usage, usage), expected, rtol=1e-3):
            return balancing
    if layers or structure.expert_stacks(model):
        say(f"{type(model).__name__} has a balancing loss of an unknown kind, which is left out.")
    return None
