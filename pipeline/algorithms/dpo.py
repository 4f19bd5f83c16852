"""DPO (Rafailov et al. 2023) on groups: the reward model's loss, with the policy's log-ratios as rewards."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, compress
from statistics import fmean

import torch
from torch import Tensor

from pipeline.algorithms.anchor import anchor_loss, anchored
from pipeline.algorithms.dpo_losses import preference_loss_of, require_gradient
from pipeline.algorithms.first_update import SizedState, sized_update
from pipeline.algorithms.held_out import held_out_accuracy, observe_rankings
from pipeline.algorithms.length import LengthOffset
from pipeline.algorithms.losses import preference_terms, sums
from pipeline.algorithms.previews import Previews, watched_reference
from pipeline.algorithms.reference import ReferenceLogprobs
from pipeline.algorithms.workloads import offline_workload
from pipeline.data.group import standings
from pipeline.methods.dpo import DpoSettings
from pipeline.tensors import to_device
from pipeline.tokenization.examples import Example
from pipeline.training.algorithm import Algorithm, Findings, Observation, Step
from pipeline.training.health import HealthLimits, Likelihoods
from pipeline.training.job import Job
from pipeline.training.measured import Measured
from pipeline.training.model import Objective, Terms
from pipeline.training.watch_plan import INFERENCE, Workload

Item = tuple[Example, Tensor]  # with the reference's log-probability of each token of its responses


def response_lengths(examples: Sequence[Example]) -> list[int]:
    return [len(response) for example in examples for response in example.responses]


def vote_shares(example: Example) -> list[float]:
    return [share or 0 for share in standings(len(example.responses), example.comparisons)]


def imitated(example: Example) -> list[bool]:
    """The responses that beat the others, unless they are cut off, flagged or judged bad."""
    shares = vote_shares(example)
    return [sound and 0.5 < share == max(shares) for share, sound in zip(shares, example.sound, strict=True)]


class Dpo(Algorithm):
    state: SizedState

    def __init__(self, settings: DpoSettings, job: Job) -> None:
        self.settings, self.job, self.state = settings, job, SizedState()
        self.loss = preference_loss_of(settings, job.inputs.functions.get("loss"))
        self.length = LengthOffset.fit(job.data.train, self.loss.of_vote) if settings.length == "neutral" else None
        if "loss" in job.inputs.functions and not settings.sft_weight:
            require_gradient(job.data.train, self.loss, self.length)
        self.policy = job.policy(holds_rows=settings.length == "neutral")
        self.models = [self.policy]
        reference = job.reference() if self.loss.has_reference else None
        self.reference = ReferenceLogprobs(job, reference)
        self.held_out = Measured(self.policy, lambda part: self.reference.beside(self.policy, job.data.held_out[part]))
        work = offline_workload(job, 1 + (INFERENCE / max(1, job.schedule.epochs) if reference else 0))
        reference = reference or watched_reference(settings, job)
        self.previews = Previews(settings, job, self.policy, reference, training=work)
        self.health = HealthLimits(data_length=fmean(job.data.response_lengths) if self.length else None)

    def step(self, step: Step) -> dict[str, float]:
        # 1. The reference's log-probabilities, unless an earlier epoch has computed them.
        items = list(zip(step.examples, self.reference.of_training(step.indices), strict=True))

        # 2. The update averages over prompts, so the SFT term is scaled to be a mean over its tokens.
        best = [response for example in step.examples for response in compress(example.responses, imitated(example))]
        sft_scale = self.settings.sft_weight * len(items) / max(1, sum(map(len, best)))
        objective = Objective(items, lambda item: item[0].sequences, partial(self.terms, sft_scale))
        return sized_update(self.policy, self.job, self.state, partial(self.policy.update, objective))

    def terms(self, sft_scale: float, batch: list[Item]) -> Terms:
        # 3. The policy's log-probability of each token, in one pass, and the rewards that they imply.
        examples = [example for example, _ in batch]
        rows = [row for example in examples for row in example.rows]
        by_token = self.policy.logprobs(rows)
        reference = to_device(torch.cat([logprobs for _, logprobs in batch]), by_token.device)
        logprobs = sums(by_token, response_lengths(examples))
        rewards = self.implicit_rewards(by_token - reference, examples)

        # 4. Each prompt's loss (eq. 7) on what length leaves unexplained, with the anchor and any SFT term.
        offsets = self.length.of(examples) if self.length else ()
        terms = preference_terms(rewards, examples, self.loss.of_vote, offsets)
        if strength := self.settings.anchor_strength:
            terms["anchor_loss"] = strength * self.anchor(by_token, reference, examples)
            terms["loss"] = terms["loss"] + terms["anchor_loss"]
        if sft_scale:
            is_best = to_device([flag for example in examples for flag in imitated(example)], logprobs.device)
            sizes = [len(example.responses) for example in examples]
            terms["loss"] = terms["loss"] - sft_scale * sums(logprobs * is_best, sizes)

        # 5. Figures to watch, since a margin can rise while the winners become less likely.
        shares = [share for example in examples for share in vote_shares(example)]
        won = to_device([index for index, share in enumerate(shares) if share > 0.5], logprobs.device, torch.long)
        lost = to_device([index for index, share in enumerate(shares) if share < 0.5], logprobs.device, torch.long)
        terms["chosen_logprob"] = logprobs[won]
        return terms | {"chosen_reward": rewards[won], "rejected_reward": rewards[lost]}

    def anchor(self, logprobs: Tensor, reference: Tensor, examples: Sequence[Example]) -> Tensor:
        """From [tokens] to [prompts]: the mean over a prompt's responses."""
        marks = [anchored(example.responses, imitated(example), self.job.chat.stop_tokens) for example in examples]
        is_winning, is_stop = to_device(list(chain(*marks)), logprobs.device).T
        by_prompt = sums(anchor_loss(logprobs, reference, is_winning, is_stop), list(map(len, marks)))
        return by_prompt / to_device([len(example.responses) for example in examples], logprobs.device)

    def implicit_rewards(self, ratios: Tensor, examples: Sequence[Example]) -> Tensor:
        """From the log-ratios [tokens], the rewards [responses] for which the policy is optimal (eq. 5)."""
        lengths = response_lengths(examples)
        divisors = to_device(lengths, ratios.device) if self.loss.per_token else 1
        return self.settings.beta * sums(ratios, lengths) / divisors

    def rewards(self, examples: Sequence[Example]) -> list[float]:
        """Of the first held-out examples."""
        ratios = [new - old for new, old in self.held_out.first(len(examples))]
        return self.implicit_rewards(torch.cat(ratios), examples).tolist() if examples else []

    def likelihoods(self, examples: Sequence[Example]) -> Likelihoods | None:
        return self.previews.likelihoods(examples, [new for new, _ in self.held_out.first(len(examples))])

    def workload(self) -> Workload:
        return self.previews.workload

    def observe(self, prompts: int, answers: int) -> Observation:
        held_out = self.job.data.held_out[:prompts]
        ranked = observe_rankings(self.rewards(held_out), held_out, self.length, self.loss.of_vote)
        return self.previews.observe(ranked, self.likelihoods(held_out), answers)

    def conclude(self) -> Findings:
        held_out = self.job.data.held_out
        ranked = held_out_accuracy(self.rewards(held_out), held_out, self.length, self.loss.of_vote)
        return ranked + self.previews.findings(self.likelihoods(held_out)) if held_out else ranked
