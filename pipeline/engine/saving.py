"""A trained model as an ordinary Hugging Face folder."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from pipeline.distributed.sharding import whole
from pipeline.engine import structure
from pipeline.engine.adapter_files import SCORE, write_adapter
from pipeline.engine.architecture import has_stock_classifier
from pipeline.engine.libraries import progress_bars_on_a_terminal
from pipeline.engine.model import Model
from pipeline.engine.paths import STOCK
from pipeline.engine.source import SCORE_FILE, ModelSource
from pipeline.tokenization.renderer import Chat

PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)


def gathered_weights(model: Model) -> dict[str, Tensor]:
    """All weights, on the main process's CPU. Every process calls this, and the others keep none."""
    tensors = model.backbone.model.state_dict(keep_vars=True) | model.parameters()
    copies = {}
    for tensor in dict.fromkeys(tensors.values()):  # tied weights stay one tensor
        gathered = whole(tensor).detach()
        copies[tensor] = gathered.cpu() if model.backbone.world.is_main else torch.empty(0)
    return {name: copies[tensor] for name, tensor in tensors.items()}


def save(model: Model, chat: Chat, folder: Path) -> None:
    """Every process calls this, and the main one writes."""
    backbone, source = model.backbone, model.backbone.source
    weights = {} if model.adapter else gathered_weights(model)
    if not backbone.world.is_main:
        return
    folder.mkdir(exist_ok=True)
    score = model.score if model.score is not None and has_stock_classifier(source) else None
    if model.adapter:
        stored = model.adapter.stored
        write_adapter(
            folder, stored if score is None else stored.without_module(backbone.adapters.head_name), source, score
        )
    else:
        if model.score is not None:
            backbone.config.pad_token_id = chat.pad
        if score is None:
            weights.pop(SCORE, None)
        with backbone.using(STOCK), progress_bars_on_a_terminal():
            backbone.model.save_pretrained(folder, state_dict=weights)
    save_beside_weights(source, chat, model.score, folder)


def save_beside_weights(source: ModelSource, chat: Chat, score: Tensor | None, folder: Path) -> None:
    """The tokenizer with its chat template; and the stop tokens, or a score head that the weights do not hold."""
    chat.tokenizer.save_pretrained(folder)
    copy_processor(source, folder)
    if score is None:
        stops = [chat.end_of_turn, *(token for token in chat.stop_tokens if token != chat.end_of_turn)]
        start = source.generation_start()
        transformers.GenerationConfig(eos_token_id=stops, pad_token_id=chat.pad, **start).save_pretrained(folder)
    elif not has_stock_classifier(source):
        save_file({SCORE: score.detach().cpu().contiguous()}, folder / SCORE_FILE)


def copy_processor(source: ModelSource, folder: Path) -> None:
    """What prepares images and sound for a tower. Loading it would need libraries that text does not."""
    for name in PROCESSOR_FILES if structure.has_tower(source.config) else ():
        if path := source.own.find(name) or source.base.find(name):
            settings = json.loads(path.read_bytes())
            settings.pop("chat_template", None)  # it would win over the one that was trained with
            (folder / name).write_text(json.dumps(settings, indent=2) + "\n")
