"""`align export`: one folder of merged weights, reloaded with plain transformers and checked against the adapter."""

import gc
import os
from typing import Any

import torch
import transformers
from torch import Tensor

from pipeline.data.group import assistant, user
from pipeline.distributed.world import DTYPES, World
from pipeline.engine.adapter_files import SCORE, read_adapter
from pipeline.engine.adapters import attach_for_merging, merge_within
from pipeline.engine.architecture import loading_facts
from pipeline.engine.libraries import progress_bars_on_a_terminal, without_messages
from pipeline.engine.loading import ModelLoader, stored_score
from pipeline.engine.packed_experts import unpack_for_good
from pipeline.engine.saving import save_beside_weights
from pipeline.engine.source import Files, ModelSource, locate
from pipeline.engine.weights import load_model
from pipeline.errors import UserError
from pipeline.outputs.card import model_card
from pipeline.outputs.identity import as_recorded
from pipeline.outputs.output import Output, trained_prompts, write_prompts
from pipeline.outputs.workspace import DRAFT, Workspace, stored_records
from pipeline.settings.inference import ExportSettings
from pipeline.settings.parts import Hardware
from pipeline.tokenization.renderer import Chat
from pipeline.tokenization.rows import TokenRow
from pipeline.training.inputs import claimed, provenance

PROBE = [user("Where are my keys?"), assistant("I can't know that, but try your coat.")]
# The error allowed, as a share of the logits' spread.
TOLERANCE = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.15}


@torch.no_grad()
def logits(source: ModelSource, chat: Chat, hardware: Hardware) -> Tensor:
    """On the probe, by transformers and PEFT alone: [T, V], or a reward model's scores [T]."""
    model, tokens = ModelLoader(hardware, World(hardware)).load_frozen(source), chat.whole(PROBE)
    places = range(len(chat.prompt(PROBE[:1])) - 1 if source.form == "encoder-decoder" else 0, len(tokens))
    rows = [TokenRow(tokens, [at]) for at in places] if source.form == "encoder" else [TokenRow(tokens, places)]
    if source.is_classifier:
        return model.scores(rows).cpu()
    with model.backbone.running(model.adapter):
        return model.backbone.own_logits(rows).cpu()


@torch.no_grad()
def merged(source: ModelSource, chat: Chat, world: World) -> Any:
    """A QLoRA adapter was trained on its base's rounded weights, so it is merged into those, dequantised."""
    quantize = source.quantization("auto")
    model = load_model(source, world.device, source.is_classifier, torch.float32, quantize)
    if quantize != "none":
        with without_messages(transformers.logging.get_logger(), "are dequantized in"):
            model = model.dequantize()
        unpack_for_good(model)
        model.cpu()
    if source.has_adapter:
        adapter, score = read_adapter(source)
        attach_for_merging(model, adapter, source.name)
        merge_within(model)
        if score is not None and hasattr(model, "score"):
            model.get_parameter(SCORE).copy_(score)
    if source.is_classifier:
        model.config.get_text_config().pad_token_id = chat.pad
    return model


def run(settings: ExportSettings) -> Output:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("align export runs as one process. Start it without a launcher.")
    source = locate(settings.model, settings.trust_remote_code)
    if source.form != "decoder" and not source.score_file:
        source.require_generator()
    quantize, chat = source.quantization("auto"), source.chat()
    on_gpu = quantize != "none" and torch.cuda.is_available()
    hardware = Hardware(device=settings.device if on_gpu else "cpu", precision="fp32")
    settings, record = as_recorded("export", settings, {"model": source.identity}, stored_records(settings.out))
    world, workspace = World(hardware), Workspace(settings.out, record, settings.overwrite)
    with claimed(workspace, [source], world) as folder:
        if isinstance(folder, Output):
            return folder
        draft, expected = folder / DRAFT, logits(source, chat, hardware)
        gc.collect()  # the first copy is in a reference cycle, and a second is about to be loaded
        model = merged(source, chat, world)
        for weight in model.state_dict(keep_vars=True).values():
            weight.data = weight.data.to(DTYPES[settings.dtype]) if weight.is_floating_point() else weight.data
        with progress_bars_on_a_terminal():
            model.save_pretrained(draft)
        save_beside_weights(source, chat, stored_score(source, model), draft)
        del model
        files = Files(str(draft), None, "")
        reloaded = ModelSource(settings.model, files, files, trust_remote_code=source.trust_remote_code)
        difference = logits(reloaded, chat, Hardware(device="cpu", precision="fp32")) - expected
        error = float(difference.square().mean().sqrt() / expected.std().clamp(min=1e-6))
        if not error <= TOLERANCE[settings.dtype]:
            remedy = "Use --dtype fp32." if settings.dtype != "fp32" else "Use the adapter as its model card shows."
            raise UserError(
                f"The merged model's logits are off by {error:.1%} of their spread, so it is not kept. {remedy}"
            )
        details = provenance(settings, source, "none")  # rounding the merged weights would undo the adapter
        details["base"] |= loading_facts(source)
        details |= {
            "lineage": source.manifest.get("lineage", []),
            "chosen": source.manifest.get("chosen", {}),
            "results": {"error": error},
            "summary": [f"Reloaded with plain transformers, its logits are off by {error:.1e} of their spread."],
            **({"offset": source.manifest.get("offset", 0.0)} if source.is_classifier else {}),
        }
        if quantize != "none":
            details["summary"].insert(
                0, f"The adapter is merged into the {quantize} base that it was trained on, dequantised."
            )
        write_prompts(draft, trained_prompts([source.output]))
        (draft / "README.md").write_text(model_card("export", settings.out.resolve(), details, False), encoding="utf-8")
        return workspace.finish(details)
