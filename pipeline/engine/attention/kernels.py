"""Fused kernels for a GPU, from PyTorch and TRL."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pipeline.engine.memory.placement import Placement
from pipeline.engine.paths import FastPath, Paths


def fusable(device: torch.device) -> bool:
    return device.type == "cuda"


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: tuple[Tensor, Tensor, int, int],
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Causal attention within runs of [tokens, heads, D]. A run's queries are the last of its keys."""
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if takes_enable_gqa(varlen_attn):
        options["enable_gqa"] = True
    result: Any = varlen_attn(query.to(value.dtype), key.to(value.dtype), value, *bounds, **options)
    return result


@cache
def takes_enable_gqa(function: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters


def fused_logprobs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """TRL's kernel reads 16-bit logits [N, V] once and sums in fp32, with no fp32 copy of them."""
    from trl.kernels import selective_log_softmax_and_entropy

    result: Tensor = selective_log_softmax_and_entropy(logits, targets, temperature)[0]
    return result


@torch.enable_grad()
def try_out(paths: Paths, placement: Placement) -> None:
    """Runs those paths' kernels once, forward and backward, outside any model."""
    inputs = torch.zeros(4, 2, 64, dtype=placement.dtype, device=placement.device, requires_grad=True)
    bounds = torch.tensor([0, 4], dtype=torch.int32, device=placement.device)
    if FastPath.FUSED_ATTENTION in paths:
        flash_attention(inputs, inputs, inputs, (bounds, bounds, 4, 4), None, None).sum().backward()
    if FastPath.FUSED_LOGPROBS in paths:
        fused_logprobs(inputs[0], bounds.long(), 1.0).sum().backward()
