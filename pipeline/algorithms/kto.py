"""KTO (Ethayarajh et al. 2024): a liked response should gain on the reference, and a disliked one should lose."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor

from pipeline.algorithms.anchor import anchor_loss, anchored
from pipeline.algorithms.first_update import SizedState, sized_update
from pipeline.algorithms.held_out import NOTHING_HELD_OUT, inconclusive
from pipeline.algorithms.losses import sums
from pipeline.algorithms.previews import Previews
from pipeline.algorithms.reference import ReferenceLogprobs
from pipeline.algorithms.workloads import offline_workload
from pipeline.console import amount, say
from pipeline.errors import UserError
from pipeline.methods.kto import KtoSettings
from pipeline.statistics.estimates import mean_of_two, proportion
from pipeline.tensors import to_device
from pipeline.tokenization.examples import Example
from pipeline.tokenization.rows import TokenRow, Tokens, common_length
from pipeline.training.algorithm import Algorithm, Findings, Observation, Step
from pipeline.training.health import HealthLimits, Likelihoods
from pipeline.training.job import Job
from pipeline.training.measured import Measured
from pipeline.training.model import Objective, Terms
from pipeline.training.watch_plan import INFERENCE, Workload

Item = tuple[Example, Tensor]  # with the reference's log-probability of each token of its response
ANCHOR_SCALE = 0.25  # this loss pulls on a response a quarter as hard as DPO's, for which the anchor is set


def thumb_weights(settings: KtoSettings, ups: int, downs: int) -> dict[bool, float]:
    """By default the ups together weigh as much as the downs, and a thumb weighs 1 on average."""
    if settings.desirable_weight or settings.undesirable_weight:
        return {True: settings.desirable_weight or 1, False: settings.undesirable_weight or 1}
    if not ups or not downs:
        raise UserError(
            f"The training data has {ups:,} thumbs up and {downs:,} down, and KTO needs both. Check how its labels are "
            "read with `align data check --stage kto`. To go on with one kind, pass --desirable-weight 1."
        )
    return {True: (ups + downs) / (2 * ups), False: (ups + downs) / (2 * downs)}


def mismatched(examples: Sequence[Example], limit: int) -> list[Example]:
    """Each prompt with the response of the example before it, as far as that fits."""
    others = [*examples[-1:], *examples[:-1]]
    return [moved(other, own.prompt, limit) for own, other in zip(examples, others, strict=True)]


def moved(example: Example, prompt: Tokens, limit: int) -> Example:
    """The example's response after another prompt."""
    if not example.episodes:
        return Example(prompt, [example.responses[0][: limit - len(prompt)]])
    rows = []
    for tokens, at in example.rows:
        start = min(common_length(tokens, example.prompt), at[0])  # a template may have rewritten the prompt
        shifted = (position - start + len(prompt) for position in at)
        if fitting := [position for position in shifted if position < limit]:
            rows.append(TokenRow((prompt + tokens[start:])[:limit], fitting))
    return Example(prompt, [[row.tokens[position] for row in rows for position in row.at]], episodes=[rows])


def kto(gains: Tensor, liked: Tensor) -> Tensor:
    """`gains` [responses] are the implicit rewards less the reference point."""
    return torch.sigmoid(torch.where(liked, -gains, gains))


def hits(rewards: Tensor, liked: Tensor) -> Tensor:
    """Whether each reward has its thumb's sign. Zero counts half."""
    return (1 + torch.where(liked, rewards, -rewards).detach().sign()) / 2


def summed_ratios(logprobs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """[examples]: how much likelier the policy finds each response than the reference does."""
    return torch.tensor([float((new - old).sum()) for new, old in logprobs])


class Kto(Algorithm):
    state: SizedState

    def __init__(self, settings: KtoSettings, job: Job) -> None:
        self.settings, self.job, self.state = settings, job, SizedState()
        ups = int(job.data.train.column("liked").sum())
        downs = len(job.data.train) - ups
        self.weights = thumb_weights(settings, ups, downs)
        say(f"{ups:,} thumbs up weigh {self.weights[True]:.2f} each, and {downs:,} down {self.weights[False]:.2f}.")
        self.policy = job.policy(holds_rows=bool(settings.anchor))
        self.models = [self.policy]
        reference = job.reference()
        self.reference = ReferenceLogprobs(job, reference)
        self.measured = Measured(self.policy, lambda part: self.reference.beside(self.policy, job.data.held_out[part]))
        work = offline_workload(job, 1 + INFERENCE * (2 + 1 / max(1, job.schedule.epochs)))
        self.previews = Previews(settings, job, self.policy, reference, training=work)
        self.health = HealthLimits(data_length=fmean(job.data.response_lengths))

    def step(self, step: Step) -> dict[str, float]:
        # 1. The reference point: how much likelier the policy has made responses that belong to other prompts.
        in_order = [self.job.data.train[index] for index in sorted(step.indices)]
        ratios = self.log_ratios(mismatched(in_order, self.job.inputs.limit)) if len(in_order) > 1 else torch.zeros(1)
        point = max(0.0, float(ratios.mean()))

        # 2. The update averages over the thumbs.
        items = list(zip(step.examples, self.reference.of_training(step.indices), strict=True))
        objective = Objective(items, lambda item: item[0].sequences, partial(self.terms, point))
        metrics = sized_update(self.policy, self.job, self.state, partial(self.policy.update, objective))
        return metrics | {"reference_point": point}

    def terms(self, point: float, batch: list[Item]) -> Terms:
        examples, beta = [example for example, _ in batch], self.settings.beta
        rows = [row for each in examples for row in each.rows]
        by_token = self.policy.logprobs(rows)
        device, lengths = by_token.device, [len(example.responses[0]) for example in examples]
        reference = to_device(torch.cat([logprobs for _, logprobs in batch]), device)
        rewards, liked = beta * sums(by_token - reference, lengths), [bool(example.liked) for example in examples]
        weights, is_up = to_device([float(self.weights[up]) for up in liked], device), to_device(liked, device)
        terms = {"loss": weights * kto(rewards - beta * point, is_up), "accuracy": hits(rewards, is_up)}
        if self.settings.anchor:
            marks = [anchored(each.responses, [bool(each.liked)], self.job.chat.stop_tokens) for each in examples]
            falls = anchor_loss(by_token, reference, *to_device(list(chain(*marks)), device).T)
            terms["anchor_loss"] = ANCHOR_SCALE * self.settings.anchor * weights * sums(falls, lengths)
            terms["loss"] = terms["loss"] + terms["anchor_loss"]
        for name, wanted in (("chosen_reward", True), ("rejected_reward", False)):
            terms[name] = rewards[to_device([i for i, up in enumerate(liked) if up == wanted], device, torch.long)]
        return terms

    def log_ratios(self, examples: Sequence[Example]) -> Tensor:
        return summed_ratios(self.reference.beside(self.policy, examples))

    def likelihoods(self, examples: Sequence[Example]) -> Likelihoods | None:
        """Of the first held-out examples."""
        return self.previews.likelihoods(examples, [new for new, _ in self.measured.first(len(examples))])

    def workload(self) -> Workload:
        return self.previews.workload

    def held_out(self, examples: Sequence[Example], log_ratios: Tensor) -> tuple[Findings, list[float]]:
        """The figures, and each example's loss. The reference point is 0 here, so that steps can be compared."""
        if not examples:
            return Findings({}, [NOTHING_HELD_OUT]), []
        rewards, liked = self.settings.beta * log_ratios, torch.tensor([each.liked for each in examples])
        losses = (torch.where(liked, self.weights[True], self.weights[False]) * kto(rewards, liked)).tolist()
        results, right = {"loss": fmean(losses)}, hits(rewards, liked)
        if liked.all() or not liked.any():
            return Findings(results, ["The held-out thumbs are all of one kind, so there is no accuracy."]), losses
        ups, downs = proportion(right[liked].tolist()), proportion(right[~liked].tolist())
        accuracy = mean_of_two(ups, downs, len(examples))
        results |= {"accuracy": accuracy.value, "accuracy_low": accuracy.low, "accuracy_high": accuracy.high}
        lines = [
            f"Accuracy on {amount(len(examples), 'held-out thumb')}: {accuracy}. {ups.value:.0%} of the liked "
            f"responses became likelier, and {downs.value:.0%} of the disliked less likely."
        ]
        lines += [inconclusive(len(examples), "it is better than chance")] if accuracy.low <= 0.5 else []
        return Findings(results, lines), losses

    def observe(self, prompts: int, answers: int) -> Observation:
        examples = self.job.data.held_out[:prompts]
        ratios = summed_ratios(self.measured.first(len(examples)))
        findings, losses = self.held_out(examples, ratios)
        figures = {name: findings.results.get(name) for name in ("loss", "accuracy") if losses}
        scored = Observation(figures, [-loss for loss in losses])
        seen = self.previews.observe(scored, self.likelihoods(examples), answers)
        if sampled := seen.answers:
            sampled.liked_gain = [float(ratio) for ratio, each in zip(ratios, examples, strict=True) if each.liked]
            if not sampled.liked_gain:
                liked = [each for each in self.job.data.typical if each.liked]
                sampled.liked_gain = self.log_ratios(liked[:answers]).tolist()
        return seen

    def conclude(self) -> Findings:
        examples = self.job.data.held_out
        judged, _ = self.held_out(examples, summed_ratios(self.measured.first(len(examples))))
        return judged + self.previews.findings(self.likelihoods(examples)) if examples else judged
