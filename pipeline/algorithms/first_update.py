"""The default rate of DPO and KTO, lowered for a model that the first update shows to be too sensitive for it."""

import math
from collections.abc import Callable

import torch

from pipeline.console import say
from pipeline.training.algorithm import State
from pipeline.training.job import Job
from pipeline.training.model import TrainableModel, Weights
from pipeline.training.step_size import update_kl

LIMIT = 1.0  # nats for each token, for the first update at the peak rate. docs/results.md has the evidence
MARGIN = 0.9  # so that one correction is usually enough
MOST_TRIES = 4
PROBED = 4  # training examples on which the move is measured


class SizedState(State):
    rate_scale: float = 1  # of the default rate


def sized_update(
    policy: TrainableModel, job: Job, state: SizedState, update: Callable[[], dict[str, float]]
) -> dict[str, float]:
    """Makes the `update`, and returns its metrics. A rate that the user gave is obeyed."""
    optimizer, settings = policy.optimizer, job.settings
    optimizer.set_rate(optimizer.share * state.rate_scale)
    if optimizer.updates or not optimizer.share or settings.learning_rate or settings.full:
        return update()
    examples, start = job.data.train.spread(PROBED), policy.snapshot()
    before = torch.cat(policy.response_logprobs(examples))
    metrics = update()

    def moved() -> float:
        return float(update_kl(torch.cat(policy.response_logprobs(examples)), before).mean())

    if (scale := fitting_scale(policy, start, moved)) < 1:
        state.rate_scale = scale
        policy.move_towards(start, 1 - scale)
        optimizer.set_rate(optimizer.share * scale)
        say(f"The default rate moves this model too far, so the peak rate is {optimizer.peak_rate * scale:.2g}.")
    return metrics


def fitting_scale(policy: TrainableModel, start: Weights, moved: Callable[[], float]) -> float:
    """The share of the peak rate that keeps the update from `start` within the limit. The weights stay as they are.

    An update is in proportion to its rate, so stretching it shows what another rate would have done.
    """
    updated, scale = policy.snapshot(), 1.0
    for _ in range(MOST_TRIES):
        policy.move_towards(start, 1 - scale / policy.optimizer.share)
        kl = moved()
        policy.restore(updated)
        if kl <= LIMIT:
            break
        scale *= MARGIN * math.sqrt(LIMIT / kl) if math.isfinite(kl) else 0.1  # the KL grows as the rate's square
    return scale
