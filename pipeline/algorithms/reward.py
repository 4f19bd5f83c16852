"""The reward model: a score for a whole conversation, trained on comparisons and then centred."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean

import numpy as np
import torch

from pipeline.algorithms import probe
from pipeline.algorithms.preference import held_out_accuracy, preference_terms
from pipeline.engine.model import Model, whole_rows
from pipeline.judges.rewards import score_sequences
from pipeline.outputs.output import Output
from pipeline.settings.training import RewardSettings
from pipeline.tokenization.examples import Example
from pipeline.training.features import remembered_states
from pipeline.training.job import Job, run_job
from pipeline.training.loop import Findings, Method, Step
from pipeline.training.optimizer import Optimizer, Terms

CENTRING_PROMPTS = 128


def run(settings: RewardSettings) -> Output:
    return run_job(settings, partial(method, settings))


def method(settings: RewardSettings, job: Job) -> Method:
    network = job.loader.trainable(job.origin, settings, job.chat, scorer=True)
    learner = Optimizer(network, settings, settings.peak_rate)
    if settings.probe:
        return Method([learner], None, partial(fit_probe, network, job))

    def terms(batch: list[Example]) -> Terms:
        rows = [row for example in batch for row in whole_rows(example.sequences)]
        return preference_terms(network.scores(rows), batch)

    def step(step: Step) -> dict[str, float]:
        return learner.update(step.examples, lambda example: example.sequences, terms)

    def scores(examples: list[Example]) -> list[float]:
        return [score for group in score_sequences(network, [each.sequences for each in examples]) for score in group]

    def conclude() -> Findings:
        # The loss sees only differences, so the scores' level is arbitrary until it is set here.
        centre = list(job.train.select(np.argsort(job.train.keys, kind="stable")[:CENTRING_PROMPTS]))
        return held_out_accuracy(scores(job.held_out), job.held_out)._replace(offset=fmean(scores(centre)))

    return Method([learner], step, conclude)


@torch.no_grad()
def fit_probe(network: Model, job: Job) -> Findings:
    """Only the head is set. The adapter is saved as it came, so the result is a reward model like any other."""
    assert network.score is not None
    train, held_out = (remembered_states(job.loader, job.origin, own) for own in (job.train, job.held_out))
    weights, penalty = job.loader.world.once(lambda: probe.fit(train, [each.comparisons for each in job.train]))
    network.score.copy_(torch.from_numpy(weights))

    def scores(features: Sequence[np.ndarray]) -> list[float]:
        return [score for own in features for score in (own @ weights).tolist()]

    found = held_out_accuracy(scores(held_out), job.held_out)
    return found._replace(results=found.results | {"penalty": penalty}, offset=fmean(scores(train)))
