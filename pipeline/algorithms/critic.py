"""PPO's critic. Its head's inputs are standardised, since a few dimensions of a state are far larger than the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.algorithms import advantages as ppo_math
from pipeline.algorithms.rollouts import Experience, Rollout, Scale
from pipeline.engine.kernels import to_device
from pipeline.engine.model import before
from pipeline.training.optimizer import Optimizer, Terms

MEASURED_RESPONSES = 32


@dataclass(frozen=True)
class Critic:
    learner: Optimizer
    clip: float
    offset: float | None  # of the reward model that it starts from, if it does

    @torch.no_grad()
    def standardise(self, groups: Sequence[Sequence[Rollout]], scale: Scale) -> Tensor:
        """The inputs' mean and deviation [2, H]. A reward model's head is rewritten to predict standardised scores."""
        network = self.learner.network
        assert network.score is not None and network.bias is not None
        rows = [before([group[0].row]) for group in groups[:MEASURED_RESPONSES]]
        states = torch.cat([own[0] for own in network.infer(rows, network.states)])
        floor = 0.05 * states.square().mean(0).median()  # a few tokens understate the variance
        features = torch.stack([states.mean(0), (states.var(0, correction=0) + floor).sqrt()])
        if self.offset is not None:
            centre, deviation = features.to(network.score.device)
            network.bias += (network.score @ centre - self.offset - scale.mean) / scale.deviation
            network.score *= deviation / scale.deviation
        return features

    def values(self, groups: Sequence[Sequence[Rollout]], features: Tensor) -> list[list[Tensor]]:
        """[tokens] for each rollout: the value before each. features [2, H] are those of `standardise`."""
        network = self.learner.network
        network.features = features.to(self.learner.world.device)
        return network.infer([before([rollout.row for rollout in group]) for group in groups], network.scores)

    def update(self, minibatch: Sequence[Experience]) -> float:
        def terms(batch: list[Experience]) -> Terms:
            values = self.learner.network.scores(before([row for each in batch for row in each.rows]))
            old = to_device(torch.cat([each.values for each in batch]), values.device)
            returns = to_device(torch.cat([each.returns for each in batch]), values.device)
            return {"loss": ppo_math.value_loss(values, old, returns, self.clip)}

        return self.learner.update(minibatch, lambda each: each.sequences, terms)["loss"]
