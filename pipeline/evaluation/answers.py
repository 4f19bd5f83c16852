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
from pipeline.evaluation.statistics import repetition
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
            "repetition": fmean(repetition(response.text) for response in self.responses),
        }


def fingerprint(speaker: PromptedModel, loader: ModelLoader) -> object:
    return speaker.source.identity, loader.key(speaker.source), speaker.chat.fingerprint, speaker.decoding


def answer(
    speaker: PromptedModel,
    baseline: PromptedModel,
    groups: Sequence[Group],
    seed: int,
    loader: ModelLoader,
    journal: Journal,
) -> Answers:
    """All models draw a prompt's answer from the same random numbers, so chance separates them as little as it can."""
    temperature = speaker.decoding.temperature
    comparable = bool(temperature) and speaker.decoding.top_p == 1
    comparable &= speaker.chat.tokenizer.get_vocab() == baseline.chat.tokenizer.get_vocab()

    def read_by(who: PromptedModel, part: Sequence[Group], responses: list[list[int]]) -> list[list[TokenRow]]:
        return [response_rows(who.prompt(group), [tokens]) for group, tokens in zip(part, responses, strict=True)]

    def work(part: Sequence[Group]) -> list[Any]:
        model = loader.frozen(speaker.source)
        requests = [Request(speaker.prompt(group), [number(seed, group.identity)]) for group in part]
        sampler = LocalSampler(model)
        drawn = sampler.sample(requests, speaker.decoding)
        responses = [own[0].tokens for own in drawn]
        if not comparable or speaker is baseline:
            return [[tokens, 0.0] for tokens in responses]
        ours = sampled_logprobs(model, sampler, read_by(speaker, part, responses), drawn, temperature)
        reference = loader.frozen(baseline.source)
        theirs = token_logprobs(reference, read_by(baseline, part, responses), temperature)
        return [[tokens, float((a - b).sum())] for tokens, (a,), (b,) in zip(responses, ours, theirs, strict=True)]

    key = fingerprint(speaker, loader), fingerprint(baseline, loader), seed
    rows = journal.map(f"answers of {speaker.source.name}", key, groups, work)
    responses = [speaker.response(group, tokens) for group, (tokens, _) in zip(groups, rows, strict=True)]
    return Answers(responses, fmean(kl for _, kl in rows) if comparable else None)


def perplexity(speaker: PromptedModel, texts: Sequence[str], loader: ModelLoader, journal: Journal) -> float | None:
    """On plain text, outside any template. A long text is read in pieces."""
    chat, total = speaker.chat, 0
    pieces: list[Example] = []
    for text in texts:
        tokens = chat.encode(chat.protect(text))[: PERPLEXITY_TOKENS - total]
        pieces += text_pieces(chat, tokens, speaker.room + speaker.decoding.max_new_tokens)
        if (total := total + len(tokens)) == PERPLEXITY_TOKENS:
            break

    def work(part: Sequence[Example]) -> list[float]:
        return [own[0] for own in loader.frozen(speaker.source).response_logprobs(part)]

    logprobs = journal.map(f"perplexity of {speaker.source.name}", fingerprint(speaker, loader), pieces, work)
    return math.exp(min(700, -sum(logprobs) / sum(len(each.responses[0]) for each in pieces))) if pieces else None
