"""TokenSampler responses. Each sample has a seed of its own, so it does not depend on its batch or its process."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from pipeline.engine import layouts, memory
from pipeline.engine.layouts import Options, TokenRow, Tokens, Tree
from pipeline.engine.model import Model


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stop_tokens: Sequence[int]
    temperature: float = 1
    top_p: float = 1


class Request(NamedTuple):
    prompt: Tokens
    seeds: Sequence[int]  # one for each response


class Sample(NamedTuple):
    tokens: Tokens  # with the stop token, if it stopped
    logprobs: list[float]  # at the sampling temperature


def sample(
    network: Model, requests: Sequence[Request], decoding: Decoding, watch: Callable[[Tokens], None] | None = None
) -> list[list[Sample]]:
    """Responses to any number of prompts, over all processes. `watch` sees the first one grow."""
    backbone = network.backbone

    @torch.no_grad()
    def work(mine: list[Request]) -> list[list[Sample]]:
        rows = [(request.prompt, seed) for request in mine for seed in request.seeds]
        samples: list[Sample] = []
        with backbone.in_step(network.idle), network.active(), memory.keeping_pages(backbone.world.device):
            for batch in batches(network, rows, decoding):
                drawing = TokenSampler([seed for _, seed in batch], decoding, backbone.world.device, watch)
                (decode_shared if backbone.shared else decode_plain)(network, [prompt for prompt, _ in batch], drawing)
                samples += drawing.samples
        drawn = iter(samples)
        return [[next(drawn) for _ in request.seeds] for request in mine]

    costs = [(len(request.prompt) + decoding.max_new_tokens) * len(request.seeds) for request in requests]
    return backbone.world.spread(requests, costs, lambda mine: backbone.retrying(lambda: work(mine)))


def sampled_logprobs(
    network: Model, rows: Sequence[Sequence[TokenRow]], samples: Sequence[Sequence[Sample]], temperature: float
) -> list[list[Tensor]]:
    """In fp32 the sampler's log-probabilities are the trainer's. With fewer bits the gap would pass for KL."""
    if network.backbone.precise:
        return [[torch.tensor(drawn.logprobs) for drawn in own] for own in samples]
    return network.infer(rows, partial(network.logprobs, temperature=temperature))


def batches(network: Model, rows: list[tuple[Tokens, int]], decoding: Decoding) -> Iterator[list[tuple[Tokens, int]]]:
    """Runs of rows whose keys and values fit. Plain rows go by equal length, since padding is not exact for all."""
    backbone = network.backbone
    any_lengths = backbone.shared or backbone.origin.form != "decoder"
    for _, alike in groupby(rows, lambda row: any_lengths or len(row[0])):
        run = list(alike)
        width = max(len(prompt) for prompt, _ in run) + decoding.max_new_tokens
        size = max(1, min(memory.DECODING_ROWS[backbone.world.device.type], backbone.plan.cache_tokens // width))
        yield from ([run[index] for index in part] for part in np.array_split(range(len(run)), -(-len(run) // size)))


@cache
def block_size(vocabulary: int) -> int:
    return max(size for size in range(1, math.isqrt(vocabulary) + 1) if vocabulary % size == 0)


def invert(weights: Tensor, points: Tensor) -> Tensor:
    """Where the running share of weights [N, V] passes points [N]: first the block, then the token within it."""

    def search(weights: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        ends = weights.double().cumsum(-1).contiguous()
        points = points.clamp(0, 1 - 1e-12) * ends[:, -1:]
        found = torch.searchsorted(ends, points, right=True).clamp_(max=ends.shape[1] - 1)
        return found, 1 - (ends.gather(1, found) - points) / weights.gather(1, found)

    size = block_size(weights.shape[1])
    block, within = search(weights.unflatten(1, (-1, size)).sum(-1), points.double()[:, None])
    members = block * size + torch.arange(size, device=weights.device)
    return (block * size + search(weights.gather(1, members), within)[0])[:, 0]


class TokenSampler:
    """Turns logits into tokens by inverting their distribution at numbers drawn beforehand."""

    def __init__(
        self, seeds: Sequence[int], decoding: Decoding, device: torch.device, watch: Callable[[Tokens], None] | None
    ) -> None:
        draws = np.stack([np.random.default_rng(seed).random(decoding.max_new_tokens, np.float32) for seed in seeds])
        self.draws = torch.as_tensor(draws, device=device)
        self.decoding, self.watch = decoding, watch
        self.samples = [Sample([], []) for _ in seeds]
        self.step = 0

    def done(self, row: int) -> bool:
        tokens = self.samples[row].tokens
        return len(tokens) == self.decoding.max_new_tokens or (bool(tokens) and tokens[-1] in self.decoding.stop_tokens)

    def choose(self, logits: Tensor, rows: list[int]) -> Tensor:
        """logits [len(rows), V] to the next tokens, which join those rows' samples. The logits are used up."""
        weights = logits.float().div_(self.decoding.temperature or 1)
        weights.sub_(weights.amax(-1, keepdim=True)).exp_()
        total = weights.sum(-1)
        if self.decoding.top_p < 1:
            ordered, order = weights.sort(descending=True)
            weights.scatter_(1, order, ordered * (ordered.cumsum(-1) - ordered < self.decoding.top_p * total[:, None]))
        tokens = invert(weights, self.draws[rows, self.step]) if self.decoding.temperature else weights.argmax(-1)
        logprobs = (weights.gather(1, tokens[:, None])[:, 0] / total).log()
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            if not self.done(row):
                self.samples[row].tokens.append(token)
                self.samples[row].logprobs.append(logprob)
        self.step += 1
        if self.watch:
            self.watch(self.samples[0].tokens)
        return tokens


class Cache:
    """Keys and values as [2, rows, key heads, columns, D] for each layer. All prompts end in the same column."""

    def __init__(self, lengths: Tensor, new_tokens: int) -> None:
        self.width = self.column = int(lengths.max())
        self.columns = self.width + new_tokens
        self.starts = self.width - lengths  # [rows]
        self.layers: dict[int, Tensor] = {}
        self.bias: Tensor | None = None

    def filling(self, tree: Tree, rows: list[int], paths: list[np.ndarray]) -> Callable[..., Tensor]:
        """An `attend` that reads the prompts in `tree` once, and copies them to the rows that continue them."""
        padded = np.stack([np.pad(path, (self.width - len(path), 0), "edge") for path in paths])
        nodes = torch.as_tensor(padded, device=self.starts.device)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            if options.layer not in self.layers:
                self.layers[options.layer] = value.new_empty(
                    2, len(self.starts), key.shape[1], self.columns, key.shape[3]
                )
            both = torch.cat([key.to(value.dtype), value])
            self.layers[options.layer][:, rows, :, : self.width] = both[:, :, nodes].transpose(1, 2)
            return tree.attend(query, key, value, options)

        return attend

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """One new token for each row: [rows, heads, 1, D] in, [rows, 1, heads, D] out."""
        count, heads, _, size = query.shape
        held = self.layers[options.layer][:, :count, :, : self.column + 1]
        held[0, :, :, -1:], held[1, :, :, -1:] = key, value
        if self.bias is None:
            columns = torch.arange(int(self.starts.min()), self.column + 1, device=query.device)
            self.bias = layouts.as_bias(columns >= self.starts[:, None], value.dtype)[:, None, None]
        reach = min(options.window or self.columns, self.bias.shape[-1])
        grouped = query.reshape(count, key.shape[1], -1, size)  # the heads that share a key act as its queries
        mixed = layouts.attention(
            grouped, held[0, :, :, -reach:], held[1, :, :, -reach:], self.bias[..., -reach:], options
        )
        return mixed.reshape(count, 1, heads, size)

    def advance(self) -> None:
        self.column, self.bias = self.column + 1, None

    def keep(self, places: list[int]) -> None:
        """TokenRow i becomes what row places[i] was."""
        moves = [(target, source) for target, source in enumerate(places) if target != source]
        for held in self.layers.values():
            for target, source in moves:
                held[:, target, :, : self.column] = held[:, source, :, : self.column]
        self.starts = self.starts[places]


def decode_shared(network: Model, prompts: list[Tokens], drawing: TokenSampler) -> None:
    backbone, device = network.backbone, network.backbone.world.device
    assert backbone.head
    held = Cache(torch.tensor([len(prompt) for prompt in prompts], device=device), drawing.decoding.max_new_tokens)
    rows, states = list(range(len(prompts))), []
    for part in layouts.micro_batches(rows, lambda row: [prompts[row]], backbone.plan.token_budget, shared=True):
        tree = Tree.of([prompts[row] for row in part])
        inputs = tree.inputs(device) | {"attend": held.filling(tree, part, tree.paths)}
        states.append(backbone.body(**inputs, use_cache=False)[0][0, [path[-1] for path in tree.paths]])
    hidden = torch.cat(states)
    while True:
        tokens = drawing.choose(backbone.head(hidden, backbone.row_logits(hidden), backbone.tokens), rows)
        going = [place for place, row in enumerate(rows) if not drawing.done(row)]
        if not going:
            return
        if len(going) < len(rows):  # the last rows fill the gaps, so few are copied
            spare, staying = iter(reversed(going)), set(going)
            places = [place if place in staying else next(spare) for place in range(len(going))]
            held.keep(places)
            rows, tokens = [rows[place] for place in places], tokens[places]
        positions = (held.column - held.starts)[:, None]
        inputs = {"input_ids": tokens[:, None], "position_ids": positions, "attend": held.attend}
        hidden = backbone.body(**inputs, use_cache=False)[0][:, 0]
        held.advance()


def decode_plain(network: Model, prompts: list[Tokens], drawing: TokenSampler) -> None:
    """The model's own `generate` keeps whatever state it needs, and is left one token to choose at each step."""

    def only_choice(_: Tensor, logits: Any) -> Tensor:
        chosen = drawing.choose(logits, list(range(len(prompts))))
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

    stops = list(drawing.decoding.stop_tokens)
    config = transformers.GenerationConfig(
        max_new_tokens=drawing.decoding.max_new_tokens, do_sample=False, eos_token_id=stops, pad_token_id=stops[0]
    )
    inputs = network.backbone.prompted(prompts)
    config.decoder_start_token_id = network.backbone.origin.generation_start().get("decoder_start_token_id")
    network.backbone.model.generate(
        **inputs, generation_config=config, logits_processor=[only_choice], synced_gpus=False
    )
