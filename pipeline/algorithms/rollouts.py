"""PPO's experience: sampled responses, their scores, and the advantage of each token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.algorithms.advantages import gae, group_relative, leave_one_out, token_rewards, whiten
from pipeline.algorithms.answers import Answer, answer_row
from pipeline.algorithms.score_scale import Scale
from pipeline.data.group import Response, instructed
from pipeline.engine.model import Model
from pipeline.judges.rewards import Scorer
from pipeline.sampling.kl import sampled_logprobs, token_logprobs
from pipeline.sampling.sampler import Decoding, Request, Sample, Sampler
from pipeline.settings.training import PpoSettings
from pipeline.statistics.estimates import known_mean
from pipeline.tokenization.examples import Example
from pipeline.tokenization.renderer import Chat
from pipeline.tokenization.rows import TokenRow, Tokens, response_rows


class Rollout(NamedTuple):
    """One sampled response. Tensors are [its tokens], on the CPU."""

    row: TokenRow
    sample: Sample
    response: Response
    score: float | None
    logprobs: Tensor
    reference: Tensor
    parts: dict[str, float | None] = {}  # each reward's own score
    judged: float | None = None  # by the judge that is only watched

    @property
    def kl(self) -> float:
        return float((self.logprobs - self.reference).sum())

    @property
    def answer(self) -> Answer:
        length = len(self.logprobs)
        return Answer(self.row.tokens[:-length], self.response, length, self.kl)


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
    sampler: Sampler
    reference: Model
    scorers: dict[str, Scorer]
    total: Callable[[dict[str, float | None]], float | None]
    chat: Chat
    decoding: Decoding
    judge: Scorer | None = None

    def roll_out(
        self, examples: Sequence[Example], seeds: Sequence[Sequence[int]], trusts_sampler: bool = False
    ) -> list[list[Rollout]]:
        requests = [Request(example.prompt, its_seeds) for example, its_seeds in zip(examples, seeds, strict=True)]
        samples = self.sampler.sample(requests, self.decoding)
        groups, rows = [], []
        for example, drawn in zip(examples, samples, strict=True):
            assert example.group
            responses = [self.chat.response(example.prompt, sample.tokens, example.group) for sample in drawn]
            groups.append(replace(instructed(example.group, self.chat.system_prompt), responses=responses))
            rows.append(response_rows(example.prompt, [sample.tokens for sample in drawn]))

        logprobs = sampled_logprobs(self.policy, self.sampler, rows, samples, self.decoding.temperature, trusts_sampler)
        reference = token_logprobs(self.reference, rows, self.decoding.temperature)
        scores = {name: scorer(groups) for name, scorer in self.scorers.items()}
        judged = self.judge(groups) if self.judge else None

        def rollout(i: int, k: int) -> Rollout:
            response, parts = groups[i].responses[k], {name: table[i][k] for name, table in scores.items()}
            written, verdict = (rows[i][k], samples[i][k], response), judged[i][k] if judged else None
            return Rollout(*written, self.total(parts), logprobs[i][k], reference[i][k], parts, verdict)

        return [[rollout(i, k) for k in range(len(drawn))] for i, drawn in enumerate(samples)]


def outcome(rollout: Rollout, scale: Scale, settings: PpoSettings) -> float:
    assert rollout.score is not None
    return scale.standardised(rollout.score) - (0 if rollout.response.finished else settings.stop_penalty)


def group_experience(
    group: Sequence[Rollout], scale: Scale, kl_coefficient: float, settings: PpoSettings
) -> Experience:
    """With no critic, all of a response's tokens share its advantage over the other responses to its prompt.

    The KL penalty stays out of GRPO's standardising, which would blow it up where all the scores are equal.
    """
    relative = group_relative if settings.advantages == "grpo" else leave_one_out
    advantages = relative(torch.tensor([outcome(rollout, scale, settings) for rollout in group]))
    advantages -= kl_coefficient * leave_one_out(torch.tensor([rollout.kl for rollout in group]))
    by_token = advantages.repeat_interleave(torch.tensor([len(rollout.logprobs) for rollout in group]))
    return Experience([rollout.row for rollout in group], torch.cat([rollout.logprobs for rollout in group]), by_token)


def critic_experience(
    group: Sequence[Rollout], values: Sequence[Tensor], scale: Scale, kl_coefficient: float, settings: PpoSettings
) -> Experience:
    """GAE, from a critic's `values` for each rollout."""
    parts = []
    for rollout, rollout_values in zip(group, values, strict=True):
        rewards = token_rewards(outcome(rollout, scale, settings), rollout.logprobs, rollout.reference, kl_coefficient)
        parts.append(gae(rewards, rollout_values, settings.gamma, settings.gae_lambda))
    logprobs = torch.cat([rollout.logprobs for rollout in group])
    advantages, old_values = torch.cat(parts), torch.cat(list(values))
    return Experience([rollout.row for rollout in group], logprobs, advantages, old_values, advantages + old_values)


def whitened(batch: Sequence[Experience]) -> list[Experience]:
    sizes = [len(experience.advantages) for experience in batch]
    parts = whiten(torch.cat([experience.advantages for experience in batch])).split(sizes)
    return [experience._replace(advantages=part) for experience, part in zip(batch, parts, strict=True)]


def mean_rewards(rollouts: Sequence[Rollout]) -> dict[str, float | None]:
    """Of the sum, and of each reward where there are several."""
    names = rollouts[0].parts if len(rollouts[0].parts) > 1 else ()
    parts = {f"reward/{name}": known_mean(rollout.parts[name] for rollout in rollouts) for name in names}
    judged = known_mean(rollout.judged for rollout in rollouts)
    total = {"reward": known_mean(rollout.score for rollout in rollouts)}
    return total | parts | ({} if judged is None else {"judge": judged})


def log_row(chat: Chat, rollout: Rollout) -> dict[str, Any]:
    """A line of rollouts.jsonl."""
    scores = {"reward": rollout.score, "rewards": rollout.parts, "vetoed": rollout.score == -math.inf}
    return answer_row(chat, rollout.answer) | scores | {"kl": rollout.kl, "length": len(rollout.logprobs)}


def measure(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    return mean_rewards(rollouts) | {
        "kl": sum(rollout.kl for rollout in rollouts) / len(rollouts),
        "length": sum(len(rollout.logprobs) for rollout in rollouts) / len(rollouts),
        "stop_rate": sum(rollout.response.finished for rollout in rollouts) / len(rollouts),
        "unscored": sum(rollout.score is None for rollout in rollouts),
        "vetoed": sum(rollout.score == -math.inf for rollout in rollouts),
    }
