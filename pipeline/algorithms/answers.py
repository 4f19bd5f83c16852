"""What a policy writes for held-out prompts, since a loss can improve while the text decays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pipeline.console import amount, excerpt
from pipeline.data.group import Response
from pipeline.engine.model import Model
from pipeline.episodes.repetition import worst_repetition
from pipeline.hashing import number
from pipeline.sampling.kl import sampled_logprobs, token_logprobs
from pipeline.sampling.sampler import Decoding, Request
from pipeline.tokenization.examples import Example
from pipeline.tokenization.messages import answer_text, reasoning
from pipeline.tokenization.renderer import Chat
from pipeline.tokenization.rows import Tokens, response_rows
from pipeline.training.algorithm import Findings
from pipeline.training.health import AnswerFigures
from pipeline.training.job import Job


class Answer(NamedTuple):
    prompt: Tokens
    response: Response
    length: int  # tokens
    kl: float | None


def held_out_seeds(job: Job, count: int) -> list[tuple[Example, int]]:
    """The prompts of so many answers, each with its seed. Where there are too few, they are answered again.

    Where none is held out, training prompts stand in.
    """
    examples = job.held_out or job.typical
    pairs = [(examples[index % len(examples)], index // len(examples)) for index in range(count)]
    return [(example, number(job.settings.seed, example.prompt) + round) for example, round in pairs]


def answer_figures(answers: Sequence[Answer]) -> AnswerFigures:
    return AnswerFigures(
        length=[answer.length for answer in answers],
        stop_rate=[answer.response.finished for answer in answers],
        repetition=[worst_repetition(answer.response) for answer in answers],
        kl=[answer.kl for answer in answers if answer.kl is not None],
    )


def answer_row(chat: Chat, answer: Answer) -> dict[str, Any]:
    prompt, response = answer.prompt, answer.response
    row = {"prompt": chat.decode(prompt), "response": answer_text(response.message), "finished": response.finished}
    return row | ({"reasoning": thought} if (thought := reasoning(response.message)) else {})


def describe(chat: Chat, answers: Sequence[Answer]) -> Findings:
    if not answers:
        return Findings({}, [])
    results = {name: mean for name, mean in answer_figures(answers).means().items() if name != "repetition"}
    count = amount(len(answers), "sampled answer")
    line = f"{count}: {results['length']:.0f} tokens on average, {results['stop_rate']:.0%} stop"
    if "kl" in results:
        line += f", KL {results['kl']:.2f} nats from the reference"
    rows = [answer_row(chat, answer) for answer in answers]
    first = rows[0]["response"]
    if not first and "reasoning" in rows[0]:
        first = f"(only reasoning) {rows[0]['reasoning']}"
    return Findings(results, [f"{line}. The first:", f"  {excerpt(first)}"], rows)


def sample_answers(job: Job, count: int, decoding: Decoding, policy: Model, reference: Model | None) -> list[Answer]:
    if not (requests := [Request(example.prompt, [seed]) for example, seed in held_out_seeds(job, count)]):
        return []
    sampler, prompts = job.sampler(policy), [request.prompt for request in requests]
    if job.source.context:
        room = job.source.context - max(map(len, prompts))
        decoding = replace(decoding, max_new_tokens=min(decoding.max_new_tokens, room))
    groups = sampler.sample(requests, decoding)
    written = [sample.tokens for (sample,) in groups]
    kl: Sequence[float | None] = [None] * count
    if reference and decoding.temperature:
        rows = [response_rows(prompt, [tokens]) for prompt, tokens in zip(prompts, written, strict=True)]
        before = token_logprobs(reference, rows, decoding.temperature)
        after = sampled_logprobs(policy, sampler, rows, groups, decoding.temperature)
        kl = [float((new - old).sum()) for (new,), (old,) in zip(after, before, strict=True)]
    return [
        Answer(prompt, job.chat.response(prompt, tokens), len(tokens), nats)
        for prompt, tokens, nats in zip(prompts, written, kl, strict=True)
    ]
