"""`align runs`."""

from collections.abc import Iterator
from itertools import groupby

from pipeline.console import Json, Result, aligned, figure
from pipeline.errors import UserError
from pipeline.outputs.listing import as_text, list_runs
from pipeline.settings.data import RunsSettings

COLUMNS = {
    "steps": ("Steps", ","),
    "kept_step": ("Kept", ","),
    "held_out": ("Held out", ","),
    "loss": ("Loss", ".3f"),
    "accuracy": ("Accuracy", ".1%"),
    "win_rate": ("Win rate", ".1%"),
    "reward": ("Reward", ".3f"),
    "judge": ("Judge", ".3f"),
    "kl": ("KL", ".2f"),
    "length": ("Length", ".0f"),
    "stop_rate": ("Stops", ".0%"),
}
# Where runs differ in one of these, their losses or rewards are on different scales.
SCALES = {"beta", "loss", "length", "label_smoothing", "margin", "reward", "reward_weights"}
PROMPTS = {"data", "eval_data", "held_out", "eval_limit"}


def cell(results: Json, name: str) -> str:
    text = figure(results.get(name), COLUMNS[name][1])
    if f"{name}_low" in results:
        text += f" ({results[f'{name}_low']:.0%} to {results[f'{name}_high']:.0%})"
    return text


def table(stage: str, runs: list[Json]) -> Iterator[str]:
    settings = list(dict.fromkeys(name for run in runs for name in run["settings"]))
    results = [name for name in COLUMNS if any(name in run["results"] for run in runs)]
    rows = [
        [
            run["run"] if run["finished"] else f"{run['run']} (unfinished)",
            *(as_text(run["settings"].get(name)) for name in settings),
            *(cell(run["results"], name) for name in results),
        ]
        for run in runs
    ]
    yield from aligned([[stage, *settings, *(COLUMNS[name][0] for name in results)], *rows])
    if names := sorted(SCALES.intersection(settings)):
        yield f"The {'reward' if stage == 'ppo' else 'loss'} does not compare across {' or '.join(names)}."
    if PROMPTS.intersection(settings):
        yield "These runs may be measured on different prompts. `align eval` compares models on the same ones."


def run(settings: RunsSettings) -> Result:
    if not settings.folder.is_dir():
        raise UserError(f"{settings.folder} is not a folder. Name the one that holds your runs.")
    if not (runs := list_runs(settings.folder)):
        raise UserError(f"{settings.folder} holds no training run or comparison.")
    tables = ["\n".join(table(stage, list(alike))) for stage, alike in groupby(runs, lambda run: run["stage"])]
    return Result("\n\n".join(tables), {"runs": runs})
