"""The KL coefficient that holds a policy's KL at a target.

Ziegler et al. 2019 only integrate the error, which takes hundreds of steps and then swings about the target. Here the
coefficient also answers the error at once, as in Stooke et al. 2020.
"""

import math
import os
from collections.abc import Sequence
from statistics import fmean, stdev

from pydantic import BaseModel

# Each is a power of the ratio between the KL and its target.
PROPORTIONAL, INTEGRAL = float(os.environ.get("KP", 2)), float(os.environ.get("KI", 0.4))
LARGEST_RATIO = 2.5


def likely_coefficient(target: float) -> float:
    """The best policy's KL is about variance / (2 * coefficient^2), and it controls part of a variance of 1."""
    return float(os.environ.get("K0", 0.35)) / math.sqrt(2 * target)


def share_to_keep(kls: Sequence[float], target: float) -> float:
    """Of the weights' change, when responses had these KLs. No penalty can undo a jump in time, so this does.

    KL grows about as the share's square. An excess within the estimate's standard error is left alone.
    """
    error = stdev(kls) / math.sqrt(len(kls)) if len(kls) > 1 else math.inf
    return min(max((fmean(kls) - float(os.environ.get("KE", 1)) * error) / target, 1), LARGEST_RATIO) ** -float(os.environ.get("KS", 0.5))


class KlController(BaseModel):
    level: float  # the coefficient when the KL is on target
    arrived: bool = False

    def coefficient(self, kl: float, target: float) -> float:
        """For the step whose responses had this KL."""
        ratio = min(max(kl / target, 1 / LARGEST_RATIO), LARGEST_RATIO)
        self.arrived |= ratio >= 0.9
        if self.arrived:  # on its way up, the KL is low for lack of time and not for the penalty
            self.level = min(max(self.level * ratio**INTEGRAL, likely_coefficient(target) / 100), 100)
        return float(self.level * ratio**PROPORTIONAL)
