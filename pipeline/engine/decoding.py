"""Decoding in the shared layout: each prompt is read once, and its keys and values are copied to its rows."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from pipeline.engine import layouts
from pipeline.engine.backbone import Backbone
from pipeline.engine.head import Head
from pipeline.engine.paths import FastPath
from pipeline.engine.tree import AttentionOptions, Tree, as_bias, attention
from pipeline.tensors import to_device
from pipeline.tokenization.rows import Tokens


class KeyValueCache:
    """Each layer's keys and values, [rows, key heads, columns, D] each. All prompts end in the same column."""

    def __init__(self, lengths: Sequence[int], new_tokens: int, device: torch.device) -> None:
        self.device = device
        self.width = self.column = max(lengths)
        self.columns = self.width + new_tokens
        self.starts = self.width - np.array(lengths)  # [rows], on the host so that reading it waits for nothing
        self.layers: dict[int, list[Tensor]] = {}
        self.biases: dict[int | None, Tensor] = {}  # of this step, by sliding window

    def filling(self, tree: Tree, rows: list[int]) -> Callable[..., Tensor]:
        """An `attend` that reads the prompts in `tree`, and copies each to the row that continues it."""
        padded = np.stack([np.pad(path, (self.width - len(path), 0), "edge") for path in tree.paths])
        nodes, targets = to_device(padded, self.device), to_device(rows, self.device)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            if options.layer not in self.layers:
                shape = len(self.starts), key.shape[1], self.columns
                self.layers[options.layer] = [value.new_empty(*shape, part.shape[3]) for part in (key, value)]
            for held, part in zip(self.layers[options.layer], (key, value), strict=True):
                held[targets, :, : self.width] = part[0, :, nodes].transpose(0, 1).to(held.dtype)
            return tree.attend(query, key, value, options)

        return attend

    def bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[rows, 1, 1, the columns that any row can see]. A slice of a wider one would be misaligned for CUDA."""
        if window not in self.biases:
            first = max(self.starts.min(), self.column + 1 - (window or self.columns))
            visible = np.arange(first, self.column + 1) >= self.starts[:, None]
            self.biases[window] = as_bias(to_device(visible[:, None, None], self.device), dtype)
        return self.biases[window]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """One new token for each row: [rows, heads, 1, D] in, [rows, 1, heads, D] out."""
        count, heads, _, size = query.shape
        bias = self.bias(options.window, value.dtype)
        seen = slice(self.column + 1 - bias.shape[-1], self.column + 1)
        keys, values = (held[:count, :, seen] for held in self.layers[options.layer])
        keys[:, :, -1:], values[:, :, -1:] = key, value
        grouped = query.reshape(count, key.shape[1], -1, size)  # the heads that share a key act as its queries
        return attention(grouped, keys, values, bias, options).reshape(count, 1, heads, -1)

    def advance(self) -> None:
        self.column, self.biases = self.column + 1, {}

    def keep(self, places: list[int]) -> None:
        """Row i becomes what row places[i] was."""
        moves = [(target, source) for target, source in enumerate(places) if target != source]
        for held in chain(*self.layers.values()):
            for target, source in moves:
                held[target, :, : self.column] = held[source, :, : self.column]
        self.starts = self.starts[places]


class SharedDecoder:
    """Use it without gradients, while the backbone is `running`."""

    def __init__(self, backbone: Backbone, prompts: Sequence[Tokens], new_tokens: int) -> None:
        self.backbone, self.head = backbone, Head(backbone.model)
        self.cache = KeyValueCache([len(prompt) for prompt in prompts], new_tokens, backbone.device)
        states = []
        for rows in layouts.micro_batches(
            range(len(prompts)), lambda row: [prompts[row]], backbone.plan.token_budget, shared=True
        ):
            tree = Tree.of([prompts[row] for row in rows], FastPath.FUSED_ATTENTION in backbone.paths)
            inputs = tree.inputs(backbone.device) | {"attend": self.cache.filling(tree, rows)}
            ends = to_device([path[-1] for path in tree.paths], backbone.device)
            states.append(backbone.body(**inputs, use_cache=False)[0][0].index_select(0, ends))
        self.hidden = torch.cat(states)

    def logits(self) -> Tensor:
        """Of each row's next token, [rows, V]."""
        return self.head.logits(self.hidden)

    def read(self, tokens: Tensor) -> None:
        """Appends tokens [rows]."""
        positions = to_device(self.cache.column - self.cache.starts[:, None], self.backbone.device)
        inputs = {"input_ids": tokens[:, None], "position_ids": positions, "attend": self.cache.attend}
        self.hidden = self.backbone.body(**inputs, use_cache=False)[0][:, 0]
        self.cache.advance()
