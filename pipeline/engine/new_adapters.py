"""The starting values of a new adapter, and of token rows that an adapter is to train."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pipeline.engine.adapter_files import DOWN, MAGNITUDE, ROWS, UP, StoredAdapter
from pipeline.engine.quantization import unpacked_weight
from pipeline.engine.structure import targeted
from pipeline.hashing import number
from pipeline.settings.parts import Adapting

DEFAULT_RANK = 16
# Rows that no text ever trained stay almost parallel: 0.9998 in SmolLM2-135M, and 0.993 once it is tuned.
UNTRAINED_COSINE = 0.997


@torch.no_grad()
def new_adapter(layers: Mapping[str, Any], settings: Adapting, seed: int) -> StoredAdapter:
    """It leaves the model as it is. The values follow PEFT's distribution, and are the same on every device."""
    rank = settings.lora_rank or DEFAULT_RANK
    alpha = settings.lora_alpha or 2 * rank
    names = targeted(list(layers), settings.lora_targets)
    weights = {}
    for name in names:
        layer = layers[name]
        inputs, outputs = (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
        generator = torch.Generator().manual_seed(number(seed, name))
        weights[name + DOWN] = (torch.rand(rank, inputs, generator=generator) * 2 - 1) / math.sqrt(inputs)
        weights[name + UP] = torch.zeros(outputs, rank)
        if settings.dora:  # PEFT would round these to the base's precision, and so start from another model
            weights[name + MAGNITUDE] = torch.linalg.norm(unpacked_weight(layer).float(), dim=1)
    config = LoraConfig(
        r=rank,
        lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,
        target_modules=names,
        use_dora=settings.dora,
        fan_in_fan_out=isinstance(layers[names[0]], Conv1D),
    )
    return StoredAdapter(config, weights)


def untrained_tokens(weight: Tensor, candidates: Sequence[int]) -> list[int]:
    """Those whose row in weight [V, H] has a near twin, or is almost zero."""
    rows, parts = weight[list(candidates)].float(), weight.split(8192)
    lengths = torch.cat([part.float().norm(dim=1) for part in parts])
    cosines = torch.cat([nn.functional.normalize(rows) @ part.float().T for part in parts], 1)
    nearest = (cosines / lengths.clamp(min=1e-12)).topk(2).values[:, 1]
    untrained = (nearest > UNTRAINED_COSINE) | (rows.norm(dim=1) < 0.02 * lengths.median())
    return [token for token, found in zip(candidates, untrained.tolist(), strict=True) if found]


@torch.no_grad()
def with_untrained_rows(adapter: StoredAdapter, embeddings: Mapping[str, Any], markers: Sequence[int]) -> StoredAdapter:
    """LoRA cannot reach a token's own row, so chat markers that pre-training never saw are trained whole."""
    reached = any(name.startswith(f"{module}.") for name in adapter.weights for module in embeddings)
    if reached or adapter.config.trainable_token_indices:
        return adapter
    tokens = sorted({token for module in embeddings.values() for token in untrained_tokens(module.weight, markers)})
    if not tokens:
        return adapter
    rows = {name + ROWS: module.weight[tokens].float() for name, module in embeddings.items()}
    indices = dict.fromkeys(embeddings, tokens) if len(embeddings) > 1 else tokens
    return replace(adapter, weights=adapter.weights | rows).configured(trainable_token_indices=indices)
