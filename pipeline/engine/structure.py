"""The parts of a transformers model that we address: its blocks, linear layers and embeddings."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from pipeline.errors import UserError, suggest


def text_modules(model: Any) -> set[nn.Module]:
    """Those that read text. A vision tower is left out."""
    stacks = [model.get_decoder(), model.get_encoder()] if model.config.is_encoder_decoder else [model.get_decoder()]
    return {module for stack in stacks for module in stack.modules()}


def blocks(model: Any) -> dict[str, nn.Module]:
    """The language model's repeated layers, by name: the units of sharding and of recomputation."""
    inside = text_modules(model) - {model.get_input_embeddings()}
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        kind = type(module).__name__.removeprefix("FSDP")
        if kind in (model._no_split_modules or ()) and module in inside:
            found[name] = module
            inside -= set(module.modules())
    return found


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """Those of the language model's body that LoRA can adapt."""
    inside = text_modules(model) & set(model.base_model.modules())
    # Mamba reads these layers' weights without calling them, and PEFT refuses to load an adapter on `out_proj`.
    mamba = "mamba" in model.config.model_type or model.config.model_type in ("falcon_h1", "nemotron_h")
    unreachable = ("out_proj", "dt_proj") if mamba else ()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module in inside and not name.endswith(unreachable)
        if "Router" not in type(module).__name__  # some are linear layers that return their choice of experts too
    }


def targeted(layers: Sequence[str], targets: Sequence[str]) -> list[str]:
    """The layers whose names end in one of the targets, as PEFT matches them. With no targets, all."""
    chosen: set[str] = set()
    for target in targets or ["all-linear"]:
        matches = {name for name in layers if target == "all-linear" or f".{name}".endswith(f".{target}")}
        if not matches:
            kinds = sorted({name.rpartition(".")[2] for name in layers})
            raise UserError(f"--lora-targets: the model has no linear layer '{target}'. {suggest(target, kinds)}")
        chosen |= matches
    return [name for name in layers if name in chosen]


def embeddings(model: Any) -> dict[str, Any]:
    """The input embedding, then the output head if it has weights of its own."""
    inputs, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    distinct = [inputs] if head is None or head.weight is inputs.weight else [inputs, head]
    return {names[module]: module for module in distinct}


def head_name(model: Any) -> str | None:
    head = model.get_output_embeddings()
    return next((name for name, module in model.named_modules() if module is head), None)
