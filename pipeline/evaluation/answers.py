"""What each model writes, and the figures that need no judge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from pipeline.data.group import Group, Response
from pipeline.engine.loading import ModelLoader
from pipeline.evaluation.journal import Journal
from pipeline.evaluation.prompts import PromptedModel
from pipeline.evaluation.repetition import worst_repetition
from pipeline.hashing import number
from pipeline.sampling.kl import sampled_logprobs, token_logprobs
from pipeline.sampling.local import LocalSampler
from pipeline.sampling.sampler import Request
from pipeline.tokenization.examples import Example, text_pieces
from pipeline.tokenization.rows import TokenRow, response_rows

PERPLEXITY_TOKENS = 100_000


@dataclass(frozen=True)
class Answers:
    responses: list[Response]
    kl: float | None  # None without a common vocabulary, or unless the answers are samples of the whole distribution

    def figures(self) -> dict[str, Any]:
        return {
            "kl": self.kl,
            "length": fmean(len(response.tokens) for response in self.responses),
            "stop_rate": fmean(response.finished for response in self.responses),
            "repetition": fmean(map(worst_repetition, self.responses)),
        }


def fingerprint(model: PromptedModel, loader: ModelLoader) -> object:
    return model.source.identity, loader.key(model.source), model.chat.fingerprint, model.decoding


def answer(
    model: PromptedModel,
    baseline: PromptedModel,
    groups: Sequence[Group],
    seed: int,
    loader: ModelLoader,
    journal: Journal,
) -> Answers:
    """Every model samples a prompt's answer with the same seed, so that less of their difference is chance."""
    temperature = model.decoding.temperature
    comparable = bool(temperature) and model.decoding.top_p == 1
    comparable &= model.chat.tokenizer.get_vocab() == baseline.chat.tokenizer.get_vocab()

    def read_by(reader: PromptedModel, part: Sequence[Group], responses: list[list[int]]) -> list[list[TokenRow]]:
        return [response_rows(reader.prompt(group), [tokens]) for group, tokens in zip(part, responses, strict=True)]

    def work(part: Sequence[Group]) -> list[Any]:
        policy = loader.frozen(model.source)
        requests = [Request(model.prompt(group), [number(seed, group.identity)]) for group in part]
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

    key = fingerprint(model, loader), fingerprint(baseline, loader), seed
    rows = journal.map(f"answers of {model.source.name}", key, groups, work)
    responses = [model.response(group, tokens) for group, (tokens, _) in zip(groups, rows, strict=True)]
    return Answers(responses, fmean(kl for _, kl in rows) if comparable else None)


def perplexity(model: PromptedModel, texts: Sequence[str], loader: ModelLoader, journal: Journal) -> float | None:
    """On plain text, outside any template. A long text is read in pieces."""
    chat, total = model.chat, 0
    pieces: list[Example] = []
    for text in texts:
        tokens = chat.encode(chat.protect(text))[: PERPLEXITY_TOKENS - total]
        pieces += text_pieces(chat, tokens, model.room + model.decoding.max_new_tokens)
        if (total := total + len(tokens)) == PERPLEXITY_TOKENS:
            break

    def work(part: Sequence[Example]) -> list[float]:
        return [float(logprobs.sum()) for logprobs in loader.frozen(model.source).response_logprobs(part)]

    logprobs = journal.map(f"perplexity of {model.source.name}", fingerprint(model, loader), pieces, work)
    return math.exp(min(700, -sum(logprobs) / sum(len(piece.responses[0]) for piece in pieces))) if pieces else None
