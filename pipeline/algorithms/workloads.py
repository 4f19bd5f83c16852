"""Estimates of what a method's steps and watches cost, from which the watching is planned."""

from statistics import fmean

from pipeline.sampling.sampler import Decoding
from pipeline.tokenization.rows import tree_size
from pipeline.training.job import Job
from pipeline.training.watch_plan import Workload


def answer_tokens(job: Job, decoding: Decoding) -> float:
    """The mean of the data's responses, or else half of the limit."""
    most = decoding.max_new_tokens
    return fmean([min(length, most) for length in job.data.response_lengths] or [most / 2])


def offline_workload(job: Job, decoding: Decoding | None = None, passes: float = 1) -> Workload:
    """For a method that trains on the data's own responses, at the cost of so many training `passes` over each."""
    tokens = fmean(tree_size(example.sequences) for example in job.data.typical)
    work = Workload(passes * tokens * len(job.data.train) / job.schedule.steps_in_epoch, tokens)
    if decoding is None:
        return work
    prompt, answer = fmean(len(example.prompt) for example in job.data.typical), answer_tokens(job, decoding)
    return work._replace(answered=prompt + answer, decoded=min(decoding.max_new_tokens, 3 * answer))


def online_workload(job: Job, decoding: Decoding, responses: int, passes: float) -> Workload:
    """For a method that samples so many responses to each prompt."""
    prompt, answer = fmean(len(example.prompt) for example in job.data.typical), answer_tokens(job, decoding)
    step = passes * (prompt + responses * answer) * len(job.data.train) / job.schedule.steps_in_epoch
    return Workload(step, 0, prompt + answer, decoding.max_new_tokens, step_decodes=True)
