"""Sampling from a model that this job has loaded, over all its processes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from pipeline.engine import cpu_tuning
from pipeline.engine.backbone import Backbone
from pipeline.engine.decoding import SharedDecoder
from pipeline.engine.model import Model
from pipeline.engine.paths import FastPath, usable
from pipeline.errors import UserError
from pipeline.sampling.sampler import Decoding, Request, Sample
from pipeline.sampling.tokens import TokenSampler
from pipeline.tensors import to_device
from pipeline.tokenization.rows import Tokens

CPU_ROWS, GPU_ROWS = 64, 512  # past these, a larger batch is no faster

SeededPrompt = tuple[Tokens, int]


@dataclass(frozen=True)
class LocalSampler:
    model: Model

    @property
    def exact(self) -> bool:
        return self.model.backbone.precise

    @torch.no_grad()
    def sample(
        self, requests: Sequence[Request], decoding: Decoding, watch: Callable[[Tokens], None] | None = None
    ) -> list[list[Sample]]:
        model, backbone = self.model, self.model.backbone
        decode = decode_shared if FastPath.DECODING in backbone.paths else decode_plain

        def work(assigned: list[Request]) -> list[list[Sample]]:
            rows = [(request.prompt, seed) for request in assigned for seed in request.seeds]
            samples: list[Sample] = []
            with backbone.running(model.adapter), cpu_tuning.keeping_pages(backbone.device):
                for batch in batches(backbone, rows, decoding):
                    chooser = TokenSampler([seed for _, seed in batch], decoding, watch)
                    decode(backbone, [prompt for prompt, _ in batch], chooser)
                    samples += chooser.samples
            drawn = iter(samples)
            return [[next(drawn) for _ in request.seeds] for request in assigned]

        costs = [(len(request.prompt) + decoding.max_new_tokens) * len(request.seeds) for request in requests]
        groups = backbone.world.spread(requests, costs, lambda assigned: model.retrying(lambda: work(assigned)))
        if any(math.isnan(sample.logprobs[-1]) for group in groups for sample in group):
            remedy = "Pass --precision fp32, or bf16 where the GPU has it"
            if backbone.placement.precision != "fp16":
                remedy = "Its weights are damaged, or its training diverged"
            raise UserError(f"The model on {backbone.source.base.name} gave logits that are not finite. {remedy}.")
        return groups


def batches(backbone: Backbone, rows: list[SeededPrompt], decoding: Decoding) -> Iterator[list[SeededPrompt]]:
    """Runs of rows whose keys and values fit. Plain rows go by equal length, since padding is not exact for all."""
    any_lengths = FastPath.DECODING in backbone.paths or backbone.source.form != "decoder"
    most_rows = CPU_ROWS if backbone.device.type == "cpu" else GPU_ROWS
    for _, alike in groupby(rows, lambda row: any_lengths or len(row[0])):
        run = list(alike)
        width = max(len(prompt) for prompt, _ in run) + decoding.max_new_tokens
        size = max(1, min(most_rows, backbone.plan.cache_tokens // width))
        parts = np.array_split(range(len(run)), math.ceil(len(run) / size))
        yield from ([run[index] for index in part] for part in parts)


def decode_shared(backbone: Backbone, prompts: list[Tokens], chooser: TokenSampler) -> None:
    decoder, rows = SharedDecoder(backbone, prompts, chooser.decoding.max_new_tokens), list(range(len(prompts)))
    while True:
        tokens = chooser.choose(decoder.logits(), rows)
        going = [place for place, row in enumerate(rows) if not chooser.done(row)]
        if not going:
            return
        if len(going) < len(rows):  # the last rows fill the gaps, so few are copied
            spare, staying = iter(reversed(going)), set(going)
            places = [place if place in staying else next(spare) for place in range(len(going))]
            decoder.cache.keep(places)
            rows, tokens = [rows[place] for place in places], tokens[to_device(places, tokens.device)]
        decoder.read(tokens)


def decode_plain(backbone: Backbone, prompts: list[Tokens], chooser: TokenSampler) -> None:
    """The model's own `generate` keeps whatever state it needs, and is left one token to choose at each step."""
    stops, rows = list(chooser.decoding.stop_tokens), list(range(len(prompts)))

    def only_choice(_: Tensor, logits: Any) -> Tensor:
        chosen = chooser.choose(logits, rows)
        chosen = chosen.masked_fill(to_device([chooser.done(row) for row in rows], chosen.device), stops[0])
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

    config = transformers.GenerationConfig(
        max_new_tokens=chooser.decoding.max_new_tokens, do_sample=False, eos_token_id=stops, pad_token_id=stops[0]
    )
    config.decoder_start_token_id = backbone.source.generation_start().get("decoder_start_token_id")
    with backbone.using(usable(backbone.paths - {FastPath.SHARED})):
        inputs = backbone.prompted(prompts)
        backbone.model.generate(**inputs, generation_config=config, logits_processor=[only_choice], synced_gpus=False)
