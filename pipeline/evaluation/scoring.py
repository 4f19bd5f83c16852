"""Models without a baseline, each by the scores that a judge gives its answers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.console import Json
from pipeline.data.agent_responses import as_asked
from pipeline.errors import UserError
from pipeline.evaluation.changes import SHOWN
from pipeline.evaluation.exam import Exam, Marks
from pipeline.evaluation.report.shown import shown_pair
from pipeline.evaluation.report.verdict import with_score_verdict
from pipeline.evaluation.slices import Slice
from pipeline.outputs.report import Difference, ScoredModel, ScoredSlice, ScoreReport, ShownPair
from pipeline.statistics.estimates import Shares
from pipeline.statistics.paired import mean_interval
from pipeline.statistics.passes import pass_at
from pipeline.statistics.vetoes import finite


def mean_score(scores: Sequence[float | None], clusters: Sequence[int], is_graded: bool) -> Difference | None:
    """Where scores are 0 or 1, an answer without one is wrong. Other scores have no worst, so it is left out."""
    values = finite(np.array(scores, float))
    if is_graded:
        return Difference(**vars(Shares(np.nan_to_num(values), clusters).estimate()))
    if not (known := ~np.isnan(values)).any():
        return None
    places = np.unique(np.array(clusters)[known], return_inverse=True)[1]
    sizes = np.bincount(places)
    low, high = mean_interval(np.bincount(places, values[known]) / sizes, sizes) or (None, None)
    return Difference(float(values[known].mean()), low, high, int(known.sum()))


def scored_model(exam: Exam, marks: Marks, model: int) -> ScoredModel:
    answered, scores, figures = marks.answered, marks.scores[model], marks.models[model]
    answers, is_graded = answered.answers[model], figures.pass_at is not None
    unscored = sum(whole and score is None for whole, score in zip(answers.whole, scores, strict=True))
    if 0 < unscored == sum(answers.whole):
        raise UserError(f"The judge gave no score to any answer of {figures.name}. Check it on one by hand.")

    def sliced(part: Slice) -> ScoredSlice:
        own = [scores[row] for row in part.rows]
        return ScoredSlice(
            name=part.name,
            column=part.column,
            value=part.value,
            prompts=len(own) // answered.responses,
            score=mean_score(own, [answered.clusters[row] for row in part.rows], is_graded),
            pass_at=pass_at(own, answered.responses) if is_graded else None,
        )

    def shown(row: int) -> ShownPair:
        group = replace(as_asked(answered.groups[row], answers.responses[row]), responses=[answers.responses[row]])
        return shown_pair(group, [0], "No score." if scores[row] is None else f"Score {scores[row]:.3g}.")

    lowest_first = sorted(range(len(scores)), key=lambda row: (scores[row] is None, scores[row] or 0))
    lowest: dict[int, int] = {}  # by prompt
    for row in lowest_first:
        lowest.setdefault(row // answered.responses, row)
    return ScoredModel(
        **vars(figures),
        score=mean_score(scores, answered.clusters, is_graded),
        unscored=unscored,
        slices=list(map(sliced, exam.slices)),
        worst=list(map(shown, list(lowest.values())[:SHOWN])),
    )


def score(exam: Exam) -> tuple[ScoreReport, list[Json]]:
    """The report, and its samples."""
    marks = exam.take()
    report = ScoreReport(**exam.inputs(marks), models=[])
    models = [with_score_verdict(scored_model(exam, marks, model), report) for model in range(len(exam.models))]
    return replace(report, models=models), [exam.sample(marks, row) for row in range(len(marks.answered.groups))]
