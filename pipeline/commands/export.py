"""`align export`: one folder of merged weights, checked against the adapter, and ready to serve and to publish."""

import os
from typing import Any

from pipeline.distributed.world import World
from pipeline.engine.files.source import locate
from pipeline.errors import UserError
from pipeline.exporting.folder import ExportFolder
from pipeline.exporting.provenance import public_history, public_verdict
from pipeline.hashing import digest
from pipeline.outputs.identity import as_recorded
from pipeline.outputs.output import Output
from pipeline.outputs.workspace import DRAFT, Workspace, stored_records
from pipeline.running.inputs import claimed
from pipeline.settings.inference import ExportSettings
from pipeline.settings.parts import Hardware


def run(settings: ExportSettings) -> Output:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("align export runs as one process. Start it without a launcher.")
    source = locate(settings.model, settings.trust_remote_code)
    if source.form != "decoder" and not source.score_file:
        source.require_generator()
    chat, verdict = source.chat(), settings.evaluation and public_verdict(settings.evaluation, source)
    inputs = {"model": source.identity, "evaluation": verdict and digest(verdict)}
    settings, record = as_recorded("export", settings, inputs, stored_records(settings.out))
    world = World(Hardware(device=settings.device if source.quantization("auto") != "none" else "cpu"))
    workspace = Workspace(settings.out, record, settings.overwrite)
    with claimed(workspace, [source], world) as folder:
        if isinstance(folder, Output):
            return folder
        details: dict[str, Any] = public_history(source) | ({"evaluation": verdict} if verdict else {})
        export = ExportFolder(source, chat, folder / DRAFT, world.device)
        written = export.write_model(settings.dtype)
        details |= {
            "settings": settings.model_dump(include={"dtype", "trust_remote_code"}),
            "results": vars(written),
            "summary": export.summary(written),
        }
        details["summary"] += export.write_documents(details)
        return workspace.finish(details)
