"""DPO (Rafailov et al. 2023) on groups: the reward model's loss, with the policy's log-ratios as rewards."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from pipeline.algorithms import losses
from pipeline.algorithms.preference import held_out_accuracy, preference_terms
from pipeline.algorithms.preview import preview
from pipeline.data.group import standings
from pipeline.engine.kernels import to_device
from pipeline.engine.model import Model, response_rows
from pipeline.outputs.output import Output
from pipeline.settings.training import DpoSettings
from pipeline.tokenization.examples import Example
from pipeline.training.job import Job, run_job
from pipeline.training.loop import Findings, Method, Step, total_steps
from pipeline.training.memo import remembered
from pipeline.training.optimizer import Optimizer, Terms


def run(settings: DpoSettings) -> Output:
    return run_job(settings, partial(method, settings))


def reference_logprobs(reference: Model | None, job: Job, examples: Sequence[Example]) -> list[list[float]]:
    """Kept on disk a whole step at a time, so that a run which finds them there is the same to the last bit."""
    if not reference or not examples:
        return [[0.0] * len(each.responses) for each in examples]
    backbone, world = reference.backbone, reference.backbone.world
    how = backbone.quantize, backbone.full, backbone.layout, backbone.plan.token_budget, torch.get_num_threads()
    key = job.origin.identity, how, world.size, world.device.type, [(each.prompt, each.responses) for each in examples]
    return remembered(world, "reference", key, lambda: reference.response_logprobs(examples))


def imitated(example: Example) -> list[bool]:
    """The responses that beat the others, unless they are cut off, flagged or judged bad."""
    shares = [share or 0 for share in standings(len(example.responses), example.comparisons)]
    return [sound and 0.5 < share == max(shares) for share, sound in zip(shares, example.sound, strict=True)]


def method(settings: DpoSettings, job: Job) -> Method:
    relative = losses.PREFERENCE_LOSSES[settings.loss]
    loss = partial(relative.loss, **{name: getattr(settings, name) for name in relative.settings})
    policy = job.loader.trainable(job.origin, settings, job.chat)
    reference = job.loader.reference(job.origin, settings) if relative.has_reference else None
    learner = Optimizer(policy, settings, settings.peak_rate)
    revisits = total_steps(len(job.train), settings) > math.ceil(len(job.train) / settings.batch_size)
    state: dict[str, Any] = {"reference": {}}  # by example, kept for later epochs

    def implicit_rewards(ours: Tensor, theirs: Sequence[list[float]], examples: Sequence[Example]) -> Tensor:
        """The reward for which the policy is optimal (eq. 5). Log-probabilities are [responses]."""
        ratios = ours - to_device([value for own in theirs for value in own], ours.device)
        lengths = [len(response) if relative.per_token else 1 for each in examples for response in each.responses]
        return settings.beta * ratios / to_device(lengths, ours.device)

    def terms(sft_scale: float, batch: list[tuple[Example, list[float]]]) -> Terms:
        examples = [example for example, _ in batch]
        rows = [row for example in examples for row in response_rows(example.prompt, example.responses)]
        logprobs = torch.stack([own.sum() for own in policy.logprobs(rows).split([len(row.at) for row in rows])])
        rewards = implicit_rewards(logprobs, [theirs for _, theirs in batch], examples)
        shares = [share for each in examples for share in standings(len(each.responses), each.comparisons)]
        sides = ([i for i, share in enumerate(shares) if sign * ((share or 0) - 0.5) > 0] for sign in (1, -1))
        won, lost = (to_device(side, logprobs.device, torch.long) for side in sides)
        watched = {"chosen_logprob": logprobs[won], "chosen_reward": rewards[won], "rejected_reward": rewards[lost]}
        found = preference_terms(rewards, examples, loss) | watched
        if sft_scale:
            best = to_device([each for example in examples for each in imitated(example)], logprobs.device)
            own = (logprobs * best).split([len(example.responses) for example in examples])
            found["loss"] = found["loss"] - sft_scale * torch.stack([each.sum() for each in own])
        return found

    def step(step: Step) -> dict[str, float]:
        known = state["reference"] if revisits else {}
        new = {index: example for index, example in zip(step.indices, step.examples, strict=True) if index not in known}
        known.update(zip(new, reference_logprobs(reference, job, list(new.values())), strict=True))
        items = [(example, known[index]) for index, example in zip(step.indices, step.examples, strict=True)]
        # The step averages over prompts, and the SFT term is a mean over tokens.
        tokens = sum(len(own) for each in step.examples for own in compress(each.responses, imitated(each)))
        sft_scale = settings.sft_weight * len(items) / max(1, tokens)
        return learner.update(items, lambda item: item[0].sequences, partial(terms, sft_scale))

    def conclude() -> Findings:
        ours = torch.tensor([value for group in policy.response_logprobs(job.held_out) for value in group])
        rewards = implicit_rewards(ours, reference_logprobs(reference, job, job.held_out), job.held_out)
        judged = held_out_accuracy(rewards.tolist(), job.held_out, loss)
        seen = preview(job, settings, settings.seed, policy, reference)
        return Findings(judged.results | seen.results, judged.summary + seen.summary, seen.samples)

    return Method([learner], step, conclude, state=state)
