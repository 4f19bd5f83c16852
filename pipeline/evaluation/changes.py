"""How each figure changed from the baseline to a model, and which changes are sure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.outputs.report import EQUAL, SMALL, SUSPECT, TOO_FEW, UNDECIDED, Difference, FigureChange, ShownPair
from pipeline.statistics.paired import ONE_SIDE, Interval, SignFlips, mean_interval, rate_interval, significant
from pipeline.statistics.vetoes import finite

FALSE_ALARMS = 0.05  # the share of reports on equal models that may call anything worse
LEANING = 0.05  # the one-sided p-value from which a loss that is not sure is pointed out
ENOUGH = 30  # with fewer prompts, a quarter of them can get worse and still pass for chance
SHOWN = 5  # examples of a regression, and best and worst samples of a model

Values = Sequence[float | None]


@dataclass(frozen=True)
class Figure:
    """Something that is measured alike on every model, one unit at a time: a prompt, a question or a passage."""

    name: str
    values: Sequence[Values]  # for each model, the baseline first, a value for each unit or None
    direction: int = 0  # 1 if higher is better, -1 if lower is
    label: str = ""  # in a table, if not its name
    form: str = ""  # its format, if its values are not to choose one
    unit: str = "prompt"
    weights: Sequence[float] | None = None
    clusters: Sequence[int] | None = None  # units with the same number are not independent, and are tested as one
    logarithmic: bool = False  # the figure is e to the mean
    tolerance: float = 0  # a change of the mean up to this is too small to matter
    can_improve: bool = True  # False if a gain would prove nothing
    examples: Callable[[int, int], list[ShownPair]] | None = None  # what a model and the baseline did on a unit


class PairedChange:
    """One figure of one model against the baseline's, on those of the units `among` that both have a value for."""

    def __init__(self, figure: Figure, model: int, among: Sequence[int] | None = None) -> None:
        self.figure = figure
        self.model = model
        both = finite(np.array([figure.values[0], figure.values[model]], float))
        known = np.flatnonzero(~np.isnan(both).any(0))
        self.units = known if among is None else np.intersect1d(known, among)
        self.before, self.after = both[:, self.units]
        self.is_rate = figure.weights is None and bool(np.isin(both[:, known], (0, 1)).all())
        self.weights = np.ones(len(self.units)) if figure.weights is None else np.array(figure.weights)[self.units]
        # Equal inputs can differ in their last digits, from the batches that they were in.
        self.differences = np.where(np.isclose(self.after, self.before, 1e-6, 0), 0, self.after - self.before)
        self.gains = (figure.direction or 1) * self.weights * self.differences
        self.gain = float(self.gains.sum() / self.weights.sum()) if len(self.units) else 0.0
        self.outcome = UNDECIDED

    def by_cluster(self, values: np.ndarray) -> np.ndarray:
        """The sum of each cluster's values."""
        if self.figure.clusters is None:
            return values
        return np.bincount(np.unique(np.array(self.figure.clusters)[self.units], return_inverse=True)[1], values)

    def interval(self) -> Interval | None:
        weights = self.by_cluster(self.weights)
        differences = self.by_cluster(self.weights * self.differences) / weights
        if self.is_rate:
            return rate_interval(differences * weights / weights.mean())
        return mean_interval(differences, weights)

    @cached_property
    def flips(self) -> SignFlips:
        return SignFlips(self.by_cluster(self.gains))

    def p_value(self, side: int) -> float:
        """Of a gain (1) or a loss (-1)."""
        if side * self.gain <= 0:
            return 1.0
        return self.flips.p_higher if side > 0 else self.flips.p_lower

    def conclude(self, sure: int) -> None:
        """`sure` is 1 for a sure gain, -1 for a sure loss, and else 0."""
        figure = self.figure
        leans_worse = figure.direction and self.p_value(-1) <= LEANING
        if (sure or leans_worse) and abs(self.gain) <= figure.tolerance:
            self.outcome = SMALL
        elif sure and figure.direction and (sure < 0 or figure.can_improve):
            self.outcome = "better" if sure > 0 else "worse"
        elif sure:
            self.outcome = "higher" if sure * (figure.direction or 1) > 0 else "lower"
        elif leans_worse:
            self.outcome = SUSPECT
        elif len(self.units) < ENOUGH:
            self.outcome = TOO_FEW
        else:
            self.outcome = UNDECIDED if self.gains.any() else EQUAL

    def examples(self) -> list[ShownPair]:
        """The units that lost most."""
        if not self.figure.examples or self.outcome not in ("worse", SUSPECT):
            return []
        worst = [place for place in np.argsort(self.gains, kind="stable")[:SHOWN] if self.gains[place] < 0]
        return [example for place in worst for example in self.figure.examples(self.model, int(self.units[place]))]

    def record(self) -> FigureChange:
        figure = self.figure
        start, end = (float(np.average(values, weights=self.weights)) for values in (self.before, self.after))
        interval = self.interval()

        def scaled(mean: float) -> float:
            return float(np.exp(min(700, mean)) if figure.logarithmic else mean)

        low, high = (scaled(start + bound) - scaled(start) for bound in interval) if interval else (None, None)
        largest = max(abs(scaled(start)), abs(scaled(end)))
        usual_form = ".1%" if self.is_rate else ".4f" if 0 < largest < 0.1 else ".3f" if largest < 100 else ",.1f"
        return FigureChange(
            name=figure.name,
            label=figure.label or figure.name,
            direction=figure.direction,
            baseline=scaled(start),
            value=scaled(end),
            difference=Difference(scaled(end) - scaled(start), low, high, len(self.units)),
            outcome=self.outcome,
            unit=figure.unit,
            is_rate=self.is_rate,
            format=figure.form or usual_form,
            examples=self.examples(),
        )


def sure_ones(changes: Sequence[PairedChange], side: int, risk: float) -> list[PairedChange]:
    found = significant([change.flips for change in changes], [change.p_value(side) for change in changes], risk)
    return [changes[index] for index in found]


def decide(changes: Sequence[PairedChange], verdict_risk: float = 0) -> None:
    """Give an outcome to every change of a report. Those with a direction share one risk of a false alarm.

    The judge's verdict has used `verdict_risk` of it. A figure that surely gained is at no such risk, so it leaves
    its part to the others.
    """
    directed = [change for change in changes if change.figure.direction]
    gained = sure_ones(directed, 1, ONE_SIDE)
    at_risk = [change for change in directed if change not in gained]
    lost = sure_ones(at_risk, -1, FALSE_ALARMS - verdict_risk)
    for change in changes:
        if change.figure.direction:
            change.conclude((change in gained) - (change in lost))
        else:
            change.conclude((change.p_value(1) <= ONE_SIDE) - (change.p_value(-1) <= ONE_SIDE))
