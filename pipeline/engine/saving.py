"""A trained model as an ordinary Hugging Face folder."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from pipeline.distributed.sharding import whole
from pipeline.engine.adapter_files import SCORE, write_adapter
from pipeline.engine.libraries import progress_bars_on_a_terminal
from pipeline.engine.model import Model
from pipeline.engine.paths import STOCK
from pipeline.engine.source import SCORE_FILE, ModelSource
from pipeline.tokenization.renderer import Chat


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
    score = model.score if source.form == "decoder" else None  # only there has a stock class a place for it
    if model.adapter:
        stored = model.adapter.stored
        write_adapter(
            folder, stored if score is None else stored.without_module(backbone.adapters.head_name), source, score
        )
    else:
        if model.score is not None:
            backbone.model.config.pad_token_id = chat.pad
        if score is None:
            weights.pop(SCORE, None)
        with backbone.using(STOCK), progress_bars_on_a_terminal():
            backbone.model.save_pretrained(folder, state_dict=weights)
    save_beside_weights(source, chat, model.score, folder)


def save_beside_weights(source: ModelSource, chat: Chat, score: Tensor | None, folder: Path) -> None:
    """The tokenizer with its chat template; and the stop tokens, or a score head that the weights do not hold."""
    chat.tokenizer.save_pretrained(folder)
    if score is None:
        stops = [chat.end_of_turn, *(token for token in chat.stop_tokens if token != chat.end_of_turn)]
        start = source.generation_start()
        transformers.GenerationConfig(eos_token_id=stops, pad_token_id=chat.pad, **start).save_pretrained(folder)
    elif source.form != "decoder":
        save_file({SCORE: score.detach().cpu()}, folder / SCORE_FILE)
