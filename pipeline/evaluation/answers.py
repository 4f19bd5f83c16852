"""What each model writes, and the figures that need no judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from pipeline.data.group import Group, Response
from pipeline.engine.loading import ModelLoader
from pipeline.episodes.repetition import worst_repetition
from pipeline.evaluation.journal import Journal
from pipeline.evaluation.prompts import AnyModel, PromptedModel
from pipeline.hashing import number
from pipeline.sampling.kl import sampled_logprobs, token_logprobs
from pipeline.sampling.local import LocalSampler
from pipeline.sampling.sampler import Request
from pipeline.sampling.served import ServedModel
from pipeline.tokenization.messages import answer_text, reasoning
from pipeline.tokenization.rows import TokenRow, response_rows


@dataclass(frozen=True)
class Answers:
    responses: list[Response]
    # For each answer. None without a common vocabulary, or unless they are samples of the whole distribution.
    kls: list[float] | None
    served: dict[str, Any] | None = None  # what a report says of a served model

    def lengths(self, unit: str) -> list[int]:
        """In tokens or in characters, with any reasoning."""
        if unit == "tokens":
            return [len(response.tokens) for response in self.responses]
        return [len(reasoning(response.message) + answer_text(response.message)) for response in self.responses]

    def figures(self, length_unit: str = "tokens") -> dict[str, Any]:
        return {
            "kl": fmean(self.kls) if self.kls else None,
            "length": fmean(self.lengths(length_unit)),
            "stop_rate": fmean(response.finished for response in self.responses),
            "repetition": fmean(map(worst_repetition, self.responses)),
        } | ({"served": self.served} if self.served else {})


def fingerprint(model: AnyModel, loader: ModelLoader) -> object:
    if isinstance(model, ServedModel):
        return model.identity, model.template, model.max_new_tokens, model.temperature, model.top_p
    return model.source.identity, loader.key(model.source), model.chat.fingerprint, model.decoding


def answer_seeds(groups: Sequence[Group], seed: int, matched: Sequence[Sequence[int]]) -> list[int]:
    """Every model samples a prompt's answer with the same seed, so that less of their difference is chance.

    So do the prompts of a matched set: a model that ignores what sets them apart then gives them the same answer.
    """
    seeds = [number(seed, group.identity) for group in groups]
    for rows in matched:
        for row in rows:
            seeds[row] = seeds[rows[0]]
    return seeds


def answer(
    model: PromptedModel,
    baseline: AnyModel,
    groups: Sequence[Group],
    seeds: Sequence[int],
    loader: ModelLoader,
    journal: Journal,
) -> Answers:
    """The KL is between the two distributions that are sampled, so both are taken at the sampling temperature."""
    temperature = model.decoding.temperature
    comparable = bool(temperature) and model.decoding.top_p == 1
    if isinstance(baseline, ServedModel):  # it has no log-probabilities
        baseline, comparable = model, False
    comparable &= model.chat.tokenizer.get_vocab() == baseline.chat.tokenizer.get_vocab()

    def read_by(reader: PromptedModel, part: Sequence[Group], responses: list[list[int]]) -> list[list[TokenRow]]:
        return [response_rows(reader.prompt(group), [tokens]) for group, tokens in zip(part, responses, strict=True)]

    def work(seeded: Sequence[tuple[Group, int]]) -> list[Any]:
        policy, part = loader.frozen(model.source), [group for group, _ in seeded]
        requests = [Request(model.prompt(group), [seed]) for group, seed in seeded]
        sampler = LocalSampler(policy)
        drawn = sampler.sample(requests, model.decoding)
        responses = [samples[0].tokens for samples in drawn]
        if not comparable or model is baseline:
            return [[tokens, 0.0] for tokens in responses]
        policy_logprobs = sampled_logprobs(policy, sampler, read_by(model, part, responses), drawn, temperature)
        reference = loader.frozen(baseline.source)
        reference_logprobs = token_logprobs(reference, read_by(baseline, part, responses), temperature)
        kls = [float((a - b).sum()) for (a,), (b,) in zip(policy_logprobs, reference_logprobs, strict=True)]
        return [[tokens, kl] for tokens, kl in zip(responses, kls, strict=True)]

    key = fingerprint(model, loader), fingerprint(baseline, loader)
    rows = journal.map(f"answers of {model.source.name}", key, list(zip(groups, seeds, strict=True)), work)
    responses = [model.response(group, tokens) for group, (tokens, _) in zip(groups, rows, strict=True)]
    return Answers(responses, [kl for _, kl in rows] if comparable else None)
