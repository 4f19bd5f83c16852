"""Finding layers that drop their gradient, as kernels made for serving do.

Comparing two paths cannot show this, since both go through the same layer. So each layer's input gets a term that is
multiplied by a gate of 0. A gate that receives no gradient, yet changes the result when it is opened, has lost it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def gated_inputs(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yields a gate for each layer with weights that is called meanwhile, by the layer's name."""
    gates: dict[str, Tensor] = {}

    def add_gate(name: str, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        first = inputs[0] if inputs else None
        if not (isinstance(first, Tensor) and first.is_floating_point()):
            return None
        if name not in gates and first.requires_grad:  # else nothing that is trained comes before it
            gates[name] = torch.zeros((), device=first.device, requires_grad=True)
        if name not in gates:
            return None
        return first + gates[name].to(first.dtype) * first.detach().flip(-1), *inputs[1:]

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            holds_weights = is_layer(module) or next(module.buffers(), None) is not None
            is_leaf = holds_weights and not any(map(is_layer, module.children()))
            # A rotary embedding reads only its input's dtype, and a router that is sure of its choice has no slope.
            is_exempt = "rotary" in name or "Router" in type(module).__name__ or ".lora_" in name
            if is_leaf and not is_exempt:
                hooks.enter_context(module.register_forward_pre_hook(partial(add_gate, name)))
        yield gates


def is_layer(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def without_gradient(gates: dict[str, Tensor]) -> list[str]:
    reached = {name: gate.grad for name, gate in gates.items() if gate.grad is not None}
    slopes = dict(zip(reached, torch.stack(list(reached.values())).tolist() if reached else (), strict=True))
    return [name for name in gates if slopes.get(name, 0) == 0]
