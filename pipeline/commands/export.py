"""`align export`: one folder of merged weights, checked against the adapter, and ready to serve and to publish."""

import os
from typing import Any

from pipeline.distributed.world import World
from pipeline.engine.files.source import locate
from pipeline.errors import UserError
from pipeline.exporting.folder import ExportFolder
from pipeline.exporting.provenance import public_history, public_verdict
from pipeline.hashing import digest
from pipeline.outputs.output import Output
from pipeline.outputs.workspace import DRAFT
from pipeline.running.claiming import open_run
from pipeline.settings.inference import ExportSettings
from pipeline.settings.parts import Hardware


def run(settings: ExportSettings) -> Output:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("align export runs as one process. Start it without a launcher.")
    source = locate(settings.model, settings.trust_remote_code)
    if source.form != "decoder" and not source.score_file:
        source.require_generator()
    chat, verdict = source.chat(), settings.evaluation and public_verdict(settings.evaluation, source)
    hashes = {"model": source.identity, "evaluation": verdict and digest(verdict)}
    world = World(Hardware(device=settings.device if source.quantization("auto") != "none" else "cpu"))
    with open_run("export", settings, world, hashes=hashes, models=[source]) as run:
        if run.finished:
            return run.finished
        settings = run.settings
        details: dict[str, Any] = public_history(source) | ({"evaluation": verdict} if verdict else {})
        export = ExportFolder(source, chat, run.folder / DRAFT, world.device)
        written = export.write_model(settings.dtype)
        details |= {
            "settings": settings.model_dump(include={"dtype", "trust_remote_code"}),
            "results": vars(written),
            "summary": export.summary(written),
        }
        details["summary"] += export.write_documents(details)
        return run.workspace.finish(details)
