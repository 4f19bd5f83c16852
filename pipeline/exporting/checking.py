"""What a model makes of a short conversation, computed one layer at a time, to compare an export with its source."""

from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from pipeline.data.group import assistant, user
from pipeline.distributed.world import World
from pipeline.engine.adapters import experts
from pipeline.engine.encoders import BACKBONES
from pipeline.engine.files.source import ModelSource
from pipeline.engine.loading import stored_score
from pipeline.engine.memory.placement import Placement
from pipeline.engine.model import Model
from pipeline.engine.paths import FastPath
from pipeline.exporting.lazy_model import LazyModel
from pipeline.exporting.merging import attach
from pipeline.patching import replaced
from pipeline.settings.parts import Hardware
from pipeline.tokenization.renderer import Chat
from pipeline.tokenization.rows import TokenRow

PROBE = [user("Where are my keys?"), assistant("I can't know that, but try your coat.")]
CPU = torch.device("cpu")


def by_expert(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`experts.grouped` in fp32, which widens only the experts that have tokens."""
    groups = zip(inputs.tensor_split(ends[:-1].tolist()), weights, strict=True)
    return torch.cat([rows.float() @ weight.float() for rows, weight in groups if len(rows)])


@torch.no_grad()
def probe_logits(source: ModelSource, chat: Chat, device: torch.device, scratch: Path) -> Tensor:
    """[T, V], or a reward model's scores [T]. An adapter runs beside its base, and is not merged."""
    lazy, tokens = LazyModel(source, device), chat.whole(PROBE)
    backbone = BACKBONES[source.form](lazy.model, source, World(Hardware(device="cpu")), Placement(CPU, "fp32"))
    attach(lazy, scratch)
    backbone.use(frozenset({FastPath.ADAPTER, FastPath.EXPERTS}))  # which copy no embedding and no stack
    if (score := stored_score(source, lazy.model)) is not None:
        lazy.keep(score)
        score = score.float()
    places = range(len(chat.prompt(PROBE[:1])) - 1 if source.form == "encoder-decoder" else 0, len(tokens))
    rows = [TokenRow(tokens, [at]) for at in places] if source.form == "encoder" else [TokenRow(tokens, places)]
    lazy.make_callable()
    with closing(lazy), replaced(experts, "grouped", by_expert):
        return backbone.own_logits(rows) if score is None else Model(backbone, score=score).scores(rows)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The root-mean-square difference, as a share of the logits' spread."""
    if found.shape != expected.shape:
        return torch.inf
    return float((found - expected).square().mean().sqrt() / expected.std().clamp(min=1e-6))
