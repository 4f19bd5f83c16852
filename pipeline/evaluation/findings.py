"""What got better and what got worse for each model, on all prompts and in each slice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.console import Json
from pipeline.evaluation.changes import UNDECIDED, Change, Figure, decide
from pipeline.evaluation.contest import tally
from pipeline.evaluation.slices import Slice


@dataclass(frozen=True)
class SliceChanges:
    part: Slice
    wins: Change | None  # of the judge's shares, from a draw
    measures: list[Change]

    @property
    def changes(self) -> list[Change]:
        return [self.wins, *self.measures] if self.wins else self.measures

    def to_json(self) -> Json:
        outcome = self.wins.outcome if self.wins else None
        row: Json = {"name": self.part.name, "column": self.part.column, "value": self.part.value}
        row |= {"prompts": len(self.part.rows), "outcome": outcome}
        row |= {"verdict": outcome if outcome in ("better", "worse", None) else UNDECIDED}
        row |= tally(self.wins.after.tolist() if self.wins else [])
        examples = self.wins.examples() if self.wins else []
        return row | {"examples": examples, "changes": [change.to_json() for change in self.measures]}


def in_slice(part: Slice, model: int, wins: Figure | None, measures: Sequence[Figure]) -> SliceChanges:
    def change(figure: Figure, name: str) -> Change | None:
        found = Change(replace(figure, name=name, label=figure.label or figure.name), model, part.rows)
        return found if len(found.units) else None

    # A measure that applies only within this slice has been tested already.
    wider = [
        figure for figure in measures if len(Change(figure, model, part.rows).units) < len(Change(figure, model).units)
    ]
    changes = [change(figure, f"{figure.name} in {part.name}") for figure in wider]
    return SliceChanges(part, change(wins, part.name) if wins else None, list(filter(None, changes)))


def findings(
    figures: Sequence[Figure],
    slices: Sequence[Slice],
    wins: Figure | None,
    sliced: Sequence[Figure],
    verdict_risk: float,
) -> list[Json]:
    """For each model. In each slice the judge's `wins` are tested, and the `sliced` figures."""
    models = range(1, len(figures[0].values))
    whole = [[change for figure in figures if len((change := Change(figure, model)).units)] for model in models]
    parts = [[in_slice(part, model, wins, sliced) for part in slices] for model in models]
    by_model = [
        [*changes, *(change for part in model_parts for change in part.changes)]
        for changes, model_parts in zip(whole, parts, strict=True)
    ]
    decide([change for changes in by_model for change in changes], verdict_risk)
    return [
        {
            "regressions": [change.figure.name for change in every if change.outcome == "worse"],
            "improvements": [change.figure.name for change in every if change.outcome == "better"],
            "changes": [change.to_json() for change in changes],
            "slices": [part.to_json() for part in model_parts],
        }
        for every, changes, model_parts in zip(by_model, whole, parts, strict=True)
    ]
