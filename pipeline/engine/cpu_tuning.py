"""Frozen fp32 layers with hand-written gradients, which work in place and keep half of what autograd would.

On a CPU, fresh memory costs more than the arithmetic between two matrix products.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.pytorch_utils import Conv1D

FEW_ROWS = range(2, 129)


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """[T, I] and [O, I] to [T, O], perhaps column by column: for few rows BLAS is a third faster that way round."""
    if inputs.is_cpu and len(inputs) in FEW_ROWS and weight.is_contiguous():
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


def project(layer: nn.Module, lora: tuple[Any, Any, float], inputs: Tensor, gate: Tensor | None = None) -> Tensor:
    """[..., I] to [..., O], in either order in memory."""
    flat = None if gate is None else gate.flatten(0, -2)
    return call(Projection, inputs.flatten(0, -2), flat, layer, *lora).view(*inputs.shape[:-1], -1)


def normalise(layer: Any, inputs: Tensor) -> Tensor:
    return call(RmsNorm, inputs, layer.weight, layer.variance_epsilon)


def is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")


def is_gated(module: nn.Module) -> bool:
    """Llama's feed-forward block: down(silu(gate(x)) * up(x))."""
    linear = all(isinstance(getattr(module, f"{name}_proj", None), nn.Linear) for name in ("gate", "up", "down"))
    return linear and "SiLU" in type(getattr(module, "act_fn", None)).__name__
