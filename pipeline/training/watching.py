"""Measure the model on held-out prompts while it trains, and keep the best one that is still healthy."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np
from pydantic import BaseModel
from scipy.special import stdtrit

from pipeline.training.algorithm import Algorithm, Findings
from pipeline.training.health import AnswerFigures
from pipeline.training.model import Weights
from pipeline.training.watch_plan import WatchPlan

PATIENCE = 3  # bad watches in a row, after which the run stops
CONFIDENCE = 0.95
DIVERGED = 1.25  # times the starting model's held-out loss

Scores = Sequence[float | None]


def surely_better(first: Scores, second: Scores) -> bool:
    """A paired t-test over prompts. An infinite score, such as a veto, counts as a little beyond every other."""
    pairs = [(one, other) for one, other in zip(first, second, strict=False) if one is not None and other is not None]
    finite = [score for pair in pairs for score in pair if math.isfinite(score)] or [0.0]
    margin = (max(finite) - min(finite)) / 2 or 1
    cut = np.clip(np.reshape(pairs, (-1, 2)), min(finite) - margin, max(finite) + margin)
    leads = (cut[:, 0] - cut[:, 1]).tolist()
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
    worse_than_start: bool = False


class WatchState(BaseModel):
    """Part of each checkpoint, with the kept weights."""

    history: list[Watch] = []
    first_answers: AnswerFigures | None = None
    latest_answers: AnswerFigures | None = None
    best_step: int | None = None
    best_scores: list[float | None] = []
    kept_step: int = 0
    first_scores: list[float | None] = []
    # Hashes of what --resume may change.
    prompts: str = ""
    rewards: str = ""


class Watcher:
    """The kept model is the latest healthy one that is not surely worse than the best.

    On a few prompts the very best score is partly luck, and a later model has learnt from more data.
    """

    def __init__(self, algorithm: Algorithm, plan: WatchPlan, keeps_best: bool, prompts: str, rewards: str) -> None:
        self.algorithm, self.plan, self.prompts, self.rewards = algorithm, plan, prompts, rewards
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
        state, watch = self.state, self.measure(step) if self.plan.measures else Watch(step=step, figures={})
        state.history = sorted([*state.history, watch], key=lambda watch: watch.step)
        if self.keeps_best and (not step or (step > state.kept_step and not watch.unhealthy and not watch.worse_than)):
            self.kept.clear()  # so that the old copy and the new one are never both held
            self.kept, state.kept_step = {} if is_last else self.algorithm.models[0].snapshot(), step
        return watch

    def measure(self, step: int) -> Watch:
        state, health = self.state, self.algorithm.health
        self.forget_other_measures()
        # Every later watch is held against the first one's answers, so chance should have less part in those.
        count = self.plan.answers * (2 if not step and health and self.plan.prompts else 1)
        figures, scores, answers = self.algorithm.observe(self.plan.prompts, count)
        watch = Watch(step=step, figures=figures | (answers.means() if answers else {}))
        state.first_answers = state.first_answers or answers
        if not step:
            state.first_scores = list(scores)
            return watch
        if answers and state.first_answers and health:
            watch.unhealthy = health.problem(answers, state.first_answers, state.latest_answers)
            state.latest_answers = answers
        watch.worse_than_start = surely_better(state.first_scores, scores)
        before, loss = state.history[0].figures.get("loss"), figures.get("loss")
        if loss is not None and not math.isfinite(loss):
            watch.unhealthy = "the held-out loss was not finite"
        elif watch.worse_than_start and before and loss and loss > DIVERGED * before:
            watch.unhealthy = watch.unhealthy or f"the held-out loss rose from {before:.3g} to {loss:.3g}"
        if watch.unhealthy:
            return watch
        if surely_better(state.best_scores, scores):
            watch.worse_than = state.best_step
        elif not state.best_scores or finite_mean(scores) >= finite_mean(state.best_scores):
            state.best_step, state.best_scores = step, list(scores)
        return watch

    def forget_other_measures(self) -> None:
        """After --resume, what was seen on other prompts or by other rewards is no basis for comparing."""
        state = self.state
        if (state.prompts, state.rewards) != (self.prompts, self.rewards):
            state.first_scores, state.best_scores = [], []
        if state.prompts != self.prompts:
            state.first_answers = state.latest_answers = None
        state.prompts, state.rewards = self.prompts, self.rewards

    def finish(self, last_step: int, planned: int) -> Findings:
        """Leaves the model with the kept weights, and says which they are."""
        state = self.state
        if not self.plan.measures or not state.history:
            return Findings({}, [])
        seen = {watch.step: watch for watch in state.history if watch.step <= last_step}
        if not self.keeps_best or state.kept_step > last_step:  # the method itself may have gone back further
            state.kept_step = last_step
        elif self.kept and state.kept_step < last_step:
            self.algorithm.go_back(self.kept)
        lines = []
        if self.gave_up and last_step < planned:
            lines.append(f"Stopped after step {state.history[-1].step} of {planned}, since the model only got worse.")
        kept, later = seen[state.kept_step], next((seen[step] for step in seen if step > state.kept_step), None)
        lines += self.explain(kept, later)
        if kept.worse_than_start:
            lines.append(f"Its {self.algorithm.criterion} is surely WORSE than the starting model's.")
        return Findings({"kept_step": state.kept_step}, lines)

    def explain(self, kept: Watch, later: Watch | None) -> list[str]:
        reason = f": at step {later.step}, {self.fault(later)}" if later else ""
        if not kept.step:
            return [f"The result is the starting model, UNTRAINED{reason}. Lower --learning-rate, or check the data."]
        if fault := self.fault(kept):
            return [f"The result is step {kept.step}, although {fault}."]
        if later:
            return [f"The result is step {kept.step}{reason}. --keep last keeps the last step."]
        reasons = ["it is healthy"] if self.state.first_answers and self.algorithm.health else []
        if self.state.best_scores and not kept.worse_than_start:
            reasons.append(f"no earlier one had a surely better {self.algorithm.criterion}")
        return [f"The result is step {kept.step}, the latest{': ' if reasons else ''}{', and '.join(reasons)}."]

    def fault(self, watch: Watch) -> str:
        if watch.worse_than:
            return f"the {self.algorithm.criterion} was surely worse than at step {watch.worse_than}"
        return watch.unhealthy
