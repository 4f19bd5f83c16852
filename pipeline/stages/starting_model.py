"""What can be known of a stage's starting model without its weights, and even before an earlier stage has made it."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.data.conversations import Conversations
from pipeline.engine import structure
from pipeline.engine.adapters.new_adapters import DEFAULT_RANK
from pipeline.engine.files.adapter_files import read_adapter
from pipeline.engine.files.source import ModelSource
from pipeline.engine.files.weights import empty_model
from pipeline.engine.memory.quantization import stored_format
from pipeline.errors import UserError
from pipeline.methods.method import Method
from pipeline.outputs.output import Output
from pipeline.settings.parts import Adapting
from pipeline.tokenization.renderer import Chat


class AdapterShape(NamedTuple):
    lora_rank: int
    lora_alpha: float
    dora: bool
    layers: set[str]


@dataclass(frozen=True)
class PlannedOutput(Output):
    prompts: Conversations  # those that it is sure to be trained on

    def trained_prompts(self) -> Conversations:
        return self.prompts


@dataclass(frozen=True, kw_only=True)
class PlannedModel(ModelSource):
    """The result of a stage that has yet to run. Its base's files stand in for its own."""

    chat_used: Chat
    is_reward: bool
    adapter: AdapterShape | None

    @property
    def is_classifier(self) -> bool:
        return self.is_reward

    def tokenizer(self) -> Any:
        return copy.copy(self.chat_used.tokenizer)


def planned(out: Path, start: ModelSource, prompts: Conversations, **facts: Any) -> PlannedModel:
    output = PlannedOutput(out, {}, prompts)
    return PlannedModel(str(out), start.base, start.base, output, start.trust_remote_code, **facts)


def require_trainable(source: ModelSource, method: Method) -> None:
    if not method.makes_reward:
        source.require_generator()
    empty_model(source)
    stored_format(source)
    adapter_of(source)


def adapter_of(source: ModelSource) -> AdapterShape | None:
    if isinstance(source, PlannedModel):
        return source.adapter
    if not source.has_adapter:
        return None
    stored = read_adapter(source)[0]
    return AdapterShape(stored.config.r, stored.config.lora_alpha, stored.config.use_dora, set(stored.layers))


def adapter_after(source: ModelSource, settings: Adapting) -> AdapterShape | None:
    """The shape of the adapter that a stage writes. One that it continues must keep its shape."""
    if settings.full:
        return None
    layers = set(structure.targeted(list(structure.linear_layers(empty_model(source))), settings.lora_targets))
    earlier = adapter_of(source)
    if not earlier:
        rank = settings.lora_rank or DEFAULT_RANK
        return AdapterShape(rank, settings.lora_alpha or 2 * rank, settings.dora, layers)
    continues = f"This stage continues the adapter in {source.name}"
    for name in ("lora_rank", "lora_alpha"):
        if getattr(settings, name) not in (None, getattr(earlier, name)):
            raise UserError(f"{continues}, whose {name} is {getattr(earlier, name)}. Drop {name}.")
    if settings.dora and not earlier.dora:
        raise UserError(f"{continues}, which is not DoRA. Drop dora, or start from an export of it.")
    if settings.lora_targets and layers != earlier.layers:
        raise UserError(f"{continues}, which has other targets. Drop lora_targets, or start from an export of it.")
    return earlier
