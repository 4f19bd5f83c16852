"""PPO's experience: sampled responses, their scores, and the advantage of each token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.algorithms import advantages as ppo_math
from pipeline.engine.layouts import TokenRow, Tokens
from pipeline.engine.model import Model, response_rows
from pipeline.evaluation.statistics import known_mean
from pipeline.judges.rewards import Scorer
from pipeline.sampling.local import Decoding, Request, Sample, sample, sampled_logprobs
from pipeline.settings.training import PpoSettings
from pipeline.tokenization.examples import Example
from pipeline.tokenization.renderer import Chat


class Rollout(NamedTuple):
    """One sampled response. Tensors are [its tokens], on the CPU."""

    row: TokenRow
    sample: Sample
    text: str
    finished: bool
    score: float | None
    logprobs: Tensor
    reference: Tensor
    parts: dict[str, float | None] = {}  # each reward's own score

    @property
    def kl(self) -> float:
        return float((self.logprobs - self.reference).sum())


class Experience(NamedTuple):
    """What the update needs of one prompt's rollouts. Tensors are [all their tokens]."""

    rows: list[TokenRow]
    logprobs: Tensor
    advantages: Tensor
    values: Tensor = torch.empty(0)  # these two are the critic's
    returns: Tensor = torch.empty(0)

    @property
    def sequences(self) -> list[Tokens]:
        return [row.tokens for row in self.rows]


@dataclass(frozen=True)
class Actor:
    policy: Model
    reference: Model
    scorers: dict[str, Scorer]
    total: Callable[[dict[str, float | None]], float | None]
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

        ours = sampled_logprobs(self.policy, rows, samples, self.decoding.temperature)
        theirs = self.reference.infer(rows, lambda rows: self.reference.logprobs(rows, self.decoding.temperature))
        scores = {name: scorer(groups) for name, scorer in self.scorers.items()}

        def rollout(i: int, k: int) -> Rollout:
            response, parts = groups[i].responses[k], {name: own[i][k] for name, own in scores.items()}
            said = rows[i][k], samples[i][k], response.text, response.finished
            return Rollout(*said, self.total(parts), ours[i][k], theirs[i][k], parts)

        return [[rollout(i, k) for k in range(len(own))] for i, own in enumerate(samples)]


class Scale(NamedTuple):
    """Of all the scores so far."""

    mean: float
    deviation: float


def observe(moments: list[float], scores: Sequence[float]) -> Scale:
    """Add scores to the running [count, mean, squared error]."""
    for score in scores:
        count, mean, squares = moments
        moved = mean + (score - mean) / (count + 1)
        moments[:] = count + 1, moved, squares + (score - mean) * (score - moved)
    count, mean, squares = moments
    deviation = math.sqrt(squares / count)
    return Scale(mean, deviation if deviation > 1e-6 * abs(mean) else 1.0)  # equal rewards have no scale


def outcome(rollout: Rollout, scale: Scale, settings: PpoSettings) -> float:
    assert rollout.score is not None
    return (rollout.score - scale.mean) / scale.deviation - settings.stop_penalty * (not rollout.finished)


def group_experience(
    group: Sequence[Rollout], scale: Scale, kl_coefficient: float, settings: PpoSettings
) -> Experience:
    """With no critic, all of a response's tokens share its advantage over the other responses to its prompt.

    The KL penalty stays out of GRPO's standardising, which would blow it up where all the scores are equal.
    """
    relative = ppo_math.group_relative if settings.advantages == "grpo" else ppo_math.leave_one_out
    advantages = relative(torch.tensor([outcome(rollout, scale, settings) for rollout in group]))
    advantages -= kl_coefficient * ppo_math.leave_one_out(torch.tensor([rollout.kl for rollout in group]))
    logprobs = [rollout.logprobs for rollout in group]
    tokenwise = advantages.repeat_interleave(torch.tensor([len(own) for own in logprobs]))
    return Experience([rollout.row for rollout in group], torch.cat(logprobs), tokenwise)


def critic_experiences(
    groups: Sequence[Sequence[Rollout]],
    values: Sequence[Sequence[Tensor]],
    scale: Scale,
    kl_coefficient: float,
    settings: PpoSettings,
) -> list[Experience]:
    """With a critic's `values`: GAE, whitened over the whole step."""
    result = []
    for group, own in zip(groups, values, strict=True):
        advantages = []
        for rollout, value in zip(group, own, strict=True):
            score = outcome(rollout, scale, settings)
            rewards = ppo_math.token_rewards(score, rollout.logprobs, rollout.reference, kl_coefficient)
            advantages.append(ppo_math.advantages(rewards, value, settings.gamma, settings.gae_lambda))
        logprobs, old, raw = (
            torch.cat([rollout.logprobs for rollout in group]),
            torch.cat(list(own)),
            torch.cat(advantages),
        )
        result.append(Experience([rollout.row for rollout in group], logprobs, raw, old, raw + old))
    white = ppo_math.whiten(torch.cat([each.advantages for each in result])).split(
        [len(each.values) for each in result]
    )
    return [each._replace(advantages=own) for each, own in zip(result, white, strict=True)]


def mean_rewards(rollouts: Sequence[Rollout]) -> dict[str, float | None]:
    """Of the sum, and of each reward where there are several."""
    names = rollouts[0].parts if len(rollouts[0].parts) > 1 else ()
    parts = {f"reward/{name}": known_mean(rollout.parts[name] for rollout in rollouts) for name in names}
    return {"reward": known_mean(rollout.score for rollout in rollouts)} | parts


def measure(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    return mean_rewards(rollouts) | {
        "kl": sum(rollout.kl for rollout in rollouts) / len(rollouts),
        "length": sum(len(rollout.logprobs) for rollout in rollouts) / len(rollouts),
        "stop_rate": sum(rollout.finished for rollout in rollouts) / len(rollouts),
        "unscored": sum(rollout.score is None for rollout in rollouts),
    }
