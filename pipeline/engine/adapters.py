"""LoRA adapters in PEFT's format, held beside a model and applied by its backbone while they are active.

An adapter's tensors are not part of the model. So switching adapters cannot change what is trainable,
and the frozen weights can be quantised or sharded without regard to them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pipeline.engine.kernels import to_device
from pipeline.engine.source import ModelSource
from pipeline.errors import UserError, first_line
from pipeline.hashing import number

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
DOWN, UP, ROWS = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"
SCORE = "score.weight"
TASKS = {"decoder": "CAUSAL_LM", "encoder": "FEATURE_EXTRACTION", "encoder-decoder": "SEQ_2_SEQ_LM"}
# Options with which PEFT computes something other than plain LoRA.
VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "target_parameters", "lora_bias")
# Rows that no text ever trained stay almost parallel: 0.9998 in SmolLM2-135M, and 0.993 once it is tuned.
UNTRAINED_COSINE = 0.997


@dataclass(frozen=True, eq=False)
class Adapter:
    rank: int
    alpha: float
    weights: dict[str, Tensor]  # by PEFT's names, less their prefix
    tokens: list[int] = field(default_factory=list)  # the embedding rows that it replaces

    def copy(self, device: torch.device | None = None) -> "Adapter":
        weights = {name: each.detach().to(device, torch.float32, copy=True) for name, each in self.weights.items()}
        return replace(self, weights=weights)

    def lora(self, name: str) -> tuple[Tensor | None, Tensor | None, float]:
        """A layer's A and B, if it has any, and their scale."""
        return self.weights.get(name + DOWN), self.weights.get(name + UP), self.alpha / self.rank

    def after_linear(self, name: str, inputs: Tensor, output: Tensor) -> Tensor:
        """inputs [..., I] and the frozen layer's output [..., O] to the adapted output."""
        down, up, scale = self.lora(name)
        if down is None or up is None:
            return output
        low = nn.functional.linear(inputs.flatten(0, -2), down)
        return torch.addmm(output.flatten(0, -2), low, up.T, alpha=scale).view(output.shape)

    def after_embedding(self, name: str, embedding: nn.Module, tokens: Tensor, output: Tensor) -> Tensor:
        """tokens [B, T] and their frozen embeddings [B, T, H] to the same with the trained rows in."""
        if name + ROWS not in self.weights:
            return output
        matches = tokens[..., None] == to_device(self.tokens, tokens.device)
        rows = (matches.float() @ self.weights[name + ROWS]).to(output.dtype) * getattr(embedding, "embed_scale", 1)
        return torch.where(matches.any(-1, keepdim=True), rows.to(output.dtype), output)

    @torch.no_grad()
    def merge_into(self, model: nn.Module) -> None:
        modules = dict(model.named_modules())
        for key, tensor in self.weights.items():
            if key.endswith(DOWN):
                module = modules[key.removesuffix(DOWN)]
                update = self.weights[key.removesuffix(DOWN) + UP] @ tensor * (self.alpha / self.rank)
                weight = module.get_parameter("weight")
                weight.copy_(weight.float() + (update.T if isinstance(module, Conv1D) else update).to(weight.device))
            elif key.endswith(ROWS) and (name := key.removesuffix(ROWS)) in modules:
                weight = modules[name].get_parameter("weight")
                weight[self.tokens] = tensor.to(weight)


def body_modules(model: Any) -> set[nn.Module]:
    """Those that read text. A vision tower is left out."""
    stacks = [model.get_decoder(), *([model.get_encoder()] if model.config.is_encoder_decoder else [])]
    return {module for stack in stacks for module in stack.modules()}


def adaptable(model: Any) -> dict[str, nn.Module]:
    """The linear layers of the language model's body."""
    inside = body_modules(model) & set(model.base_model.modules())
    # Mamba reads these layers' weights without calling them, and PEFT refuses to load an adapter on `out_proj`.
    mamba = "mamba" in model.config.model_type or model.config.model_type in ("falcon_h1", "nemotron_h")
    unreachable = ("out_proj", "dt_proj") if mamba else ()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module in inside and not name.endswith(unreachable)
    }


def new_adapter(model: Any, rank: int, alpha: float, seed: int) -> Adapter:
    """PEFT's initial values, which leave the model as it is."""
    weights = {}
    for name, module in adaptable(model).items():
        layer: Any = module
        inputs, outputs = (
            (layer.nx, layer.nf) if isinstance(module, Conv1D) else (layer.in_features, layer.out_features)
        )
        generator = torch.Generator().manual_seed(number(seed, name))
        weights[name + DOWN] = (torch.rand(rank, inputs, generator=generator) * 2 - 1) / math.sqrt(inputs)
        weights[name + UP] = torch.zeros(outputs, rank)
    return Adapter(rank, alpha, weights)


def embeddings(model: Any) -> dict[str, Any]:
    """The input embedding, then the output head if it has weights of its own."""
    inputs, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    return {
        names[each]: each for each in (inputs, head) if each is inputs or (each and each.weight is not inputs.weight)
    }


@torch.no_grad()
def with_untrained_rows(adapter: Adapter, model: Any, markers: Sequence[int]) -> Adapter:
    """LoRA cannot reach a token's own row, so chat markers that pre-training never saw are trained whole."""
    if adapter.tokens:
        return adapter
    untrained: set[int] = set()
    for module in embeddings(model).values():
        weight, rows = module.weight, module.weight[list(markers)].float()
        lengths = torch.cat([part.float().norm(dim=1) for part in weight.split(8192)])
        cosines = torch.cat([nn.functional.normalize(rows) @ part.float().T for part in weight.split(8192)], 1)
        nearest = (cosines / lengths.clamp(min=1e-12)).topk(2).values[:, 1]
        faint = rows.norm(dim=1) < 0.02 * lengths.median()
        untrained |= {marker for marker, bad in zip(markers, (nearest > UNTRAINED_COSINE) | faint, strict=True) if bad}
    if not untrained:
        return adapter
    tokens = sorted(untrained)
    added = {name + ROWS: module.weight[tokens].float() for name, module in embeddings(model).items()}
    return replace(adapter, weights=adapter.weights | added, tokens=tokens)


def read_adapter(origin: ModelSource) -> tuple[Adapter, Tensor | None]:
    """An adapter, and the score head in its file, if there is one."""
    config, path = origin.adapter_config, origin.own.find(WEIGHTS)
    try:
        weights = {name.removeprefix(PREFIX): each for name, each in load_file(path or WEIGHTS).items()}
    except (OSError, SafetensorError) as error:
        raise UserError(f"{origin.name} has no readable {WEIGHTS}: {first_line(error)}. Restore it.") from None
    score = weights.pop(SCORE, None)
    tokens = config.get("trainable_token_indices") or []
    lists = list(tokens.values()) if isinstance(tokens, dict) else [tokens]
    odd = [name for name in VARIANTS if config.get(name)] + [n for n in weights if not n.endswith((DOWN, UP, ROWS))]
    odd += ["trainable_token_indices"] * bool(tokens and origin.form != "decoder")
    odd += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in (True, False, "gaussian"))
    if config.get("peft_type") != "LORA" or odd or lists.count(lists[0]) < len(lists):
        cause = odd[0] if odd else config.get("peft_type")
        raise UserError(f"{origin.name} is not a plain LoRA adapter ({cause}). Merge it with PEFT's merge_and_unload.")
    alpha = config["lora_alpha"] * (math.sqrt(config["r"]) if config.get("use_rslora") else 1)
    return Adapter(config["r"], alpha, weights, lists[0]), score


def write_adapter(folder: Path, adapter: Adapter, origin: ModelSource, model: Any, score: Tensor | None) -> None:
    from peft import LoraConfig

    weights = dict(adapter.weights)
    if score is not None:  # a classifier has no output head for rows to belong to
        head = [name + ROWS for name in list(embeddings(model))[1:]]
        weights = {name: each for name, each in weights.items() if name not in head} | {SCORE: score}
    layers = [name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)]
    rows = [name.removesuffix(ROWS) for name in weights if name.endswith(ROWS)]
    kinds = {name.rpartition(".")[2] for name in layers}
    everywhere = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in kinds} == set(layers)
    everywhere &= origin.form != "encoder"  # the stock model has a pooler too, whose layer is named like the others
    config = LoraConfig(
        task_type=TASKS[origin.form] if score is None else "SEQ_CLS",
        base_model_name_or_path=origin.base.name,
        revision=origin.base.revision,
        r=adapter.rank,
        lora_alpha=int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
        fan_in_fan_out=isinstance(model.get_submodule(layers[0]), Conv1D),
        trainable_token_indices=dict.fromkeys(rows, adapter.tokens) if len(rows) > 1 else adapter.tokens or None,
        modules_to_save=None if score is None else ["score"],
        inference_mode=True,
    )
    config.target_modules = sorted(kinds if everywhere else layers)  # a list keeps the file the same from run to run
    config.save_pretrained(folder)
    tensors = {PREFIX + name: each.detach().cpu().contiguous() for name, each in weights.items()}
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
