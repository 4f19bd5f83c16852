"""A look at what a trained model writes, since a loss can improve while the text decays."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from pipeline.console import excerpt
from pipeline.engine.layouts import Tokens
from pipeline.engine.model import Model, response_rows
from pipeline.hashing import number
from pipeline.sampling.local import Request, Sample, sample, sampled_logprobs
from pipeline.settings.training import Previewing
from pipeline.tokenization.renderer import Chat
from pipeline.training.inputs import decoding
from pipeline.training.job import Job
from pipeline.training.loop import Findings

NOTHING_HELD_OUT = "No held-out prompt was measured, so there is no figure for new ones. Add data, or --eval-data."


def describe(chat: Chat, prompts: Sequence[Tokens], samples: Sequence[Sample], kl: Sequence[float] = ()) -> Findings:
    responses = [chat.response(prompt, drawn.tokens) for prompt, drawn in zip(prompts, samples, strict=True)]
    results = {
        "length": fmean(len(drawn.tokens) for drawn in samples),
        "stop_rate": fmean(response.finished for response in responses),
    } | ({"kl": fmean(kl)} if kl else {})
    rows = [
        {"prompt": chat.decode(prompt), "response": response.text, "finished": response.finished}
        for prompt, response in zip(prompts, responses, strict=True)
    ]
    line = f"{len(samples)} sampled answers: {results['length']:.0f} tokens on average, {results['stop_rate']:.0%} stop"
    line += f", KL {results['kl']:.2f} nats from the reference" if kl else ""
    return Findings(results, [f"{line}. The first:", f"  {excerpt(responses[0].text)}"], rows)


def preview(job: Job, settings: Previewing, seed: int, policy: Model, reference: Model | None = None) -> Findings:
    prompts = [example.prompt for example in job.held_out[: settings.samples]]
    if not prompts:
        return Findings({}, [])
    how = decoding(settings, job.chat, job.limit)
    how = replace(how, max_new_tokens=min(how.max_new_tokens, (job.origin.context or 10**9) - max(map(len, prompts))))
    samples = [own[0] for own in sample(policy, [Request(prompt, [number(seed, prompt)]) for prompt in prompts], how)]
    kl = []
    if reference and how.temperature:
        rows = [response_rows(prompt, [drawn.tokens]) for prompt, drawn in zip(prompts, samples, strict=True)]
        theirs = reference.infer(rows, lambda rows: reference.logprobs(rows, how.temperature))
        ours = sampled_logprobs(policy, rows, [[drawn] for drawn in samples], how.temperature)
        kl = [float((own[0] - other[0]).sum()) for own, other in zip(ours, theirs, strict=True)]
    return describe(job.chat, prompts, samples, kl)
