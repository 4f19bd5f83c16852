"""PPO's experience: sampled responses, their scores, and the advantage of each token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.models.chat import Chat
from pipeline.models.encoding import Example
from pipeline.models.layouts import Row, Tokens
from pipeline.models.network import Network, response_rows
from pipeline.models.rewards import Scorer
from pipeline.models.sampling import Decoding, Request, Sample, sample
from pipeline.settings.training import PpoSettings
from pipeline.training import losses


class Rollout(NamedTuple):
    """One sampled response. Tensors are [its tokens], on the CPU."""

    row: Row
    sample: Sample
    text: str
    finished: bool
    score: float | None
    logprobs: Tensor
    reference: Tensor

    @property
    def kl(self) -> float:
        return float((self.logprobs - self.reference).sum())


class Experience(NamedTuple):
    """What the update needs of one prompt's rollouts. Tensors are [all their tokens]."""

    rows: list[Row]
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor

    @property
    def sequences(self) -> list[Tokens]:
        return [row.tokens for row in self.rows]


@dataclass(frozen=True)
class Actor:
    policy: Network
    reference: Network
    scorer: Scorer
    chat: Chat
    decoding: Decoding

    def roll_out(self, examples: Sequence[Example], seeds: Sequence[Sequence[int]]) -> list[list[Rollout]]:
        requests = [Request(example.prompt, own) for example, own in zip(examples, seeds, strict=True)]
        samples = sample(self.policy, requests, self.decoding)
        groups, rows = [], []
        for example, own in zip(examples, samples, strict=True):
            assert example.group
            responses = [self.chat.response(example.prompt, drawn.tokens) for drawn in own]
            groups.append(replace(example.group, responses=responses))
            rows.append(response_rows(example.prompt, [drawn.tokens for drawn in own]))

        def measured(network: Network) -> list[list[Tensor]]:
            return network.infer(rows, lambda rows: network.logprobs(rows, self.decoding.temperature))

        # In fp32 the sampler's probabilities are the trainer's. With fewer bits the gap would pass for KL.
        exact = self.policy.backbone.precise
        ours = [[torch.tensor(drawn.logprobs) for drawn in own] for own in samples] if exact else measured(self.policy)
        columns = (
            rows,
            samples,
            [group.responses for group in groups],
            self.scorer(groups),
            ours,
            measured(self.reference),
        )
        return [
            [
                Rollout(row, drawn, response.text, response.finished, score, logprobs, reference)
                for row, drawn, response, score, logprobs, reference in zip(*own, strict=True)
            ]
            for own in zip(*columns, strict=True)
        ]


def observe(moments: list[float], scores: Sequence[float]) -> tuple[float, float]:
    """Add scores to the running [count, mean, squared error], and return the mean and the standard deviation."""
    for score in scores:
        count, mean, squares = moments
        moved = mean + (score - mean) / (count + 1)
        moments[:] = count + 1, moved, squares + (score - mean) * (score - moved)
    count, mean, squares = moments
    spread = math.sqrt(squares / count)
    return mean, spread if spread > 1e-6 * abs(mean) else 1.0  # equal rewards have no scale


def experiences(
    groups: Sequence[Sequence[Rollout]],
    values: Sequence[Sequence[Tensor]],
    scale: tuple[float, float],
    kl_coefficient: float,
    settings: PpoSettings,
) -> list[Experience]:
    """Every rollout must have a score. `scale` is the scores' mean and standard deviation."""
    result = []
    for group, own in zip(groups, values, strict=True):
        gains = []
        for rollout, value in zip(group, own, strict=True):
            assert rollout.score is not None
            score = (rollout.score - scale[0]) / scale[1] - settings.stop_penalty * (not rollout.finished)
            rewards = losses.token_rewards(score, rollout.logprobs, rollout.reference, kl_coefficient)
            gains.append(losses.advantages(rewards, value, settings.gamma, settings.gae_lambda))
        logprobs, old, gain = torch.cat([rollout.logprobs for rollout in group]), torch.cat(list(own)), torch.cat(gains)
        result.append(Experience([rollout.row for rollout in group], logprobs, old, gain, gain + old))
    white = losses.whiten(torch.cat([each.advantages for each in result])).split([len(each.values) for each in result])
    return [each._replace(advantages=own) for each, own in zip(result, white, strict=True)]


def measure(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    scores = [rollout.score for rollout in rollouts if rollout.score is not None]
    return {
        "reward": sum(scores) / len(scores) if scores else None,
        "kl": sum(rollout.kl for rollout in rollouts) / len(rollouts),
        "length": sum(len(rollout.logprobs) for rollout in rollouts) / len(rollouts),
        "stop_rate": sum(rollout.finished for rollout in rollouts) / len(rollouts),
        "unscored": len(rollouts) - len(scores),
    }
