"""What a training stage checks and reads before it loads any weights. A recipe does the same before it starts."""

import numpy as np

from pipeline.console import say
from pipeline.data.conversations import Conversations
from pipeline.data.uses import Purpose
from pipeline.engine import structure
from pipeline.engine.files.adapter_files import read_adapter
from pipeline.engine.files.source import ModelSource
from pipeline.engine.files.weights import empty_model
from pipeline.engine.memory.quantization import stored_format
from pipeline.errors import UserError
from pipeline.running.inputs import Data
from pipeline.settings.parts import Responding, new_tokens
from pipeline.settings.training import TrainingSettings
from pipeline.tokenization.corpus import Corpus
from pipeline.tokenization.renderer import Chat
from pipeline.training.algorithm import Needs
from pipeline.training.metrics import require_trackers

KEYS = 2**63
ALL_HELD_OUT = "Every prompt is held out, so there is nothing to train on."
TEXT_PIECE = 512  # tokens


def target_layers(source: ModelSource, targets: list[str]) -> list[str]:
    return structure.targeted(list(structure.linear_layers(empty_model(source))), targets)


def require_trainable(source: ModelSource, stage: Purpose) -> None:
    """All that can be known of a model without reading its weights."""
    if stage != "reward":
        source.require_generator()
    empty_model(source)
    stored_format(source)
    if source.has_adapter:
        read_adapter(source)


def check_model(settings: TrainingSettings, source: ModelSource) -> None:
    require_trackers(settings.trackers)
    require_trainable(source, settings.stage)
    layers = target_layers(source, settings.lora_targets) if settings.lora_targets else None
    if not source.has_adapter:
        return
    config, continues = source.adapter_config, f"This stage continues the adapter in {source.name}"
    for name, stored in (("lora_rank", config.get("r")), ("lora_alpha", config.get("lora_alpha"))):
        if getattr(settings, name) not in (None, stored):
            raise UserError(f"{continues}, whose {name} is {stored}. Drop {name}.")
    if settings.dora and not config.get("use_dora"):
        raise UserError(f"{continues}, which is not DoRA. Drop dora, or start from an export of it.")
    if layers and set(layers) != set(read_adapter(source)[0].layers):
        raise UserError(f"{continues}, which has other targets. Drop lora_targets, or start from an export of it.")


def split(
    settings: TrainingSettings,
    needs: Needs,
    chat: Chat,
    limit: int,
    data: Data,
    eval_data: Data,
    seen: Conversations,
    from_format_1: bool = False,
) -> tuple[Corpus, Corpus]:
    """Training and held-out examples. A prompt that an earlier stage has `seen` is never counted as held out.

    A run that resumes `from_format_1` was split by first questions alone, and has trained on all but those.
    """
    if isinstance(settings, Responding):
        reserved = new_tokens(settings, limit)  # this also refuses a limit that leaves no room for a prompt
        limit -= reserved if needs.responses else 0
    corpus = data.corpus(settings.stage, chat, limit, settings)
    if eval_data.sources:
        held_out = eval_data.corpus(settings.stage, chat, limit, settings)
        held_out = held_out.select(~held_out.trained_on(seen))
        train = corpus.select(~corpus.conversations.within(held_out.conversations))
    else:
        is_held_out = held_out_share(corpus, settings.held_out, seen, from_format_1)
        train, held_out = corpus.select(~is_held_out), corpus.select(is_held_out)
    if not len(train):
        remedy = "Give --eval-data other prompts than --data" if eval_data.sources else "Add data, or pass --held-out 0"
        raise UserError(f"{ALL_HELD_OUT} {remedy}.")
    return train, held_out


def held_out_share(corpus: Corpus, share: float, seen: Conversations, by_openings: bool = False) -> np.ndarray:
    """Whether each example is held out."""
    keys = corpus.conversations.openings if by_openings else corpus.keys
    seen_keys = corpus.keys[corpus.trained_on(seen)]
    return np.asarray((keys < int(share * KEYS)) & ~np.isin(corpus.keys, seen_keys))


def text_corpus(name: str, data: Data, chat: Chat, limit: int, settings: TrainingSettings, held_out: Corpus) -> Corpus:
    text = data.corpus("text", chat, min(limit, TEXT_PIECE), settings)
    if not (unseen := text.select(~text.conversations.within(held_out.conversations))):
        raise UserError(f"--{name.replace('_', '-')} holds only held-out prompts. Give it other text.")
    say(f"Mixing in {len(unseen):,} pieces of text. {text.stats.summary()}")
    return unseen
