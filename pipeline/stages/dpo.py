"""DPO (Rafailov et al. 2023) on groups: the reward model's loss, with the policy's log-ratios as rewards."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch

from pipeline.data.group import standings
from pipeline.models.encoding import Example
from pipeline.models.kernels import to_device
from pipeline.models.network import Network, response_rows
from pipeline.outputs.output import Output
from pipeline.settings.training import DpoSettings
from pipeline.stages.job import Job, run_job
from pipeline.stages.memo import remembered
from pipeline.stages.preference import held_out_accuracy, preference_terms
from pipeline.stages.preview import preview
from pipeline.training.learner import Learner, Terms
from pipeline.training.loop import Findings, Method, Step, total_steps
from pipeline.training.losses import implicit_rewards


def run(settings: DpoSettings) -> Output:
    return run_job(settings, partial(method, settings))


def response_logprobs(network: Network, examples: Sequence[Example]) -> list[list[float]]:
    groups = network.infer([response_rows(example.prompt, example.responses) for example in examples], network.logprobs)
    return [[float(response.sum()) for response in group] for group in groups]


def reference_logprobs(reference: Network, job: Job, examples: Sequence[Example]) -> list[list[float]]:
    """Kept on disk a whole step at a time, so that a run which finds them there is the same to the last bit."""
    backbone, world = reference.backbone, reference.backbone.world
    how = backbone.quantize, backbone.full, backbone.layout, backbone.plan.token_budget, torch.get_num_threads()
    key = job.origin.identity, how, world.size, world.device.type, [(each.prompt, each.responses) for each in examples]
    return remembered(world, "reference", key, lambda: response_logprobs(reference, examples)) if examples else []


def imitated(example: Example) -> list[bool]:
    """The responses that beat the others, unless they are cut off, flagged or judged bad."""
    shares = [share or 0 for share in standings(len(example.responses), example.comparisons)]
    return [fit and 0.5 < share == max(shares) for share, fit in zip(shares, example.sound, strict=True)]


def method(settings: DpoSettings, job: Job) -> Method:
    policy = job.loader.trainable(job.origin, settings, job.chat)
    reference = job.loader.reference(job.origin, settings)
    learner = Learner(policy, settings, settings.peak_rate)
    revisits = total_steps(len(job.train), settings) * settings.batch_size > len(job.train)
    state: dict[str, Any] = {"reference": {}}  # by example, kept for later epochs

    def terms(sft_scale: float, batch: list[tuple[Example, list[float]]]) -> Terms:
        examples = [example for example, _ in batch]
        rows = [row for example in examples for row in response_rows(example.prompt, example.responses)]
        logprobs = torch.stack([own.sum() for own in policy.logprobs(rows).split([len(row.at) for row in rows])])
        theirs = to_device([value for _, values in batch for value in values], logprobs.device)
        rewards = implicit_rewards(logprobs, theirs, settings.beta)
        shares = [share for each in examples for share in standings(len(each.responses), each.comparisons)]
        sides = ([i for i, share in enumerate(shares) if sign * ((share or 0) - 0.5) > 0] for sign in (1, -1))
        won, lost = (to_device(side, logprobs.device, torch.long) for side in sides)
        watched = {"chosen_logprob": logprobs[won], "chosen_reward": rewards[won], "rejected_reward": rewards[lost]}
        found = preference_terms(rewards, examples) | watched
        if sft_scale:
            best = to_device([fit for example in examples for fit in imitated(example)], logprobs.device)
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
        ours, theirs = (
            torch.tensor([value for group in response_logprobs(network, job.held_out) for value in group])
            for network in (policy, reference)
        )
        judged = held_out_accuracy(implicit_rewards(ours, theirs, settings.beta).tolist(), job.held_out)
        seen = preview(job, settings, settings.seed, policy, reference)
        return Findings(judged.results | seen.results, judged.summary + seen.summary, seen.samples)

    return Method([learner], step, conclude, state=state)
