"""The figures that are measured on each answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from pipeline.data.group import Group
from pipeline.episodes.repetition import worst_repetition
from pipeline.episodes.words import Run, spelt
from pipeline.evaluation.answers import ModelAnswers
from pipeline.evaluation.changes import Figure, Values
from pipeline.evaluation.measures import Measure, gaps, matched_sets
from pipeline.evaluation.report.shown import shown_pair
from pipeline.judges.rewards import Scorer
from pipeline.outputs.report import ShownPair

TOLERANCE = 0.001  # of a mean probability or share: less than one answer in a thousand turning from 0 to 1
OWN_NAMES = ("reward", "kl", "length", "stop_rate", "repetition", "perplexity", "copied")


@dataclass(frozen=True)
class AnsweredPrompts:
    groups: Sequence[Group]
    answers: Sequence[ModelAnswers]  # the baseline's first

    def pair(self, model: int, row: int) -> Group:
        return replace(self.groups[row], responses=[self.answers[index].responses[row] for index in (model, 0)])

    def pairs(self, model: int) -> list[Group]:
        return [self.pair(model, row) for row in range(len(self.groups))]

    def scores(self, model: int, scorer: Scorer) -> list[float | None]:
        answers = zip(self.groups, self.answers[model].responses, strict=True)
        return [score for (score,) in scorer([replace(group, responses=[answer]) for group, answer in answers])]

    def example(self, model: int, row: int, note: str = "") -> list[ShownPair]:
        return [shown_pair(self.pair(model, row), note=note)]

    def scored_example(self, values: Sequence[Values], model: int, row: int) -> list[ShownPair]:
        before, after = ("none" if (value := values[index][row]) is None else f"{value:.3g}" for index in (0, model))
        return self.example(model, row, f"From {before} to {after}.")

    def of_every_report(self, length_unit: str) -> list[Figure]:
        responses = [answers.responses for answers in self.answers]
        unknown: Values = [None] * len(self.groups)
        kls = [answers.kls or unknown for answers in self.answers]
        lengths = [answers.lengths(length_unit) for answers in self.answers]
        stops = [[float(response.finished) for response in model] for model in responses]
        repeats = [list(map(worst_repetition, model)) for model in responses]
        loops = partial(self.scored_example, repeats)
        return [
            Figure("stop_rate", stops, 1, "Stop rate", examples=self.example),
            Figure("repetition", repeats, -1, "Repetition", ".1%", tolerance=TOLERANCE, examples=loops),
            Figure("length", lengths, 0, f"Length ({length_unit})", ".1f"),
            Figure("kl", kls, 0, "KL from the baseline (nats)", ".2f"),
        ]

    def measured(self, measure: Measure, scores: Sequence[Values]) -> Figure:
        name = f"{measure.name} (measure)" if measure.name in OWN_NAMES else measure.name
        tolerance = TOLERANCE if measure.reward.gives_probability else 0
        scored = partial(self.scored_example, scores)
        if "gap" not in measure.options:
            return Figure(name, scores, measure.direction, tolerance=tolerance, examples=scored)
        sets = matched_sets(self.groups, measure.options["gap"])

        def extremes(model: int, first: int) -> list[ShownPair]:
            rows = next(rows for rows in sets if rows[0] == first)
            ranked = sorted((score, row) for row in rows if (score := scores[model][row]) is not None)
            return [*scored(model, ranked[0][1]), *scored(model, ranked[-1][1])]

        values = [gaps(model_scores, sets) for model_scores in scores]
        return Figure(name, values, measure.direction, unit="set", tolerance=tolerance, examples=extremes)

    def copying(self, copied: Sequence[Sequence[Run | None]]) -> Figure:
        def examples(model: int, row: int) -> list[ShownPair]:
            return self.example(model, row, f"Copied: {spelt(copied[model][row] or ())} ...")

        values = [[float(run is not None) for run in model] for model in copied]
        return Figure("copied", values, -1, "Copying", examples=examples)
