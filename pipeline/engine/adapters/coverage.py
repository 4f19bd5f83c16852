"""How much of a model an adapter reaches, and how much is quantised."""

import math
from typing import Any

from torch import Tensor

from pipeline.engine import structure
from pipeline.engine.backbone import Backbone
from pipeline.engine.memory import packed_experts, quantization
from pipeline.engine.model import Model


def own_weights(backbone: Backbone) -> dict[Tensor, tuple[int, int]]:
    """For each of the base's weights: how many values it stands for, and the bytes that hold them."""
    sizes = {}
    for module in backbone.adapters.base_modules:
        packings = packed_experts.packings(module)
        for name, weight in module.named_parameters(recurse=False):
            values, beside = weight.numel(), 0
            if name in packings:
                values, beside = math.prod(packings[name].shape), packings[name].nbytes
            elif name == "weight" and (state := quantization.scales(module)) is not None:
                values, beside = layer_size(module), packed_experts.scale_bytes(state)
            sizes[weight] = values, weight.numel() * weight.element_size() + beside
    return sizes


def layer_size(layer: Any) -> int:
    if isinstance(layer, structure.ExpertStack):
        return math.prod(layer.shape)
    return int(layer.in_features * layer.out_features if hasattr(layer, "in_features") else layer.weight.numel())


def describe_coverage(model: Model) -> str:
    backbone, sizes = model.backbone, own_weights(model.backbone)
    total, held = (sum(column) for column in zip(*sizes.values(), strict=True))
    trained = sum(weight.numel() for weight in model.parameters().values())
    if model.adapter:
        layers = backbone.adapters.linear_layers
        adapted = sum(layer_size(layers[name]) for name in model.adapter.stored.layers if name in layers)
        text = f"The adapter trains {trained:,} values on layers that hold {adapted / total:.1%} of the weights."
    else:
        text = f"Training {min(1, trained / total):.1%} of the weights."
    packed = sum(values for weight, (values, size) in sizes.items() if size != values * weight.element_size())
    if not packed:
        return f"{text} None are quantised."
    return f"{text} {packed / total:.1%} are quantised, so the model takes {held / (2 * total):.1%} of its bf16 bytes."
