"""The loss that keeps a router from favouring a few experts (Fedus et al. 2022, eq. 4 to 6).

It is the product of two means over all of an update's tokens and layers: how often each expert is chosen, and its
probability. Only the second has a gradient. So once the first is known, the loss is a sum over tokens, and can be
taken pass by pass and process by process.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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
            odds = layer.flatten(0, -2).index_select(0, tokens).float().softmax(-1)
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


def model_balancing(model: Any) -> Balancing | None:
    """None where the model has no such loss, as those that balance by a bias have not."""
    stack, stacks = structure.decoder(model), structure.expert_stacks(model)
    defined = getattr(sys.modules[type(stack).__module__], "load_balancing_loss_func", None)
    coefficient = next((getattr(stack.config, name) for name in COEFFICIENTS if hasattr(stack.config, name)), 0)
    if not (defined and coefficient and stacks):
        return None
    balancing = Balancing(coefficient, structure.active_experts(stack.config))
    experts = next(iter(stacks.values())).shape[0]
    logits = tuple(torch.randn(2, 8, experts, generator=torch.Generator().manual_seed(0)))
    usage = balancing.usage(logits, torch.arange(8))
    if not torch.isclose(balancing.loss(usage, usage), coefficient * defined(logits, experts, balancing.active)):
        say(f"{type(model).__name__} balances its experts by a loss of its own kind, which is left out.")
        return None
    return balancing
