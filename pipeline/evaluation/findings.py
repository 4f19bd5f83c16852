"""What got better and what got worse for each model, on all prompts and in each slice."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from pipeline.evaluation.changes import Figure, PairedChange, decide
from pipeline.evaluation.contest import tally, verdict_risk
from pipeline.evaluation.slices import Slice
from pipeline.outputs.report import UNDECIDED, ComparedModel, SliceResult


class SliceChanges:
    def __init__(self, part: Slice, model: int, wins: Figure | None, measures: Sequence[Figure]) -> None:
        self.part = part
        judged = PairedChange(replace(wins, name=part.name), model, part.rows) if wins else None
        self.wins = judged if judged and judged.units.size else None
        self.measures = []
        for figure in measures:
            renamed = replace(figure, name=f"{figure.name} in {part.name}", label=figure.label or figure.name)
            change = PairedChange(renamed, model, part.rows)
            # A measure that applies only within this slice has been tested already.
            if 0 < change.units.size < PairedChange(figure, model).units.size:
                self.measures.append(change)
        self.changes = [self.wins, *self.measures] if self.wins else self.measures

    def record(self) -> SliceResult:
        outcome = self.wins.outcome if self.wins else None
        return SliceResult(
            name=self.part.name,
            column=self.part.column,
            value=self.part.value,
            prompts=len(self.part.rows),
            outcome=outcome,
            verdict=outcome if outcome in ("better", "worse", None) else UNDECIDED,
            changes=[change.record() for change in self.measures],
            examples=self.wins.examples() if self.wins else [],
            **vars(tally(self.wins.after.tolist() if self.wins else [])),
        )


def with_findings(
    models: Sequence[ComparedModel],
    figures: Sequence[Figure],
    slices: Sequence[Slice],
    wins: Figure | None,
    sliced: Sequence[Figure],
) -> list[ComparedModel]:
    """In each slice the judge's `wins` are tested, and the `sliced` figures."""
    whole, parts, every = {}, {}, {}
    for place in range(1, len(models) + 1):
        whole[place] = [change for figure in figures if (change := PairedChange(figure, place)).units.size]
        parts[place] = [SliceChanges(part, place, wins, sliced) for part in slices]
        every[place] = whole[place] + [change for part in parts[place] for change in part.changes]
    decide([change for changes in every.values() for change in changes], fmean(map(verdict_risk, models)))
    return [
        replace(
            model,
            regressions=[change.figure.name for change in every[place] if change.outcome == "worse"],
            improvements=[change.figure.name for change in every[place] if change.outcome == "better"],
            changes=[change.record() for change in whole[place]],
            slices=[part.record() for part in parts[place]],
        )
        for place, model in enumerate(models, 1)
    ]
