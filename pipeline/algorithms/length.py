"""What "the longer response wins" explains of the votes, so that a model need learn only the rest.

Inside the loss, each reward gets an offset: a slope times the log of the response's length in tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from scipy.optimize import minimize_scalar

from pipeline.algorithms.losses import VoteLoss, bradley_terry, leads_and_shares
from pipeline.tokenization.corpus import Corpus
from pipeline.tokenization.examples import Example

FITTED_PROMPTS = 4096
STEEPEST = 10


def log_lengths(examples: Sequence[Example]) -> list[float]:
    return [math.log(max(1, length)) for example in examples for length in example.lengths]


@dataclass(frozen=True)
class LengthOffset:
    slope: float = 0

    @classmethod
    def fit(cls, train: Corpus, loss: VoteLoss = bradley_terry) -> Self:
        """The slope with the least loss when length is the only reward. A standard normal prior keeps it finite.

        Where shorter responses win it is 0, since brevity is rarely an accident.
        """
        examples = train.spread(FITTED_PROMPTS)
        groups, sizes = [example.comparisons for example in examples], [len(example.responses) for example in examples]
        leads, shares = leads_and_shares(torch.tensor(log_lengths(examples), dtype=torch.float64), groups, sizes)
        weights = leads.new_tensor([1 / len(votes) for votes in groups for _ in votes])

        def total(slope: float) -> float:
            return float(weights @ (shares * loss(slope * leads) + (1 - shares) * loss(-slope * leads))) + slope**2 / 2

        # Rounded, so that it is the same on every machine.
        return cls(round(float(minimize_scalar(total, bounds=(0, STEEPEST), method="bounded").x), 3))

    def of(self, examples: Sequence[Example]) -> list[float]:
        """For each response, example after example."""
        return [self.slope * length for length in log_lengths(examples)]

    def describe(self) -> list[str]:
        if not self.slope:
            return []
        return [
            f"The votes favour length (offset {self.slope:.2f} times its log), and that part was not learnt. "
            "--length learn learns it."
        ]
