"""The reward model: a score at a conversation's last token, trained on comparisons and then centred."""

from functools import partial
from statistics import fmean

import numpy as np

from pipeline.models.encoding import Example
from pipeline.models.rewards import score_sequences, whole_rows
from pipeline.outputs.output import Output
from pipeline.settings.training import RewardSettings
from pipeline.stages.job import Job, run_job
from pipeline.stages.preference import held_out_accuracy, preference_terms
from pipeline.training.learner import Learner, Terms
from pipeline.training.loop import Findings, Method, Step

CENTRING_PROMPTS = 128


def run(settings: RewardSettings) -> Output:
    return run_job(settings, partial(method, settings))


def method(settings: RewardSettings, job: Job) -> Method:
    network = job.loader.trainable(job.origin, settings, job.chat, scorer=True)
    learner = Learner(network, settings, settings.peak_rate)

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
