"""Losses, as pure functions of tensors. Each returns one value for each unit that the step averages over."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from pipeline.data.group import Comparison
from pipeline.models.kernels import to_device

Groups = Sequence[Sequence[Comparison]]


def margins(rewards: Tensor, groups: Groups, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For every comparison, the first response's lead and its share of the vote. rewards holds group after group."""
    starts = accumulate(sizes, initial=0)
    pairs = [(start + i, start + j) for start, own in zip(starts, groups, strict=False) for i, j, _ in own]
    first, second = to_device(pairs, rewards.device, torch.long).view(-1, 2).T
    shares = to_device([share for own in groups for _, _, share in own], rewards.device, rewards.dtype)
    return rewards.index_select(0, first) - rewards.index_select(0, second), shares


def group_means(values: Tensor, groups: Groups) -> Tensor:
    """[comparisons] to [groups that have any]."""
    means = [own.mean() for own in values.split([len(own) for own in groups]) if len(own)]
    return torch.stack(means) if means else values


def preference_loss(rewards: Tensor, groups: Groups, sizes: Sequence[int]) -> Tensor:
    """Bradley-Terry with each comparison's share of the vote as its label, averaged within a group.

    rewards [sum(sizes)] holds group after group; the result is [groups]. The mean is InstructGPT's 1 / C(K, 2)
    (Ouyang et al. 2022, eq. 1). With `implicit_rewards` this is DPO (Rafailov et al. 2023, eq. 7).
    """
    return group_means(binary_cross_entropy_with_logits(*margins(rewards, groups, sizes), reduction="none"), groups)


def preference_accuracy(rewards: Tensor, groups: Groups, sizes: Sequence[int]) -> Tensor:
    """How often the higher reward went to the winner, for each group that has one. Equal rewards count half."""
    decided = [[vote for vote in own if vote.share != 0.5] for own in groups]
    leads, shares = margins(rewards.detach(), decided, sizes)
    return group_means((1 + leads.sign() * (shares - 0.5).sign()) / 2, decided)


def implicit_rewards(policy: Tensor, reference: Tensor, beta: float) -> Tensor:
    """The reward for which the policy is optimal (Rafailov et al. 2023, eq. 5). Log-probabilities [responses]."""
    return beta * (policy - reference)


def token_rewards(score: float, logprobs: Tensor, reference: Tensor, kl_coefficient: float) -> Tensor:
    """Every token pays for its KL, and the last one gets the response's score (Ziegler et al. 2019, eq. 2). [T]"""
    rewards = -kl_coefficient * (logprobs - reference)
    rewards[-1] += score
    return rewards


def advantages(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """GAE (Schulman et al. 2016, eq. 16) for one response, after whose last token nothing is earned. [T]"""
    errors = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    result, running = [], 0.0
    for error in reversed(errors.tolist()):
        running = error + gamma * gae_lambda * running
        result.append(running)
    return rewards.new_tensor(result[::-1])


def whiten(values: Tensor) -> Tensor:
    """Zero mean and unit variance. Differences no larger than rounding stay small instead of being blown up."""
    return (values - values.mean()) / (values.std(correction=0) + 1e-4)


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The clipped surrogate (Schulman et al. 2017, eq. 7). All are [tokens]."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error, with no credit for moving further than `clip` from the old value. All are [tokens]."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def adapted_coefficient(coefficient: float, kl: float, target: float) -> float:
    """The proportional controller of Ziegler et al. 2019, section 2.2."""
    return coefficient * (1 + 0.1 * min(0.2, max(-0.2, kl / target - 1)))
