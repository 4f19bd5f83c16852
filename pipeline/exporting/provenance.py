"""Where an export came from, as far as anyone may know: its published base, its training and a verdict on it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from pipeline.engine.files.architecture import loading_facts
from pipeline.engine.files.source import Files, ModelSource, local_base
from pipeline.errors import UserError
from pipeline.outputs.output import read_output
from pipeline.outputs.public import public_name, public_step

Json = dict[str, Any]


def first_base(source: ModelSource) -> tuple[Files, Json | None]:
    """The model that the first stage started from, and what an export on the way there says of it, if one does."""
    files, seen = source.base, set()
    while files.revision is None and files not in seen and (output := read_output(Path(files.name))):
        seen.add(files)
        entry = "first_base" if "first_base" in output.manifest else "base"
        base = output.manifest[entry]
        if "licence" in base:
            return files, base
        files = Files(base["name"], base["revision"], base["hash"])
        if files.revision is None:
            with suppress(UserError):  # it may have moved. A run with full weights also exports without it
                files = local_base(output, files.name, entry)
    return files, None


def licence(files: Files) -> dict[str, str]:
    """From the metadata of a model's card, in the Hub's own terms."""
    metadata = {}
    with suppress(yaml.YAMLError, ValueError):  # a local folder's README need not be a model card
        metadata = ((path := files.find_if_reachable("README.md")) and metadata_load(path)) or {}
    return {name: metadata[name] for name in ("license", "license_name", "license_link") if metadata.get(name)}


def public_base(source: ModelSource) -> Json:
    files, known = first_base(source)
    named = files.recorded
    name = named.name if named.revision else public_name(named.name)
    base = known or {"name": name, "revision": named.revision, "hash": named.hash, "licence": licence(files)}
    # Rounding the merged weights again would undo the adapter.
    return base | {"quantize": "none", "form": source.form} | source.generation_start() | loading_facts(source)


def public_history(source: ModelSource) -> Json:
    """The part of the manifest by which `align eval` and later stages treat an export as they do its run."""
    base, manifest = public_base(source), source.manifest
    hub_base = base["name"] if base["revision"] else None
    return {
        "base": base,
        "parent": {"name": public_name(source.name), "hash": source.identity},
        "lineage": [public_step(step, hub_base) for step in manifest.get("lineage", [])],
        "chosen": manifest.get("chosen", {}),
        **({"offset": manifest.get("offset", 0.0)} if source.is_classifier else {}),
    }


def public_verdict(folder: Path, source: ModelSource) -> Json:
    """Figures and names alone. A report's sentences may quote prompts, and a slice's name is a value in the data."""
    output = read_output(folder)
    if not output or output.stage != "eval":
        raise UserError(f"{folder} holds no finished evaluation. Give --evaluation the --out of `align eval`.")
    report, judged = output.results, output.manifest["identity"]["model"]
    if source.identity not in judged:
        raise UserError(f"{folder} holds no verdict on {source.name} as it is now. Evaluate it as a --model first.")
    chat, asked = source.chat(), output.manifest["settings"]
    if chat.with_defaults(asked.get("chat_template_kwargs", {}), asked.get("system_prompt")).template != chat.template:
        raise UserError(f"{folder} judged {source.name} under another system prompt or template than an export has.")
    row = report["models"][judged.index(source.identity)]
    worse = [change["name"] for change in row.get("changes", ()) if change["outcome"] == "worse"]
    verdict = {
        "kind": report["kind"],
        "verdict": row["verdict"],
        "prompts": report["prompts"],
        "data": [public_name(data["path"]) for data in report["data"]],
        "worse_in": list(map(public_name, worse)),
        "worse_slices": len(row.get("regressions", ())) - len(worse),
    }
    verdict |= {name: row.get(name) for name in ("win_rate", "length_controlled", "trained_against_judge", "balanced")}
    if report["kind"] == "comparison":
        kind, name = report["judge"]["kind"], report["judge"]["name"]
        # People are known by their store's address, and a served judge's name may hold its own.
        judge = public_name(name) if kind == "reward" else None
        verdict |= {"baseline": public_name(report["baseline"]["name"]), "judge_kind": kind, "judge": judge}
    return verdict
