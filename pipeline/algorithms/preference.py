"""What the reward model and DPO share: rewards for a group's responses, judged against its comparisons."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from pipeline.algorithms.losses import VoteLoss, bradley_terry, preference_accuracy, preference_loss
from pipeline.algorithms.preview import NOTHING_HELD_OUT
from pipeline.data.group import agreement
from pipeline.evaluation.statistics import proportion
from pipeline.tokenization.examples import Example
from pipeline.training.loop import Findings
from pipeline.training.optimizer import Terms


def preference_terms(rewards: Tensor, examples: Sequence[Example], loss: VoteLoss = bradley_terry) -> Terms:
    """rewards [responses] holds example after example."""
    groups, sizes = [each.comparisons for each in examples], [len(each.responses) for each in examples]
    return {
        "loss": preference_loss(rewards, groups, sizes, loss),
        "accuracy": preference_accuracy(rewards, groups, sizes),
    }


def held_out_accuracy(
    rewards: Sequence[float], examples: Sequence[Example], loss: VoteLoss = bradley_terry
) -> Findings:
    if not examples:
        return Findings({}, [NOTHING_HELD_OUT])
    terms = preference_terms(torch.tensor(rewards), examples, loss)
    results = {"loss": float(terms["loss"].mean())}
    if not len(terms["accuracy"]):
        return Findings(results, ["Every held-out comparison is a tie, so there is no accuracy."])
    accuracy = proportion(terms["accuracy"].tolist())
    lengths = [agreement(example.characters, example.comparisons) for example in examples]
    longer = fmean(hit for hit in lengths if hit is not None)
    line = f'Accuracy on {accuracy.count} held-out prompts: {accuracy}. "The longer reply wins" gets {longer:.1%}.'
    interval = {"accuracy_low": accuracy.low, "accuracy_high": accuracy.high}
    return Findings(results | {"accuracy": accuracy.value, "longer_wins": longer} | interval, [line])
