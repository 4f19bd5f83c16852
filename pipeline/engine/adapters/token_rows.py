"""Trained token rows, patched into a layer's output. PEFT copies the layer's whole matrix on each call instead."""

from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from pipeline.tensors import reused, to_device


def active_rows(layer: Any) -> tuple[list[int], Tensor | None]:
    """The tokens whose rows the active adapter replaces in one of PEFT's layers, and those rows [tokens, H]."""
    for name in layer.active_adapters:
        if name in layer.trainable_tokens_delta:
            return layer.token_indices[name], layer.trainable_tokens_delta[name]
    return [], None


def unwrapped(module: nn.Module) -> tuple[Any, list[int], Tensor | None]:
    """An embedding or head without PEFT's wrapper for token rows, and what `active_rows` says of it."""
    layer = getattr(module, "token_adapter", None)
    return (layer.base_layer, *active_rows(layer)) if isinstance(layer, TrainableTokensLayer) else (module, [], None)


def on_device(tokens: list[int], device: torch.device) -> Tensor:
    return reused(tuple(tokens), lambda: to_device(tokens, device))


def replace_logits(head: Any, logits: Tensor, row_logits: Tensor, tokens: list[int]) -> Tensor:
    """Overwrites the columns of `tokens` in logits [..., V] from row_logits [..., len(tokens)]."""
    columns = on_device(tokens, logits.device)
    bias = 0 if head.bias is None else head.bias[columns]
    logits[..., columns] = (row_logits + bias).to(logits.dtype)
    return logits


def patched_forward(layer: Any, inputs: Tensor) -> Tensor:
    base = layer.base_layer
    output: Tensor = base(inputs)
    tokens, rows = active_rows(layer)
    if rows is None:
        return output
    if not isinstance(base, nn.Embedding):
        return replace_logits(base, output, inputs @ rows.T, tokens)
    matches = inputs[..., None] == on_device(tokens, inputs.device)
    embedded = (matches.float() @ rows).to(output.dtype) * getattr(base, "embed_scale", 1)
    return torch.where(matches.any(-1, keepdim=True), embedded.to(output.dtype), output)
