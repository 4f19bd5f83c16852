"""`align export`: one folder of merged weights, reloaded with plain transformers and checked against the adapter."""

import gc
import os
from typing import Any

import torch
from torch import Tensor

from pipeline.data.group import assistant, user
from pipeline.distributed.world import DTYPES, World
from pipeline.engine.adapters import SCORE, read_adapter
from pipeline.engine.layouts import TokenRow
from pipeline.engine.loading import ModelLoader, save_beside_weights, stored_score
from pipeline.engine.source import Files, ModelSource, locate
from pipeline.engine.weights import load_model
from pipeline.errors import UserError
from pipeline.outputs.card import model_card
from pipeline.outputs.output import Output, write_prompts
from pipeline.outputs.workspace import DRAFT, Workspace
from pipeline.settings.inference import ExportSettings
from pipeline.settings.parts import Hardware
from pipeline.tokenization.renderer import Chat
from pipeline.training.inputs import claimed, identity, provenance

PROBE = [user("Where are my keys?"), assistant("I can't know that, but try your coat.")]
# The error allowed, as a share of the logits' spread.
TOLERANCE = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.15}


@torch.no_grad()
def logits(origin: ModelSource, chat: Chat, world: World) -> Tensor:
    """On the probe, by the model's own layers: [T, V], or a reward model's scores [T]."""
    network, tokens = ModelLoader(Hardware(layout="plain"), world).frozen(origin), chat.whole(PROBE)
    places = range(len(chat.prompt(PROBE[:1])) - 1 if origin.form == "encoder-decoder" else 0, len(tokens))
    rows = [TokenRow(tokens, [at]) for at in places] if origin.form == "encoder" else [TokenRow(tokens, places)]
    if origin.is_classifier:
        return network.scores(rows).cpu()
    with network.active() as backbone:
        return backbone.own_logits(rows).cpu()


@torch.no_grad()
def merged(origin: ModelSource, chat: Chat, world: World) -> Any:
    """An adapter learnt its base's rounding too, so after QLoRA it is merged into the dequantised weights."""
    quantize = origin.quantization("auto")
    model = load_model(origin, world.device, origin.is_classifier, torch.float32, quantize)
    if quantize != "none":
        model = model.dequantize()
    if origin.has_adapter:
        adapter, score = read_adapter(origin)
        adapter.merge_into(model)
        if score is not None:
            model.get_parameter(SCORE).copy_(score)
    model.config.pad_token_id = chat.pad if origin.is_classifier else model.config.pad_token_id
    return model


def run(settings: ExportSettings) -> Output:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("align export runs as one process. Start it without a launcher.")
    origin = locate(settings.model, settings.trust_remote_code)
    if origin.form != "decoder" and not origin.score_file:
        origin.require_generator()
    quantize, chat = origin.quantization("auto"), origin.chat()
    world = World(Hardware(device="cpu" if quantize == "none" else settings.device, precision="fp32"))
    workspace = Workspace(settings.out, identity("export", settings, model=origin.identity), settings.overwrite)
    with claimed(workspace, [origin], world) as folder:
        if isinstance(folder, Output):
            return folder
        draft, expected = folder / DRAFT, logits(origin, chat, world)
        gc.collect()  # hooks hold the first copy in a cycle, and a second is about to be loaded
        model = merged(origin, chat, world).to(DTYPES[settings.dtype])
        model.save_pretrained(draft)
        save_beside_weights(origin, chat, stored_score(origin, model), draft)
        del model
        files = Files(str(draft), None, "")
        reloaded = ModelSource(settings.model, files, files, trust_remote_code=origin.trust_remote_code)
        difference = logits(reloaded, chat, World(Hardware(device="cpu", precision="fp32"))) - expected
        error = float(difference.square().mean().sqrt() / expected.std().clamp(min=1e-6))
        if not error <= TOLERANCE[settings.dtype]:
            remedy = "Use --dtype fp32." if settings.dtype != "fp32" else "Use the adapter as its model card shows."
            raise UserError(
                f"The merged model's logits are off by {error:.1%} of their spread, so it is not kept. {remedy}"
            )
        details = provenance(settings, origin, "none")  # rounding the merged weights would undo the adapter
        details |= {
            "lineage": origin.manifest.get("lineage", []),
            "results": {"error": error},
            "summary": [f"Reloaded with plain transformers, its logits are off by {error:.1e} of their spread."],
            **({"offset": origin.manifest.get("offset", 0.0)} if origin.is_classifier else {}),
        }
        if quantize != "none":
            details["summary"].insert(
                0, f"The adapter is merged into the {quantize} base that it was trained on, dequantised."
            )
        write_prompts(draft, origin.trained_prompts())
        (draft / "README.md").write_text(model_card("export", settings.out.resolve(), details, False), encoding="utf-8")
        return workspace.finish(details)
