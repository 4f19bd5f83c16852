"""Networks from their origins, on as few backbones as possible, and back to disk."""

from dataclasses import replace
from pathlib import Path

import torch
import transformers
from torch import Tensor
from torch.distributed.tensor import DTensor

from pipeline.console import say
from pipeline.errors import UserError
from pipeline.models.adapter import DOWN, adaptable, new_adapter, read_adapter, with_untrained_rows, write_adapter
from pipeline.models.backbone import Backbone
from pipeline.models.chat import Chat
from pipeline.models.network import Network
from pipeline.models.origin import Origin
from pipeline.models.world import World
from pipeline.settings.parts import Hardware
from pipeline.settings.training import TrainingSettings

DEFAULT_RANK = 16


class Loader:
    def __init__(self, hardware: Hardware, world: World) -> None:
        self.hardware, self.world = hardware, world
        self.backbones: dict[tuple[str, str], Backbone] = {}
        self.networks: dict[str, Network] = {}

    def key(self, origin: Origin) -> tuple[str, str]:
        return origin.base.hash, origin.quantization(self.hardware.quantize)

    def frozen(self, origin: Origin) -> Network:
        """The model as it is. Adapters on one base share a backbone."""
        if origin.identity not in self.networks:
            self.networks[origin.identity] = self.load(origin)
        return self.networks[origin.identity]

    def load(self, origin: Origin) -> Network:
        key = self.key(origin)
        if key not in self.backbones:
            classifier = origin.is_classifier and not origin.has_adapter
            backbone = self.backbones[key] = Backbone(origin, self.hardware, self.world, classifier=classifier)
            self.describe(backbone)
        backbone = self.backbones[key]
        if not origin.has_adapter:
            return Network(
                backbone, score=self.score_head(backbone.model.score.weight if origin.is_classifier else None)
            )
        adapter, score = read_adapter(origin)
        layers = adaptable(backbone.model)
        if stray := [name for name in adapter.weights if name.endswith(DOWN) and name.removesuffix(DOWN) not in layers]:
            raise UserError(f"{origin.name} adapts {stray[0]}, which is not a linear layer of its base's body.")
        return Network(backbone, adapter.copy(self.world.device), self.score_head(score))

    def whole(self, origin: Origin, classifier: bool = False) -> Network:
        """A private fp32 copy with the adapter merged in."""
        backbone = Backbone(origin, self.hardware, self.world, full=True, classifier=classifier)
        if not origin.is_classifier:
            return Network(backbone)
        score = read_adapter(origin)[1] if origin.has_adapter else backbone.model.score.weight
        return Network(backbone, score=self.score_head(score))

    def reference(self, origin: Origin, settings: TrainingSettings) -> Network:
        """Computes exactly what `trainable` does before its first step."""
        return self.whole(origin) if settings.full else self.frozen(origin)

    def trainable(self, origin: Origin, settings: TrainingSettings, chat: Chat, scorer: bool = False) -> Network:
        """A copy that continues from the origin. A new score head starts at zero."""
        if settings.full:
            network = self.whole(origin, classifier=scorer)
            self.describe(network.backbone)
        else:
            network = self.frozen(origin)
            model, rank = network.backbone.model, settings.lora_rank or DEFAULT_RANK
            adapter = network.adapter or new_adapter(model, rank, settings.lora_alpha or 2 * rank, settings.seed)
            network = replace(
                network, adapter=with_untrained_rows(adapter, model, chat.markers).copy(self.world.device)
            )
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
            f"{world.size} {'sharded ' * world.sharded}{world.device.type} processes"
            if world.size > 1
            else world.device
        )
        bits = f" over {backbone.quantize} weights" * (backbone.quantize != "none")
        say(f"Loaded {backbone.origin.base.name} on {place} in {world.precision}{bits}. Layout: {backbone.layout}.")


def unsharded(tensor: Tensor, keep: bool = True) -> Tensor:
    """The whole of a tensor, on the CPU. Every process must ask for a sharded one together, but need not keep it."""
    whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()
    return whole.cpu() if keep else torch.empty(0)


def save(network: Network, chat: Chat, folder: Path) -> None:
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
    if network.adapter:
        write_adapter(folder, network.adapter, network.backbone.origin.base, model, network.score)
    else:
        model.config.pad_token_id = chat.pad if network.score is not None else model.config.pad_token_id
        model.save_pretrained(folder, state_dict=weights)
    save_text_side(chat, folder, generates=network.score is None)


def save_text_side(chat: Chat, folder: Path, generates: bool) -> None:
    """The tokenizer with its chat template, and the stop tokens."""
    chat.tokenizer.save_pretrained(folder)
    if generates:
        stops = [chat.end_of_turn, *(token for token in chat.stop_tokens if token != chat.end_of_turn)]
        transformers.GenerationConfig(eos_token_id=stops, pad_token_id=chat.pad).save_pretrained(folder)
