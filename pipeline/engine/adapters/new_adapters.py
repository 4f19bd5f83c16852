"""The starting values of a new adapter, and of token rows that an adapter is to train."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pipeline.engine.files.adapter_files import DOWN, MAGNITUDE, ROWS, UP, StoredAdapter
from pipeline.engine.memory.quantization import unpacked_weight
from pipeline.engine.structure import ExpertStack, targeted
from pipeline.errors import UserError
from pipeline.hashing import number
from pipeline.settings.parts import Adapting

DEFAULT_RANK = 16
# Rows that no text ever trained stay almost parallel: 0.9998 in SmolLM2-135M, and 0.993 once it is tuned.
UNTRAINED_COSINE = 0.997


def starting_factors(name: str, inputs: int, outputs: int, rank: int, seed: int) -> dict[str, Tensor]:
    """The values follow PEFT's distribution, and are the same on every device."""
    generator = torch.Generator().manual_seed(number(seed, name))
    down = (torch.rand(rank, inputs, generator=generator) * 2 - 1) / math.sqrt(inputs)
    return {name + DOWN: down, name + UP: torch.zeros(outputs, rank)}


def stack_factors(stacks: Mapping[str, ExpertStack], rank: int, seed: int) -> dict[str, Tensor]:
    """PEFT nests one wrapper in the next, so of a module's stacks the first lies deepest."""
    weights: dict[str, Tensor] = {}
    depths: Counter[nn.Module] = Counter()
    for name, (module, _, (experts, outputs, inputs)) in reversed(list(stacks.items())):
        if getattr(module, "is_transposed", False):
            inputs, outputs = outputs, inputs
        wrapper = name.rpartition(".")[0] + ".base_layer" * depths[module]
        weights |= starting_factors(wrapper, inputs, outputs, experts * rank, seed)
        depths[module] += 1
    return weights


@torch.no_grad()
def new_adapter(layers: Mapping[str, Any], settings: Adapting, seed: int, active_experts: int = 1) -> StoredAdapter:
    """It leaves the model as it is. The experts that a token goes through share the rank between them."""
    rank = settings.lora_rank or DEFAULT_RANK
    alpha = settings.lora_alpha or 2 * rank
    chosen = {name: layers[name] for name in targeted(list(layers), settings.lora_targets)}
    stacks = {name: layer for name, layer in chosen.items() if isinstance(layer, ExpertStack)}
    modules = {name: layer for name, layer in chosen.items() if name not in stacks}
    if stacks and settings.dora:
        raise UserError("PEFT has no DoRA for experts. Drop --dora, or leave them out with --lora-targets all-linear.")
    expert_rank = max(1, rank // active_experts)
    weights = stack_factors(stacks, expert_rank, seed)
    for name, layer in modules.items():
        inputs, outputs = (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
        weights |= starting_factors(name, inputs, outputs, rank, seed)
        if settings.dora:  # PEFT would round these to the base's precision, and so start from another model
            weights[name + MAGNITUDE] = torch.linalg.norm(unpacked_weight(layer).float(), dim=1)
    patterns = sorted({re.escape(".".join(name.split(".")[-2:])) for name in stacks})
    config = LoraConfig(
        r=rank,
        lora_alpha=whole_if_possible(alpha),
        target_modules=list(modules),
        target_parameters=list(stacks) or None,
        rank_pattern=dict.fromkeys(patterns, expert_rank),
        alpha_pattern=dict.fromkeys(patterns, whole_if_possible(alpha * expert_rank / rank)),  # for the same scale
        use_dora=settings.dora,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in modules.values()),
    )
    return StoredAdapter(config, weights)


def whole_if_possible(value: float) -> float:
    return int(value) if value % 1 == 0 else value


def untrained_tokens(weight: Tensor, candidates: Sequence[int]) -> list[int]:
    """Those whose row in weight [V, H] has a near twin, or is almost zero."""
    rows, parts = weight[list(candidates)].float(), weight.split(8192)
    lengths = torch.cat([part.float().norm(dim=1) for part in parts])
    cosines = torch.cat([nn.functional.normalize(rows) @ part.float().T for part in parts], 1)
    nearest = (cosines / lengths.clamp(min=1e-12)).topk(2).values[:, 1]
    untrained = (nearest > UNTRAINED_COSINE) | (rows.norm(dim=1) < 0.02 * lengths.median())
    return [token for token, found in zip(candidates, untrained.tolist(), strict=True) if found]


def unlearnt(embeddings: Mapping[str, Any], candidates: Sequence[int]) -> list[int]:
    """Those of the candidates whose row pre-training left untouched, in the embedding or in the head."""
    return sorted({token for module in embeddings.values() for token in untrained_tokens(module.weight, candidates)})


@torch.no_grad()
def with_rows(adapter: StoredAdapter, embeddings: Mapping[str, Any], wanted: Sequence[int]) -> StoredAdapter:
    """LoRA cannot reach a token's own row, so these tokens' rows are trained whole, beside any that already are."""
    held = {name: weight for name, weight in adapter.weights.items() if name.endswith(ROWS)}
    others = adapter.weights.keys() - held.keys()
    reached = any(name.startswith(f"{module}.") for name in others for module in embeddings)
    if reached or set(wanted) <= set(adapter.tokens):
        return adapter
    tokens = sorted({*wanted, *adapter.tokens})
    earlier = adapter.config.trainable_token_indices
    rows = {}
    for name, module in embeddings.items():
        rows[name + ROWS] = module.weight[tokens].float().cpu()
        if name + ROWS in held:
            listed = earlier[next(filter(name.endswith, earlier))] if isinstance(earlier, dict) else earlier
            rows[name + ROWS][[tokens.index(token) for token in listed]] = held[name + ROWS].float().cpu()
    weights = {name: weight for name, weight in adapter.weights.items() if name in others} | rows
    indices = dict.fromkeys(embeddings, tokens) if len(embeddings) > 1 else tokens
    return replace(adapter, weights=weights).configured(trainable_token_indices=indices)
