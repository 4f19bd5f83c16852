"""Instruction tuning: cross-entropy on the assistant's tokens."""

from collections.abc import Sequence
from itertools import compress, count
from statistics import fmean

from pipeline.algorithms.held_out import NOTHING_HELD_OUT, unless_surely_better
from pipeline.algorithms.previews import Previews
from pipeline.algorithms.workloads import offline_workload
from pipeline.console import amount
from pipeline.methods.sft import SftSettings
from pipeline.tokenization.examples import Example
from pipeline.tokenization.rows import TokenRow
from pipeline.training.algorithm import Algorithm, Findings, Observation, State, Step
from pipeline.training.job import Job
from pipeline.training.model import Objective, Terms
from pipeline.training.watch_plan import Workload


class SftState(State):
    loss_before: float | None = None
    scores_before: list[float] = []


def trained_row(example: Example) -> TokenRow:
    """The conversation, with the positions of the assistant's tokens."""
    return TokenRow(example.sequences[0], list(compress(count(len(example.prompt)), example.trained)))


class Sft(Algorithm):
    state: SftState

    def __init__(self, settings: SftSettings, job: Job) -> None:
        self.settings, self.job, self.state = settings, job, SftState()
        # A stop token that the base never learnt starts many nats too low. At LoRA's rate a short run would never stop.
        self.policy = job.policy(new_row_rate=min(10 * job.schedule.peak_rate, 5e-3))
        self.models = [self.policy]
        actor = job.actor(self.policy, job.decoding(settings))
        is_watched = settings.samples and job.data.held_out and settings.eval_every != 0
        self.previews = Previews(settings, job, actor, job.free_reference() if is_watched else None)

    def begin(self) -> None:
        if self.job.data.held_out:
            self.state.scores_before = self.scores(self.job.data.held_out)
            self.state.loss_before = -fmean(self.state.scores_before)

    def step(self, step: Step) -> dict[str, float]:
        metrics = self.policy.update(Objective(step.examples, lambda example: example.sequences, self.terms))
        return metrics | {"loss": metrics["loss"] + metrics.get("balancing_loss", 0)}  # as transformers reports it

    def terms(self, batch: list[Example]) -> Terms:
        return {"loss": -self.policy.logprobs([trained_row(example) for example in batch])}

    def scores(self, examples: Sequence[Example]) -> list[float]:
        """Each example's log-probability, scaled so that minus their mean is the loss for a token."""
        rows = [trained_row(example) for example in examples]
        tokens = fmean([len(row.at) for row in rows] or [1])
        groups = self.policy.infer([[row] for row in rows], self.policy.logprobs)
        return [float(logprobs.sum()) / tokens for (logprobs,) in groups]

    def workload(self) -> Workload:
        return offline_workload(self.job, self.previews.actor.decoding if self.job.data.held_out else None)

    def observe(self, prompts: int, answers: int) -> Observation:
        scores = self.scores(self.job.data.held_out[:prompts])
        return Observation({"loss": -fmean(scores) if scores else None}, scores, self.previews.figures(answers))

    def conclude(self) -> Findings:
        if not (held_out := self.job.data.held_out):
            return Findings(summary=[NOTHING_HELD_OUT])
        start = self.state if self.state.begun_on == self.job.data.held_out_hash else SftState()
        scores = self.scores(held_out)
        before, after = start.loss_before, -fmean(scores)
        was = "unknown" if before is None else f"{before:.3f}"
        lines = [f"Loss on {amount(len(held_out), 'held-out example')}: {was} before, {after:.3f} after."]
        lines += unless_surely_better(scores, start.scores_before, "the loss fell")
        return Findings({"loss_before": before, "loss": after}, lines) + self.previews.findings()
