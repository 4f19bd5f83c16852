"""What a GPU does differently: copies that do not wait, and fused kernels that must first pass a probe."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pipeline.console import say
from pipeline.errors import first_line


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """An ordinary copy to a GPU waits for all the work queued there. One from pinned memory does not."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" and tensor.numel() else tensor).to(device, non_blocking=True)


def fusable(device: torch.device) -> bool:
    return device.type == "cuda"


def passes_probe(
    name: str,
    fused: Callable[..., Tensor],
    portable: Callable[..., Tensor],
    shapes: Sequence[Sequence[int]],
    like: Tensor,
) -> bool:
    """Whether a kernel runs here, and gives the portable code's values and gradients on random inputs."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(*shape, generator=generator).to(like).requires_grad_() for shape in shapes]

    @torch.enable_grad()
    def outcome(function: Callable[..., Tensor]) -> list[Tensor]:
        result = function(*inputs).float()
        return [result, *(each.float() for each in torch.autograd.grad(result.square().sum(), inputs))]

    try:
        pairs = zip(outcome(fused), outcome(portable), strict=True)
        if all((ours - theirs).norm() <= 0.03 * theirs.norm() for ours, theirs in pairs):
            return True
        cause = "differs from the portable code"
    except Exception as error:  # an old card, an old library or a missing compiler: each fails in its own way
        cause = f"does not run here ({first_line(error)})"
    say(f"The fused {name} {cause}, so a slower one is used.")
    return False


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
    options |= {"enable_gqa": True} if asks_about_groups(varlen_attn) else {}
    result: Any = varlen_attn(query.to(value.dtype), key.to(value.dtype), value, *bounds, **options)
    return result


@cache
def asks_about_groups(function: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters


def fused_logprobs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """TRL's kernel reads 16-bit logits [N, V] once and sums in fp32, with no fp32 copy of them."""
    from trl.kernels import selective_log_softmax_and_entropy

    result: Tensor = selective_log_softmax_and_entropy(logits, targets, temperature)[0]
    return result
