"""Instruction tuning: cross-entropy on the assistant's tokens."""

from functools import partial
from itertools import compress, count
from typing import Any

import torch

from pipeline.algorithms.preview import NOTHING_HELD_OUT, preview
from pipeline.engine.layouts import TokenRow
from pipeline.outputs.output import Output
from pipeline.settings.training import SftSettings
from pipeline.tokenization.examples import Example
from pipeline.training.job import Job, run_job
from pipeline.training.loop import Findings, Method, Step
from pipeline.training.optimizer import Optimizer, Terms


def run(settings: SftSettings) -> Output:
    return run_job(settings, partial(method, settings))


def trained_row(example: Example) -> TokenRow:
    return TokenRow(example.sequences[0], list(compress(count(len(example.prompt)), example.trained)))


def method(settings: SftSettings, job: Job) -> Method:
    policy = job.loader.trainable(job.origin, settings, job.chat)
    # A stop token that the base never learnt starts many nats too low. At LoRA's rate a short run would never stop.
    row_rate = 0 if job.origin.has_adapter else min(10 * settings.peak_rate, 5e-3)
    learner = Optimizer(policy, settings, settings.peak_rate, row_rate)
    state: dict[str, Any] = {}

    def terms(batch: list[Example]) -> Terms:
        return {"loss": -policy.logprobs([trained_row(example) for example in batch])}

    def step(step: Step) -> dict[str, float]:
        return learner.update(step.examples, lambda example: example.sequences, terms)

    def held_out_loss() -> float:
        logprobs = policy.infer([[trained_row(example)] for example in job.held_out], policy.logprobs)
        return -float(torch.cat([own[0] for own in logprobs]).mean())

    def begin() -> None:
        state["loss_before"] = held_out_loss() if job.held_out else None

    def conclude() -> Findings:
        if not job.held_out:
            return Findings({}, [NOTHING_HELD_OUT])
        loss, seen = held_out_loss(), preview(job, settings, settings.seed, policy)
        line = f"Loss on {len(job.held_out)} held-out examples: {state['loss_before']:.3f} before, {loss:.3f} after."
        return Findings(state | {"loss": loss} | seen.results, [line, *seen.summary], seen.samples)

    return Method([learner], step, conclude, begin, state)
