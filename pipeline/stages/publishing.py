"""A trained model becomes an output folder: the run's result, or a snapshot on the way."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pipeline.engine.files.architecture import loading_facts
from pipeline.engine.files.saving import beyond_lora, save
from pipeline.engine.files.source import ModelSource
from pipeline.errors import UserError, first_line
from pipeline.outputs.card import model_card
from pipeline.outputs.changes import PROGRESS
from pipeline.outputs.output import MANIFEST, Output, read_output, write_prompts
from pipeline.outputs.public import distinct_steps
from pipeline.outputs.snapshots import SNAPSHOTS, place_snapshot, snapshots_in
from pipeline.outputs.workspace import DRAFT, Workspace, flush, write_json
from pipeline.settings.parsing import Settings
from pipeline.training.algorithm import Algorithm, Findings
from pipeline.training.curves import draw_curves
from pipeline.training.job import Job
from pipeline.training.watching import Watch


def provenance(settings: Settings, source: ModelSource, quantize: str) -> dict[str, Any]:
    """How every model's manifest begins."""
    files = source.base.recorded
    base: dict[str, Any] = {"name": files.name, "revision": files.revision, "hash": files.hash}
    base |= {"quantize": quantize, "form": source.form}
    earlier = None if files.revision else read_output(Path(files.name))  # a run with full weights, which may be deleted
    first = {"first_base": earlier.manifest.get("first_base", earlier.manifest["base"])} if earlier else {}
    return first | {
        "settings": settings.model_dump(mode="json"),
        "base": base | source.generation_start() | loading_facts(source),
        "parent": {"name": source.name, "hash": source.identity},
        "inherited_limits": source.limits,
    }


@dataclass(frozen=True)
class Publisher:
    job: Job
    workspace: Workspace

    def write_prompts(self, algorithm: Algorithm, into: Path, steps: int) -> None:
        job = self.job
        visited = job.data.train.select(job.schedule.visited(steps, algorithm.state.spares))
        # A later stage may have another system prompt, or none.
        learnt = [visited.conversations, visited.spelt_out, visited.bare()[1]]
        write_prompts(into, sum([*learnt, *(text.conversations for text in job.data.texts.values())], job.data.seen))

    def save_prompts(self, algorithm: Algorithm, steps: int) -> None:
        """With --resume the data may change, and what it held before could not be found out then."""
        (draft := self.job.folder / PROGRESS / "draft").mkdir(parents=True, exist_ok=True)
        self.write_prompts(algorithm, draft, steps)
        for path in list(draft.iterdir()):
            flush(path)
            path.replace(draft.parent / path.name)

    def write_model(self, algorithm: Algorithm, draft: Path, place: Path, details: dict[str, Any]) -> None:
        """Every process calls this. `place` is where the draft will stand."""
        job, settings = self.job, self.job.settings
        try:
            save(algorithm.models[0], job.chat, draft)
        except SafetensorError as error:
            raise UserError(f"The model could not be saved: {first_line(error)}. Free some space and repeat.") from None

        def beside() -> None:
            self.write_prompts(algorithm, draft, details["results"]["steps"])
            extras = beyond_lora(algorithm.models[0])
            card = model_card(settings.method.name, place.resolve(), details, not settings.full, extras)
            (draft / "README.md").write_text(card, encoding="utf-8")

        job.world.once(beside)

    def snapshot(self, algorithm: Algorithm, watch: Watch) -> None:
        draft, place = self.job.folder / PROGRESS / "snapshot", self.job.settings.out / SNAPSHOTS / f"step-{watch.step}"
        summary = [f"A snapshot after step {watch.step}."]
        if watch.unhealthy:
            summary.append(f"It is unhealthy: {watch.unhealthy}.")
        details = self.describe(place, watch.step, Findings(watch.figures, summary, offset=algorithm.offset()))

        def prepare() -> None:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)

        def finish() -> None:
            write_json(draft / MANIFEST, self.workspace.manifest(draft, details | {"snapshot": watch.step}))
            place_snapshot(draft, self.job.folder, watch.step)

        self.job.world.once(prepare)
        self.write_model(algorithm, draft, place, details)
        self.job.world.once(finish)

    def result(self, algorithm: Algorithm, steps: int, findings: Findings) -> Output:
        job, draft = self.job, self.job.folder / DRAFT
        details = self.describe(job.settings.out, steps, findings)
        self.write_model(algorithm, draft, job.settings.out, details)

        def finish() -> Output:
            shutil.copyfile(job.data.train.skipped, draft / "skipped.jsonl")
            if findings.samples:
                (draft / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in findings.samples))
            if steps:
                draw_curves(self.job.folder, findings.results.get("kept_step"))
            return self.workspace.finish(details | {"snapshots": sorted(snapshots_in(self.job.folder))})

        return job.world.once(finish)

    def describe(self, place: Path, steps: int, findings: Findings) -> dict[str, Any]:
        """The stage's part of its manifest."""
        job, data = self.job, self.job.inputs.data["data"]
        settings, source, reward = job.settings, job.source, job.inputs.reward
        entry = {
            "stage": settings.method.name,
            "out": str(place.resolve()),
            "model": source.name,
            "data": [described["path"] for described in data.described()],
            "examples": len(job.data.train),
            "steps": steps,
            "summary": list(findings.summary),
        }
        entry |= {name: findings.results[name] for name in ("kept_step", "failure") if name in findings.results}
        if hub_data := data.hub_names():
            entry["hub_data"] = hub_data
        if model_made := data.model_made(job.data.train.stats):
            entry["model_made"] = model_made
        if labellers := data.labelling_models():
            entry["labelled_by"] = labellers
        if data.judge_agreements:
            entry["judge_agreement"] = data.judge_agreements
        if "loss" in job.inputs.functions:
            entry["loss"] = settings.model_dump(mode="json")["loss"]
        if job.inputs.teacher:
            entry["teacher"] = job.inputs.teacher.described(source)
        if (toolbox := job.inputs.toolbox) and toolbox.names:
            entry["tools"] = toolbox.names
        if reward:
            entry |= {"reward": reward.name, "reward_hash": reward.identity, "rewards": reward.described()}
        lineage = [*(step for parent in job.inputs.parents for step in parent.manifest.get("lineage", [])), entry]
        quantize = "none" if settings.full else source.quantization(settings.quantize)
        opening = provenance(settings, source, quantize)
        chosen = job.choices.made if steps else {}
        return opening | {
            "settings": {name: chosen.get(name, value) for name, value in opening["settings"].items()},
            "chosen": chosen,
            "data": data.described(),
            "eval_data": job.inputs.data["eval_data"].described(),
            "rows": job.data.train.stats.to_json(),
            "lineage": distinct_steps(lineage),
            "results": {"steps": steps, "examples": len(job.data.train), "held_out": len(job.data.held_out)}
            | findings.results,
            "summary": list(findings.summary),
            **({} if findings.offset is None else {"offset": findings.offset}),
        }
