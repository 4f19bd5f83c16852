"""What a stage reports of its held-out prompts: how it ranks their responses, and what it writes for them."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from pipeline.algorithms.length import LengthOffset
from pipeline.algorithms.losses import VoteLoss, bradley_terry, preference_accuracy, preference_terms
from pipeline.console import excerpt
from pipeline.data.group import Comparison, agreement
from pipeline.engine.model import Model
from pipeline.evaluation.statistics import Estimate, mean_of_two, proportion
from pipeline.hashing import number
from pipeline.sampling.kl import sampled_logprobs, token_logprobs
from pipeline.sampling.sampler import Request, Sample
from pipeline.settings.training import Previewing
from pipeline.tokenization.examples import Example
from pipeline.tokenization.messages import answer_text, reasoning
from pipeline.tokenization.renderer import Chat
from pipeline.tokenization.rows import Tokens, response_rows
from pipeline.training.algorithm import Findings
from pipeline.training.job import Job

NOTHING_HELD_OUT = "No held-out prompt was measured, so there is no figure for new ones. Add data, or --eval-data."


def held_out_accuracy(
    rewards: Sequence[float], examples: Sequence[Example], length: LengthOffset | None, loss: VoteLoss = bradley_terry
) -> Findings:
    """With a `length` offset, accuracy is the mean of where the longer and where the shorter response won."""
    results: dict[str, float | None] = {"length_offset": length.slope} if length else {}
    notes = length.describe() if length else []
    if not examples:
        return Findings(results, [NOTHING_HELD_OUT, *notes])
    terms = preference_terms(torch.tensor(rewards), examples, loss, length.of(examples) if length else ())
    results["loss"] = float(terms["loss"].mean())
    if not len(terms["accuracy"]):
        return Findings(results, ["Every held-out comparison is a tie, so there is no accuracy.", *notes])
    accuracy = proportion(terms["accuracy"].tolist())
    lengths = [agreement(example.characters, example.comparisons) for example in examples]
    results["longer_wins"] = fmean(hit for hit in lengths if hit is not None)
    detail = f'. "The longer reply wins" gets {results["longer_wins"]:.1%}.'
    if length:
        longer, shorter = (accuracy_where(rewards, examples, sign) for sign in (1, -1))
        results |= {"accuracy_longer": longer.value if longer else None}
        results |= {"accuracy_shorter": shorter.value if shorter else None}
        results["accuracy_all"] = accuracy.value
        if longer and shorter and (longer != accuracy or shorter != accuracy):
            accuracy = mean_of_two(longer, shorter, accuracy.count)
            detail = f", the mean of {longer.value:.1%} where the longer reply won and {shorter.value:.1%} where not."
    results |= {"accuracy": accuracy.value, "accuracy_low": accuracy.low, "accuracy_high": accuracy.high}
    return Findings(results, [f"Accuracy on {accuracy.count} held-out prompts: {accuracy}{detail}", *notes])


def accuracy_where(rewards: Sequence[float], examples: Sequence[Example], sign: int) -> Estimate | None:
    """On the comparisons that the longer response won (1), or the shorter (-1). Equal lengths count for both."""

    def chosen(example: Example) -> list[Comparison]:
        votes, length = example.comparisons, example.characters
        return [vote for vote in votes if sign * (length[vote.first] - length[vote.second]) * (vote.share - 0.5) >= 0]

    sizes = [len(example.responses) for example in examples]
    hits = preference_accuracy(torch.tensor(rewards), list(map(chosen, examples)), sizes).tolist()
    return proportion(hits) if hits else None


def describe(chat: Chat, prompts: Sequence[Tokens], samples: Sequence[Sample], kl: Sequence[float] = ()) -> Findings:
    responses = [chat.response(prompt, sample.tokens) for prompt, sample in zip(prompts, samples, strict=True)]
    results = {
        "length": fmean(len(sample.tokens) for sample in samples),
        "stop_rate": fmean(response.finished for response in responses),
    }
    line = f"{len(samples)} sampled answers: {results['length']:.0f} tokens on average, {results['stop_rate']:.0%} stop"
    if kl:
        results["kl"] = fmean(kl)
        line += f", KL {results['kl']:.2f} nats from the reference"
    rows: list[dict[str, Any]] = [
        {"prompt": chat.decode(prompt), "response": answer_text(response.message), "finished": response.finished}
        | ({"reasoning": thought} if (thought := reasoning(response.message)) else {})
        for prompt, response in zip(prompts, responses, strict=True)
    ]
    first = rows[0]["response"]
    if not first and "reasoning" in rows[0]:
        first = f"(only reasoning) {rows[0]['reasoning']}"
    return Findings(results, [f"{line}. The first:", f"  {excerpt(first)}"], rows)


def preview(job: Job, settings: Previewing, policy: Model, reference: Model | None = None) -> Findings:
    """A look at what the model writes, since a loss can improve while the text decays."""
    prompts = [example.prompt for example in job.held_out[: settings.samples]]
    if not prompts:
        return Findings({}, [])
    sampler, decoding = job.sampler(policy), job.decoding(settings)
    if job.source.context:
        room = job.source.context - max(map(len, prompts))
        decoding = replace(decoding, max_new_tokens=min(decoding.max_new_tokens, room))
    groups = sampler.sample([Request(prompt, [number(job.settings.seed, prompt)]) for prompt in prompts], decoding)
    samples, kl = [sample for (sample,) in groups], []
    if reference and decoding.temperature:
        rows = [response_rows(prompt, [sample.tokens]) for prompt, sample in zip(prompts, samples, strict=True)]
        before = token_logprobs(reference, rows, decoding.temperature)
        after = sampled_logprobs(policy, sampler, rows, groups, decoding.temperature)
        kl = [float((new - old).sum()) for (new,), (old,) in zip(after, before, strict=True)]
    return describe(job.chat, prompts, samples, kl)
