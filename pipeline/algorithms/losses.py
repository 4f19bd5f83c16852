"""Losses on comparisons, as pure functions of tensors."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pipeline.data.group import Comparison
from pipeline.tensors import to_device
from pipeline.tokenization.examples import Example

Groups = Sequence[Sequence[Comparison]]
VoteLoss = Callable[..., Tensor]  # the winner's lead in reward [comparisons] to the loss of each vote


def bradley_terry(leads: Tensor, label_smoothing: float = 0) -> Tensor:
    """On the policy's implicit rewards this is DPO (Rafailov et al. 2023, eq. 7), or smoothed, Mitchell's cDPO."""
    return softplus(-leads) + label_smoothing * leads


def leads_and_shares(rewards: Tensor, groups: Groups, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The first response's lead and its share of the vote, [comparisons] each. rewards holds group after group."""
    starts = accumulate(sizes, initial=0)
    pairs = [(start + i, start + j) for start, votes in zip(starts, groups, strict=False) for i, j, _ in votes]
    first, second = to_device(pairs, rewards.device, torch.long).view(-1, 2).T
    shares = to_device([share for votes in groups for _, _, share in votes], rewards.device, rewards.dtype)
    return rewards.index_select(0, first) - rewards.index_select(0, second), shares


def sums(values: Tensor, sizes: Sequence[int]) -> Tensor:
    """[sum(sizes)] to [len(sizes)]."""
    return torch.stack([part.sum() for part in values.split(list(sizes))])


def group_means(values: Tensor, groups: Groups) -> Tensor:
    """[comparisons] to [groups that have any]."""
    means = [part.mean() for part in values.split([len(votes) for votes in groups]) if len(part)]
    return torch.stack(means) if means else values


def preference_loss(rewards: Tensor, groups: Groups, sizes: Sequence[int], loss: VoteLoss = bradley_terry) -> Tensor:
    """Each side of a comparison wins its share of the vote, and comparisons are averaged within a group.

    rewards [sum(sizes)] holds group after group; the result is [groups]. The mean is InstructGPT's 1 / C(K, 2)
    (Ouyang et al. 2022, eq. 1).
    """
    leads, shares = leads_and_shares(rewards, groups, sizes)
    return group_means(shares * loss(leads) + (1 - shares) * loss(-leads), groups)


def preference_accuracy(rewards: Tensor, groups: Groups, sizes: Sequence[int]) -> Tensor:
    """How often the higher reward went to the winner, for each group that has one. Equal rewards count half."""
    decided = [[vote for vote in votes if vote.share != 0.5] for votes in groups]
    leads, shares = leads_and_shares(rewards.detach(), decided, sizes)
    return group_means((1 + leads.sign() * (shares - 0.5).sign()) / 2, decided)


def preference_terms(
    rewards: Tensor, examples: Sequence[Example], loss: VoteLoss = bradley_terry, offsets: Sequence[float] = ()
) -> dict[str, Tensor]:
    """rewards [responses] holds example after example. `offsets` are added to them inside the loss alone."""
    groups, sizes = [example.comparisons for example in examples], [len(example.responses) for example in examples]
    in_loss = rewards + to_device(list(offsets), rewards.device, rewards.dtype) if any(offsets) else rewards
    losses = preference_loss(in_loss, groups, sizes, loss)
    return {"loss": losses, "accuracy": preference_accuracy(rewards, groups, sizes)}
