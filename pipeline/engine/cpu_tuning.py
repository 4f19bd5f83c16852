"""All tuning that serves only fp32 on a CPU. docs/performance.md gives what each part gains.

There, fresh memory costs more than the arithmetic between two matrix products. So these frozen layers have
hand-written gradients, work in place, and keep half of what autograd would.
"""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.pytorch_utils import Conv1D

from pipeline.engine.head import Head
from pipeline.engine.token_rows import unwrapped

FEW_ROWS = range(2, 129)
STREAMED = 1 << 21  # logits held at once
DEEP = 256  # tokens before the average query
KEEPING = ContextVar("keeping pages", default=False)


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """[T, I] and [O, I] to [T, O], perhaps column by column: for few rows BLAS is a third faster that way round."""
    if len(inputs) in FEW_ROWS and weight.is_contiguous():
        return (weight @ inputs.T).T
    return inputs @ weight.T


class Projection(torch.autograd.Function):
    """x W' + b + scale x A' B', where x is `inputs` [T, I], or silu(`gate`) times them."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, gate: Tensor | None, layer: Any, down: Any, up: Any, scale: float
    ) -> Tensor:
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        x = inputs if gate is None else silu(gate).mul_(inputs)
        output, low = product(x, weight), None
        if layer.bias is not None:
            output += layer.bias
        if down is not None:
            output.addmm_(low := x @ down.T, up.T, alpha=scale)
        if context:
            context.save_for_backward(inputs, gate, down, up, low)
            context.weight, context.scale = weight, scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gate, down, up, low = context.saved_tensors
        d_inputs = gradient @ context.weight if any(context.needs_input_grad[:2]) else None
        d_gate = d_down = d_up = None
        active = None if gate is None else silu(gate)
        x = inputs if active is None else active * inputs
        if down is not None:
            d_low = (gradient @ up).mul_(context.scale)
            d_down, d_up = d_low.T @ x, (gradient.T @ low).mul_(context.scale)
            if d_inputs is not None:
                d_inputs.addmm_(d_low, down)
        if active is not None and d_inputs is not None:
            d_gate = torch.ops.aten.silu_backward(torch.mul(d_inputs, inputs, out=x), gate, grad_input=x)
            d_inputs.mul_(active)
        return d_inputs, d_gate, None, d_down, d_up, None


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        lengths: Tensor = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        inverse = lengths.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
        if context:
            context.save_for_backward(inputs, weight, inverse)
        return (inputs * inverse).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight, inverse = context.saved_tensors
        weighted = gradient * weight
        along = (weighted * inputs).mean(-1, keepdim=True).mul_(inverse.square())
        return weighted.addcmul_(inputs, along, value=-1).mul_(inverse), None, None


def call(function: Any, *arguments: Any) -> Tensor:
    """`apply` takes as long as a small product, so decoding goes without."""
    result: Tensor = function.apply(*arguments) if torch.is_grad_enabled() else function.forward(None, *arguments)
    return result


def project(layer: Any, inputs: Tensor, gate: Tensor | None = None) -> Tensor:
    """[..., I] to [..., O], in either order in memory, through a layer that `is_simple`."""
    factors: tuple[Any, Any, float] = None, None, 0
    if isinstance(layer, lora.Linear):
        if (name := layer.active_adapters[0]) in layer.scaling:
            factors = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
        layer = layer.base_layer
    flat_gate = None if gate is None else gate.flatten(0, -2)
    return call(Projection, inputs.flatten(0, -2), flat_gate, layer, *factors).view(*inputs.shape[:-1], -1)


def linear(layer: nn.Module, inputs: Tensor) -> Tensor:
    return project(layer, inputs).contiguous()


def gated(block: Any, inputs: Tensor) -> Tensor:
    return project(block.down_proj, project(block.up_proj, inputs), project(block.gate_proj, inputs)).contiguous()


def normalise(layer: Any, inputs: Tensor) -> Tensor:
    return call(RmsNorm, inputs, layer.weight, layer.variance_epsilon)


def is_simple(layer: Any) -> bool:
    """A frozen linear layer, with plain LoRA or nothing on it."""
    if type(layer) is lora.Linear and not layer.lora_variant and not any(layer.lora_bias.values()):
        layer = layer.base_layer
    return type(layer) in (nn.Linear, Conv1D) and is_frozen(layer)


def is_frozen(module: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in module.parameters())


def is_gated(module: nn.Module) -> bool:
    """Llama's feed-forward block: down(silu(gate(x)) * up(x))."""
    simple = all(is_simple(getattr(module, f"{name}_proj", None)) for name in ("gate", "up", "down"))
    return simple and "SiLU" in type(getattr(module, "act_fn", None)).__name__


def is_norm(module: nn.Module) -> bool:
    """A frozen RMS norm with a weight, as Llama's."""
    has_parts = hasattr(module, "variance_epsilon") and getattr(module, "weight", None) is not None
    return type(module).__name__.endswith("RMSNorm") and has_parts and is_frozen(module)


def replacements(module: nn.Module) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
    """The modules within this one that have a faster `forward` here, each with that function."""
    if is_gated(module):
        yield module, partial(gated, module)
    elif is_simple(module):
        yield module, partial(linear, module)
    elif is_norm(module):
        yield module, partial(normalise, module)
    elif not type(module).__module__.startswith("peft."):
        for child in module.children():
            yield from replacements(child)


def head_replacement(model: Any) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
    """Logits are too large to copy into another order."""
    head = unwrapped(model.get_output_embeddings())[0]
    if type(head) is nn.Linear and head.bias is None:
        yield head, lambda inputs: product(inputs.flatten(0, -2), head.weight).unflatten(0, inputs.shape[:-1])


def attention_block(usual: int, mean_depth: float) -> int:
    """In long rows little of a block is masked, and fewer blocks mean fewer copies of the keys."""
    return 3 * usual if mean_depth > DEEP else usual


def can_stream(head: Head) -> bool:
    return type(head.layer) is nn.Linear and is_frozen(head.layer) and not head.softcap


def streamed_logprobs(head: Head, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """As `Head.logprobs`. All rows meet one slice of the vocabulary at a time, so that logits stay in the cache."""
    scale, tokens = head.scale / temperature, head.tokens
    weight, queries = head.layer.weight, hidden * scale
    bias = weight.new_zeros(len(weight)) if head.layer.bias is None else head.layer.bias * scale
    replaced = head.row_logits(hidden) * scale + bias[tokens]
    chosen = (queries * weight[targets]).sum(1) + bias[targets]
    matches = targets[:, None] == targets.new_tensor(tokens)
    chosen = torch.where(matches.any(1), (replaced * matches).sum(1), chosen)
    bias[tokens] = -torch.inf
    # The gradient of a log-sum-exp is the mean of the head's rows under the softmax, which is summed on the way.
    with torch.no_grad():
        top, total = torch.full((len(hidden), 1), -1e30), torch.zeros(len(hidden), 1)
        slope, size = torch.zeros_like(hidden), max(64, STREAMED // len(hidden))
        for rows, row_biases in zip(weight.split(size), bias.split(size), strict=True):
            logits = (queries @ rows.T).add_(row_biases)
            earlier, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
            kept, odds = (earlier - top).exp_(), logits.sub_(top).exp_()
            total.mul_(kept).add_(odds.sum(1, keepdim=True))
            if hidden.requires_grad:
                slope.mul_(kept).addmm_(odds, rows)
    rest = top + total.log() + ((queries - queries.detach()) * slope / total).sum(1, keepdim=True)
    return chosen - torch.cat([rest, replaced], 1).logsumexp(1)


@contextmanager
def keeping_pages(device: torch.device) -> Iterator[None]:
    """glibc gives a pass's activations back to the system, and the next pass faults every page in again."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or KEEPING.get():
        yield
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(mmap_threshold, 32 << 20)  # this and the 64 MiB below are where glibc's own adaptation ends
    libc.mallopt(trim_threshold, -1)
    outermost = KEEPING.set(True)
    try:
        yield
    finally:
        KEEPING.reset(outermost)
        libc.mallopt(trim_threshold, 64 << 20)
        libc.malloc_trim(0)
