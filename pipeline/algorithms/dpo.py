"""DPO (Rafailov et al. 2023) on groups: the reward model's loss, with the policy's log-ratios as rewards."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, compress
from statistics import fmean

import torch
from torch import Tensor

from pipeline.algorithms.answers import Answer, answer_figures, describe, sample_answers
from pipeline.algorithms.held_out import held_out_accuracy, observe_rankings
from pipeline.algorithms.length import LengthOffset
from pipeline.algorithms.losses import PREFERENCE_LOSSES, preference_terms
from pipeline.algorithms.workloads import offline_workload
from pipeline.data.group import standings
from pipeline.settings.training import DpoSettings
from pipeline.tensors import to_device
from pipeline.tokenization.examples import Example
from pipeline.tokenization.rows import response_rows
from pipeline.training.algorithm import Algorithm, Findings, Observation, State, Step
from pipeline.training.health import HealthLimits
from pipeline.training.job import Job
from pipeline.training.model import Objective, Terms
from pipeline.training.watch_plan import INFERENCE, Workload

Item = tuple[Example, list[float]]  # with the reference's log-probability of each response


class DpoState(State):
    reference: dict[int, list[float]] = {}  # by the example's index, for later epochs


def vote_shares(example: Example) -> list[float]:
    return [share or 0 for share in standings(len(example.responses), example.comparisons)]


def imitated(example: Example) -> list[bool]:
    """The responses that beat the others, unless they are cut off, flagged or judged bad."""
    shares = vote_shares(example)
    return [sound and 0.5 < share == max(shares) for share, sound in zip(shares, example.sound, strict=True)]


class Dpo(Algorithm):
    state: DpoState

    def __init__(self, settings: DpoSettings, job: Job) -> None:
        self.settings, self.job, self.state = settings, job, DpoState()
        self.variant = PREFERENCE_LOSSES[settings.loss]
        self.loss = partial(self.variant.loss, **{name: getattr(settings, name) for name in self.variant.settings})
        self.length = LengthOffset.fit(job.train, self.loss) if settings.length == "neutral" else None
        self.policy = job.policy(holds_rows=settings.length == "neutral")
        self.reference = job.reference() if self.variant.has_reference else None
        self.models = [self.policy]
        is_sampled = bool(settings.samples and settings.eval_limit and (settings.held_out or job.held_out))
        self.decoding = job.decoding(settings, self.policy if is_sampled else None)
        is_watched = is_sampled and settings.eval_every != 0
        self.kl_reference = self.reference or (job.free_reference() if is_watched else None)
        self.health = HealthLimits(data_length=fmean(job.response_lengths) if self.length else None)

    def step(self, step: Step) -> dict[str, float]:
        # 1. The reference's log-probabilities, unless an earlier epoch has computed them.
        known = self.state.reference if self.job.schedule.epochs > 1 else {}
        new = {index: example for index, example in zip(step.indices, step.examples, strict=True) if index not in known}
        known.update(zip(new, self.reference_logprobs(list(new.values())), strict=True))
        items = list(zip(step.examples, [known[index] for index in step.indices], strict=True))

        # 2. The update averages over prompts, so the SFT term is scaled to be a mean over its tokens.
        best = [response for example in step.examples for response in compress(example.responses, imitated(example))]
        sft_scale = self.settings.sft_weight * len(items) / max(1, sum(map(len, best)))
        return self.policy.update(Objective(items, lambda item: item[0].sequences, partial(self.terms, sft_scale)))

    def terms(self, sft_scale: float, batch: list[Item]) -> Terms:
        # 3. The policy's log-probability of each response, in one pass, and the reward that it implies.
        examples = [example for example, _ in batch]
        rows = [row for example in examples for row in response_rows(example.prompt, example.responses)]
        by_token = self.policy.logprobs(rows).split([len(row.at) for row in rows])
        logprobs = torch.stack([response.sum() for response in by_token])
        rewards = self.implicit_rewards(logprobs, [reference for _, reference in batch], examples)

        # 4. Each prompt's loss (eq. 7) on what length leaves unexplained, plus any SFT term on its best responses.
        terms = preference_terms(rewards, examples, self.loss, self.length.of(examples) if self.length else ())
        if sft_scale:
            is_best = to_device([flag for example in examples for flag in imitated(example)], logprobs.device)
            by_prompt = (logprobs * is_best).split([len(example.responses) for example in examples])
            terms["loss"] = terms["loss"] - sft_scale * torch.stack([prompt.sum() for prompt in by_prompt])

        # 5. Figures to watch, since a margin can rise while the winners become less likely.
        shares = [share for example in examples for share in vote_shares(example)]
        won = to_device([index for index, share in enumerate(shares) if share > 0.5], logprobs.device, torch.long)
        lost = to_device([index for index, share in enumerate(shares) if share < 0.5], logprobs.device, torch.long)
        terms["chosen_logprob"] = logprobs[won]
        return terms | {"chosen_reward": rewards[won], "rejected_reward": rewards[lost]}

    def implicit_rewards(self, logprobs: Tensor, reference: list[list[float]], examples: Sequence[Example]) -> Tensor:
        """The rewards for which the policy is optimal (eq. 5). They and the log-probabilities are [responses]."""
        ratios = logprobs - to_device(list(chain(*reference)), logprobs.device)
        lengths = [len(response) for example in examples for response in example.responses]
        return self.settings.beta * ratios / (to_device(lengths, logprobs.device) if self.variant.per_token else 1)

    def reference_logprobs(self, examples: Sequence[Example]) -> list[list[float]]:
        if self.reference is None:
            return [[0.0] * len(example.responses) for example in examples]
        return self.job.reference_logprobs(self.reference, examples)

    def rewards(self, examples: Sequence[Example]) -> list[float]:
        logprobs = torch.tensor(list(chain(*self.policy.response_logprobs(examples))))
        return self.implicit_rewards(logprobs, self.reference_logprobs(examples), examples).tolist()

    def answers(self, count: int) -> list[Answer]:
        return sample_answers(self.job, count, self.decoding, self.policy, self.kl_reference)

    def workload(self) -> Workload:
        reference = INFERENCE / max(1, self.job.schedule.epochs) if self.reference else 0
        return offline_workload(self.job, self.decoding, 1 + reference)

    def observe(self, prompts: int, answers: int) -> Observation:
        held_out = self.job.held_out[:prompts]
        ranked = observe_rankings(self.rewards(held_out), held_out, self.length, self.loss)
        return ranked._replace(answers=answer_figures(self.answers(answers))) if answers else ranked

    def conclude(self) -> Findings:
        held_out = self.job.held_out
        ranked = held_out_accuracy(self.rewards(held_out), held_out, self.length, self.loss)
        answers = describe(self.job.chat, self.answers(min(len(held_out), self.settings.samples)))
        return Findings(ranked.results | answers.results, ranked.summary + answers.summary, answers.samples)
