"""Instruction tuning: cross-entropy on the assistant's tokens."""

from itertools import compress, count

import torch

from pipeline.algorithms.held_out import NOTHING_HELD_OUT, preview
from pipeline.settings.training import SftSettings
from pipeline.tokenization.examples import Example
from pipeline.tokenization.rows import TokenRow
from pipeline.training.algorithm import Algorithm, Findings, State, Step
from pipeline.training.job import Job
from pipeline.training.model import Objective, Terms


class SftState(State):
    loss_before: float | None = None


def trained_row(example: Example) -> TokenRow:
    """The conversation, with the positions of the assistant's tokens."""
    return TokenRow(example.sequences[0], list(compress(count(len(example.prompt)), example.trained)))


class Sft(Algorithm):
    state: SftState

    def __init__(self, settings: SftSettings, job: Job) -> None:
        self.settings, self.job, self.state = settings, job, SftState()
        # A stop token that the base never learnt starts many nats too low. At LoRA's rate a short run would never stop.
        self.policy = job.policy(row_rate=min(10 * settings.peak_rate, 5e-3))
        self.models = [self.policy]

    def begin(self) -> None:
        self.state.loss_before = self.held_out_loss() if self.job.held_out else None

    def step(self, step: Step) -> dict[str, float]:
        metrics = self.policy.update(Objective(step.examples, lambda example: example.sequences, self.terms))
        return metrics | {"loss": metrics["loss"] + metrics.get("balancing_loss", 0)}  # as transformers reports it

    def terms(self, batch: list[Example]) -> Terms:
        return {"loss": -self.policy.logprobs([trained_row(example) for example in batch])}

    def held_out_loss(self) -> float:
        groups = self.policy.infer([[trained_row(example)] for example in self.job.held_out], self.policy.logprobs)
        return -float(torch.cat([logprobs for (logprobs,) in groups]).mean())

    def conclude(self) -> Findings:
        if not (count := len(self.job.held_out)):
            return Findings({}, [NOTHING_HELD_OUT])
        before, after = self.state.loss_before, self.held_out_loss()
        answers = preview(self.job, self.settings, self.policy)
        line = f"Loss on {count} held-out examples: {before:.3f} before, {after:.3f} after."
        results = {"loss_before": before, "loss": after} | answers.results
        return Findings(results, [line, *answers.summary], answers.samples)
