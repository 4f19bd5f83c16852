"""Measure the model on held-out prompts while it trains, and keep the best one that is still healthy."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from pydantic import BaseModel
from scipy.special import stdtrit

from pipeline.training.algorithm import Algorithm, Findings
from pipeline.training.health import AnswerFigures
from pipeline.training.model import Weights
from pipeline.training.watch_plan import WatchPlan

PATIENCE = 3  # bad watches in a row, after which the run stops
CONFIDENCE = 0.95

Scores = Sequence[float | None]


def surely_better(first: Scores, second: Scores) -> bool:
    """A paired t-test over prompts. A veto, which is minus infinity, counts as a little below every other score."""
    pairs = [(one, other) for one, other in zip(first, second, strict=False) if one is not None and other is not None]
    finite = [score for pair in pairs for score in pair if math.isfinite(score)] or [0.0]
    lowest = min(finite) - ((max(finite) - min(finite)) / 2 or 1)
    leads = [max(one, lowest) - max(other, lowest) for one, other in pairs]
    if len(leads) < 3 or fmean(leads) <= 1e-6 * max(map(abs, finite)):  # equal scores differ by rounding
        return False
    return bool(fmean(leads) > stdtrit(len(leads) - 1, CONFIDENCE) * stdev(leads) / math.sqrt(len(leads)))


def finite_mean(scores: Scores) -> tuple[int, float]:
    """Orders watches by their vetoes, and then by the mean of their other scores."""
    finite = [score for score in scores if score is not None and math.isfinite(score)]
    return -list(scores).count(-math.inf), fmean(finite) if finite else -math.inf


class Watch(BaseModel):
    step: int
    figures: dict[str, float | None]
    unhealthy: str = ""  # why, if it is
    worse_than: int | None = None  # an earlier step that was surely better


class WatchState(BaseModel):
    """Part of each checkpoint, with the kept weights."""

    history: list[Watch] = []
    first_answers: AnswerFigures | None = None
    latest_answers: AnswerFigures | None = None
    best_step: int | None = None
    best_scores: list[float | None] = []
    kept_step: int = 0
    measured_by: str = ""  # a hash of the prompts and the rewards, which --resume may change


class Watcher:
    """The kept model is the latest healthy one that is not surely worse than the best.

    On a few prompts the very best score is partly luck, and a later model has learnt from more data.
    """

    def __init__(self, algorithm: Algorithm, plan: WatchPlan, keeps_best: bool, measured_by: str) -> None:
        self.algorithm, self.plan, self.measured_by = algorithm, plan, measured_by
        self.keeps_best = keeps_best and plan.measures
        self.state = WatchState()
        self.kept: Weights = {}  # empty once the model's own weights are the ones to keep

    @property
    def gave_up(self) -> bool:
        latest = [watch for watch in self.state.history if watch.step][-PATIENCE:]
        return self.keeps_best and sum(bool(watch.unhealthy or watch.worse_than) for watch in latest) == PATIENCE

    def is_due(self, step: int, is_last: bool) -> bool:
        is_new = all(watch.step != step for watch in self.state.history)
        return bool(self.plan.every) and is_new and (is_last or step % self.plan.every == 0)

    def watch(self, step: int, is_last: bool) -> Watch:
        state, watch = self.state, Watch(step=step, figures={})
        if self.plan.measures:
            # Every later watch is held against the first one's answers, so chance should have less part in those.
            count = self.plan.answers * (2 if not step and self.algorithm.health and self.plan.prompts else 1)
            figures, scores, answers = self.algorithm.observe(self.plan.prompts, count)
            watch.figures = figures | (answers.means() if answers else {})
            state.first_answers = state.first_answers or answers
            if any(score is not None and math.isnan(score) for score in scores):
                watch.unhealthy = f"the {self.algorithm.criterion} is not a number"
            elif step and answers and state.first_answers and self.algorithm.health:
                watch.unhealthy = self.algorithm.health.problem(answers, state.first_answers, state.latest_answers)
                state.latest_answers = answers
            if step and not watch.unhealthy:
                watch.worse_than = self.compare(step, scores)
        state.history = sorted([*state.history, watch], key=lambda watch: watch.step)
        if self.keeps_best and (not step or (step > state.kept_step and not watch.unhealthy and not watch.worse_than)):
            self.kept.clear()  # so that the old copy and the new one are never both held
            self.kept, state.kept_step = {} if is_last else self.algorithm.models[0].snapshot(), step
        return watch

    def compare(self, step: int, scores: Scores) -> int | None:
        """Returns the best step if it is surely better than this one."""
        state = self.state
        is_first = state.best_step is None or state.measured_by != self.measured_by
        if not is_first and surely_better(state.best_scores, scores):
            return state.best_step
        if is_first or finite_mean(scores) >= finite_mean(state.best_scores):
            state.best_step, state.best_scores, state.measured_by = step, list(scores), self.measured_by
        return None

    def finish(self, last_step: int, planned: int) -> Findings:
        """Leaves the model with the kept weights, and says which they are."""
        state = self.state
        if not self.plan.measures or not state.history:
            return Findings({}, [])
        last = state.history[-1]
        if not self.keeps_best:
            fault = self.fault(last)
            return Findings({"kept_step": last_step}, [f"Kept the last step as asked, but {fault}."] if fault else [])
        if self.kept:
            self.algorithm.models[0].restore(self.kept)
        lines = []
        if self.gave_up and last.step < planned:
            lines.append(f"Stopped after step {last.step} of {planned}, since the model only got worse.")
        later = next((watch for watch in state.history if watch.step > state.kept_step), None)
        reason = f": at step {later.step}, {self.fault(later)}" if later else ""
        if not state.kept_step:
            lines.append(
                f"The result is the starting model, UNTRAINED{reason}. Lower --learning-rate, or check the data."
            )
        elif later:
            lines.append(f"The result is step {state.kept_step}{reason}. --keep last keeps the last step.")
        else:
            reasons = ["it is healthy"] if state.first_answers and self.algorithm.health else []
            if state.best_scores:
                reasons.append(f"no earlier one had a surely better {self.algorithm.criterion}")
            lines.append(
                f"The result is step {state.kept_step}, the latest: {', and '.join(reasons) or 'it is no worse'}."
            )
        return Findings({"kept_step": state.kept_step}, lines)

    def fault(self, watch: Watch) -> str:
        if watch.worse_than:
            return f"the {self.algorithm.criterion} was surely worse than at step {watch.worse_than}"
        return watch.unhealthy
