"""What a stage reports of its held-out prompts: how it ranks their responses, and whether that shows anything."""

from collections.abc import Sequence
from statistics import fmean

import torch

from pipeline.algorithms.length import LengthOffset
from pipeline.algorithms.losses import VoteLoss, bradley_terry, preference_accuracy, preference_terms
from pipeline.console import amount
from pipeline.data.group import Comparison, agreement
from pipeline.statistics.estimates import Estimate, mean_of_two, proportion
from pipeline.statistics.evidence import Scores, surely_better
from pipeline.tokenization.examples import Example
from pipeline.training.algorithm import Findings, Observation

NOTHING_HELD_OUT = "No held-out prompt was measured, so there is no figure for new ones. Add data, or --eval-data."
ENOUGH_PROMPTS = 100


def held_out_accuracy(
    rewards: Sequence[float], examples: Sequence[Example], length: LengthOffset | None, loss: VoteLoss = bradley_terry
) -> Findings:
    """With a `length` offset, accuracy is the mean of where the longer and where the shorter response won."""
    results: dict[str, float | None] = {"length_offset": length.slope} if length else {}
    notes = length.describe() if length else []
    if not examples:
        return Findings(results, [NOTHING_HELD_OUT, *notes])
    terms = preference_terms(torch.tensor(rewards), examples, loss, length.of(examples) if length else ())
    results["loss"] = float(terms["loss"].mean())
    if not len(terms["accuracy"]):
        return Findings(results, ["Every held-out comparison is a tie, so there is no accuracy.", *notes])
    accuracy: Estimate = proportion(terms["accuracy"].tolist())
    lengths = [agreement(example.characters, example.comparisons) for example in examples]
    results["longer_wins"] = fmean(hit for hit in lengths if hit is not None)
    detail = f'. "The longer reply wins" gets {results["longer_wins"]:.1%}.'
    if length:
        longer, shorter = (accuracy_where(rewards, examples, sign) for sign in (1, -1))
        results |= {"accuracy_longer": longer.value if longer else None}
        results |= {"accuracy_shorter": shorter.value if shorter else None}
        results["accuracy_all"] = accuracy.value
        if longer and shorter and (longer != accuracy or shorter != accuracy):
            accuracy = mean_of_two(longer, shorter, accuracy.count)
            detail = f", the mean of {longer.value:.1%} where the longer reply won and {shorter.value:.1%} where not."
    results |= {"accuracy": accuracy.value, "accuracy_low": accuracy.low, "accuracy_high": accuracy.high}
    lines = [f"Accuracy on {amount(accuracy.count, 'held-out prompt')}: {accuracy}{detail}"]
    if accuracy.low <= 0.5:
        lines.append(inconclusive(accuracy.count, "it is better than chance"))
    return Findings(results, [*lines, *notes])


def observe_rankings(
    rewards: Sequence[float], examples: Sequence[Example], length: LengthOffset | None, loss: VoteLoss = bradley_terry
) -> Observation:
    if not examples:
        return Observation({}, [])
    results = held_out_accuracy(rewards, examples, length, loss).results
    losses = preference_terms(torch.tensor(rewards), examples, loss, length.of(examples) if length else ())["loss"]
    return Observation({name: results.get(name) for name in ("loss", "accuracy")}, (-losses).tolist())


def inconclusive(prompts: int, claim: str) -> str:
    if prompts < ENOUGH_PROMPTS:
        return f"Too few prompts are held out to show that {claim}. Hold out more."
    return f"The held-out prompts do not show that {claim}."


def unless_surely_better(after: Scores, before: Scores, claim: str) -> list[str]:
    """Nothing is said if the scores from before are missing."""
    return [] if len(before) != len(after) or surely_better(after, before) else [inconclusive(len(after), claim)]


def accuracy_where(rewards: Sequence[float], examples: Sequence[Example], sign: int) -> Estimate | None:
    """On the comparisons that the longer response won (1), or the shorter (-1). Equal lengths count for both."""

    def chosen(example: Example) -> list[Comparison]:
        votes, length = example.comparisons, example.characters
        return [vote for vote in votes if sign * (length[vote.first] - length[vote.second]) * (vote.share - 0.5) >= 0]

    sizes = [len(example.responses) for example in examples]
    hits = preference_accuracy(torch.tensor(rewards), list(map(chosen, examples)), sizes).tolist()
    return proportion(hits) if hits else None
