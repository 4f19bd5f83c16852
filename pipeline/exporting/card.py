"""An export's model card, for the Hub. It is made from the public manifest alone."""

from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.console import amount
from pipeline.exporting.provenance import PublicVerdict
from pipeline.methods import METHODS
from pipeline.outputs.card import chat_judges_of, front_matter, loading_lines
from pipeline.outputs.failure import training_done
from pipeline.outputs.judge_figure import agreement_text
from pipeline.outputs.public import whose_step
from pipeline.outputs.report import PASSED, REFUSED, UNTOLD, WAITING, Difference
from pipeline.statistics.estimates import Estimate

Json = dict[str, Any]

MODEL_MADE = {"answers": "model-written answers", "labels": "model-labelled examples"}
UNKNOWN_LICENCE = "The base model's licence applies, and could not be read from its card."
NO_TOOLS = (
    "It was trained with tools, which this folder does not hold. Send their schemas as `tools` with each request, and "
    "make the calls. The examples below have no tools."
)
GATE_RESULTS = {PASSED: "**passed**", REFUSED: "**did not pass**", WAITING: "**still awaits** votes for"}
JUDGES = {"reward": "the reward {judge}", "chat model": "a chat model", "people": "people"}


def code(name: str) -> str:
    """A name that stays text in Markdown."""
    return "`" + " ".join(name.replace("`", "'").split()) + "`"


def names(listed: list[str]) -> str:
    return ", ".join(map(code, listed))


def training_step(step: Json, lineage: Sequence[Json] = ()) -> str:
    method = METHODS[step["stage"]].method
    line = f"1. {whose_step(step, lineage)}{method.description} on {names(step['data'])}: "
    line += f"{step['examples']:,} examples, {training_done(step)}."
    if "loss" in step:
        line += f" Its loss was the function {code(step['loss'])}."
    if rewards := step.get("rewards"):
        line += f" Rewarded by {names([reward['reward'] for reward in rewards])}."
    for name, ranking in chat_judges_of(step):
        line += f" The chat model {code(name)} {ranking}."
    if teacher := step.get("teacher"):
        line += (
            f" Its teacher was {code(teacher['name'])}{', with a prompt of its own' if teacher['prompted'] else ''}."
        )
    if tools := step.get("tools"):
        line += f" It could call {names(tools)}."
    if made := step.get("model_made"):
        line += f" The data holds {' and '.join(MODEL_MADE[part] for part in made)}."
    for agreement in step.get("judge_agreement", ()):
        line += f" The judge {code(agreement['judge'])} {agreement_text(agreement)}."
    return line


def score_sentences(found: PublicVerdict, where: str) -> Iterator[str]:
    judge, passes = code(found["judge"] or ""), found["pass_at"]
    value, interval = Difference(**found["score"]).words(is_share=bool(passes))
    result = f"**{value}** of its answers are right" if passes else f"its mean score is **{value}**"
    yield f"{where}, {result} by {judge}" + (f" (95% interval {interval})." if interval else ".")
    if len(passes) > 1:
        yield f"pass@{len(passes)} is {passes[str(len(passes))]:.1%}."


def verdict_sentences(found: PublicVerdict) -> Iterator[str]:
    where = f"On {found['prompts']:,} prompts of {names(found['data'])}"
    is_decided = found["verdict"] in ("better", "worse")
    relation = f"{found['verdict']} than" if is_decided else "not distinguishable from"
    if found["verdict"] == UNTOLD:
        yield f"{where}, its quality **could not be told**, since too few answers or judgments were whole."
    elif found["kind"] == "scores":
        yield from score_sentences(found, where)
    elif found["kind"] == "reward":
        yield f"{where}, it is **{relation} chance** at predicting the vote, length aside."
        if found["balanced"]:
            yield f"Its accuracy, balanced for length, is {Estimate(**found['balanced'])}."
    elif found["win_rate"]:
        judge = JUDGES[str(found["judge_kind"])].format(judge=code(found["judge"] or ""))
        yield f"{where}, it is **{relation}** {code(found['baseline'])}, as judged by {judge}."
        yield f"Its win rate is {Estimate(**found['win_rate'])}."
        if found["length_controlled"]:
            yield f"Controlled for length, it is {Estimate(**found['length_controlled'])}."
    else:
        yield f"{where}, it was measured against {code(found['baseline'])}, with no judge's verdict."
    if found.get("length_may_explain"):
        yield "Length may explain that win."
    if found["trained_against_judge"]:
        yield "It was trained against that judge, so a win shows only that it pleases the judge."
    if found["worse_in"]:
        yield f"It got worse in {names(found['worse_in'])}."
    if found["worse_slices"]:
        yield f"It got worse in {found['worse_slices']} of the tests on parts of the prompts."
    if found.get("gaps"):
        yield f"Not counted, for want of two whole answers or of a judgment: {amount(found['gaps'], 'pair')}."
    if found.get("untold"):
        yield f"Too little counted to tell about {found['untold']} of the figures and parts of the prompts."
    if gate := found.get("gate"):
        result = GATE_RESULTS[gate["result"]]
        yield f"It {result} the gate `{gate['requirement']}`, with a margin of {gate['margin']:g}."
    yield "These figures are of the model before it was exported."


def licence_sentence(base: Json, files: list[str]) -> str:
    terms = base["licence"].get("license_name") or base["licence"].get("license")
    stated = f"The base model's licence is {code(str(terms))}." if terms else UNKNOWN_LICENCE
    return stated + (f" See {names(files)}." if files else "")


def export_card(manifest: Json, licence_files: list[str], serving: list[str]) -> str:
    base, lineage, is_reward = manifest["base"], manifest["lineage"], "offset" in manifest
    metadata = {"base_model": base["name"], "base_model_relation": "finetune"} if base["revision"] else {}
    metadata |= base["licence"]
    if datasets := sorted({name for step in lineage for name in step.get("hub_data", ())}):
        metadata["datasets"] = datasets
    tags = list(dict.fromkeys(step["stage"] for step in lineage))
    parts = [
        front_matter(metadata, "transformers", is_reward, tags),
        f"# {'A reward model' if is_reward else 'A model'} tuned from {code(base['name'])}",
        licence_sentence(base, licence_files),
    ]
    if lineage:
        parts += ["## Training", "\n".join(training_step(step, lineage) for step in lineage)]
    if "evaluation" in manifest:
        parts += ["## Evaluation", " ".join(verdict_sentences(manifest["evaluation"]))]
    lines = loading_lines(".", manifest, adapter=False, dtype='"auto"' if not is_reward else "torch.float32")
    parts += ["## Weights", " ".join(manifest["summary"]), "## Use"]
    if any(step.get("tools") for step in lineage if not whose_step(step, lineage)):
        parts.append(NO_TOOLS)
    parts += ["Run this in the model's folder, or set `path` to its name on the Hub.", f"```python\n{lines}\n```"]
    return "\n\n".join([*parts, *serving]) + "\n"
