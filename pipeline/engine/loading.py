"""Networks from their origins, on as few backbones as possible, and back to disk."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from pipeline.console import say
from pipeline.distributed.world import World
from pipeline.engine.adapters import (
    DOWN,
    SCORE,
    adaptable,
    new_adapter,
    read_adapter,
    with_untrained_rows,
    write_adapter,
)
from pipeline.engine.backbone import Backbone
from pipeline.engine.encoders import BACKBONES
from pipeline.engine.model import Model
from pipeline.engine.source import SCORE_FILE, ModelSource
from pipeline.errors import UserError
from pipeline.settings.parts import Hardware
from pipeline.settings.training import TrainingSettings
from pipeline.tokenization.renderer import Chat

DEFAULT_RANK = 16


class ModelLoader:
    def __init__(self, hardware: Hardware, world: World) -> None:
        self.hardware, self.world = hardware, world
        self.backbones: dict[tuple[str, str], Backbone] = {}
        self.networks: dict[str, Model] = {}

    def key(self, origin: ModelSource) -> tuple[str, str]:
        return origin.base.hash, origin.quantization(self.hardware.quantize)

    def frozen(self, origin: ModelSource) -> Model:
        """The model as it is. Adapters on one base share a backbone."""
        if origin.identity not in self.networks:
            self.networks[origin.identity] = self.load(origin)
        return self.networks[origin.identity]

    def load(self, origin: ModelSource) -> Model:
        key = self.key(origin)
        if key not in self.backbones:
            classifier = origin.is_classifier and not origin.has_adapter
            backbone = self.backbones[key] = BACKBONES[origin.form](
                origin, self.hardware, self.world, False, classifier
            )
            self.describe(backbone)
        backbone = self.backbones[key]
        score = self.score_head(stored_score(origin, backbone.model))
        if not origin.has_adapter:
            return Model(backbone, score=score)
        adapter = read_adapter(origin)[0]
        layers = adaptable(backbone.model)
        if stray := [name for name in adapter.weights if name.endswith(DOWN) and name.removesuffix(DOWN) not in layers]:
            raise UserError(
                f"{origin.name} adapts {stray[0]}, which is no linear layer of the body. Merge it with PEFT."
            )
        return Model(backbone, adapter.copy(self.world.device), score)

    def whole(self, origin: ModelSource, classifier: bool = False) -> Model:
        """A private fp32 copy with the adapter merged in."""
        backbone = BACKBONES[origin.form](origin, self.hardware, self.world, full=True, classifier=classifier)
        return Model(backbone, score=self.score_head(stored_score(origin, backbone.model)))

    def reference(self, origin: ModelSource, settings: TrainingSettings) -> Model:
        """Computes exactly what `trainable` does before its first step."""
        return self.whole(origin) if settings.full else self.frozen(origin)

    def trainable(self, origin: ModelSource, settings: TrainingSettings, chat: Chat, scorer: bool = False) -> Model:
        """A copy that continues from the origin. A new score head starts at zero."""
        if settings.full:
            network = self.whole(origin, classifier=scorer)
            self.describe(network.backbone)
        else:
            network = self.frozen(origin)
            model, rank = network.backbone.model, settings.lora_rank or DEFAULT_RANK
            adapter = network.adapter or new_adapter(model, rank, settings.lora_alpha or 2 * rank, settings.seed)
            whole = adapter if chat.has_two_parts else with_untrained_rows(adapter, model, chat.markers)
            network = replace(network, adapter=whole.copy(self.world.device))
            if network.adapter and network.adapter.tokens != adapter.tokens:
                say(f"Also training the rows of {chat.decode(network.adapter.tokens)}, which the base never learnt.")
        network = replace(network, score=self.score_head(network.score))
        if scorer and network.score is None:
            network.score = torch.zeros(1, network.backbone.config.hidden_size, device=self.world.device)
        for parameter in network.parameters().values():
            parameter.requires_grad_()
        return network

    def score_head(self, weight: Tensor | None) -> Tensor | None:
        return None if weight is None else weight.detach().to(self.world.device, torch.float32, copy=True)

    def describe(self, backbone: Backbone) -> None:
        world = self.world
        place = (
            f"{world.size} {'sharded ' * backbone.sharded}{world.device.type} processes"
            if world.size > 1
            else world.device
        )
        bits = f" over {backbone.quantize} weights" * (backbone.quantize != "none")
        say(f"Loaded {backbone.origin.base.name} on {place} in {world.precision}{bits}. Layout: {backbone.layout}.")


def stored_score(origin: ModelSource, model: Any) -> Tensor | None:
    """A stock classifier with an encoder has a head of another kind, so training from it starts a new one."""
    if origin.form != "decoder":
        return load_file(origin.score_file)[SCORE] if origin.score_file else None
    if not origin.is_classifier:
        return None
    return read_adapter(origin)[1] if origin.has_adapter else model.score.weight


def unsharded(tensor: Tensor, keep: bool = True) -> Tensor:
    """The whole of a tensor, on the CPU. Every process must ask for a sharded one together, but need not keep it."""
    whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()
    return whole.cpu() if keep else torch.empty(0)


def save(network: Model, chat: Chat, folder: Path) -> None:
    """Write an ordinary Hugging Face folder. Every process calls this, and the main one writes."""
    model, world = network.backbone.model, network.backbone.world
    weights = {}
    if not network.adapter:
        tensors = model.state_dict(keep_vars=True) | network.parameters()
        copies = {tensor: unsharded(tensor, world.is_main) for tensor in dict.fromkeys(tensors.values())}
        weights = {name: copies[tensor] for name, tensor in tensors.items()}  # tied weights stay one tensor
    if not world.is_main:
        return
    folder.mkdir(exist_ok=True)
    origin, score = network.backbone.origin, network.score
    inside = origin.form == "decoder"  # whether a stock class has a place for the score head
    if network.adapter:
        write_adapter(folder, network.adapter, origin, model, score if inside else None)
    else:
        model.config.pad_token_id = chat.pad if score is not None else model.config.pad_token_id
        model.save_pretrained(folder, state_dict={n: each for n, each in weights.items() if inside or n != SCORE})
    save_beside_weights(origin, chat, score, folder)


def save_beside_weights(origin: ModelSource, chat: Chat, score: Tensor | None, folder: Path) -> None:
    """The tokenizer with its chat template; and the stop tokens, or a score head that the weights do not hold."""
    chat.tokenizer.save_pretrained(folder)
    if score is None:
        stops = [chat.end_of_turn, *(token for token in chat.stop_tokens if token != chat.end_of_turn)]
        start = origin.generation_start()
        transformers.GenerationConfig(eos_token_id=stops, pad_token_id=chat.pad, **start).save_pretrained(folder)
    elif origin.form != "decoder":
        save_file({SCORE: score.detach().cpu()}, folder / SCORE_FILE)
