"""A report's figures, in words."""

from collections.abc import Sequence
from typing import Any

from pipeline.reports.statistics import Estimate

Json = dict[str, Any]
FIGURES = {
    "reward": ("Judge's mean score", ".3f"),
    "kl": ("KL from the baseline (nats)", ".2f"),
    "length": ("Length (tokens)", ".1f"),
    "stop_rate": ("Stop rate", ".0%"),
    "repetition": ("Repetition", ".1%"),
    "perplexity": ("Perplexity", ",.2f"),
}


def outcome(estimate: Json | None, draw: float = 0.5) -> str:
    if estimate and estimate["low"] > draw:
        return "better"
    return "worse" if estimate and estimate["high"] < draw else "not distinguishable"


def verdict(model: Json, baseline: Json) -> Json:
    result, controlled = outcome(model["win_rate"]), model["length_controlled"]
    name, other, rate = model["name"], baseline["name"], Estimate(**model["win_rate"])
    headline = f"{name} is {result} than {other}."
    if result == "not distinguishable":
        headline = f"{name} is not distinguishable from {other} at this sample size."
    notes = [f"Its win rate on {rate.count:,} prompts is {rate}."]
    if not controlled:
        notes.append("Its answers are always longer or always shorter, so length cannot be ruled out as the cause.")
    elif outcome(controlled) == result:
        notes.append(f"Controlled for length it is {Estimate(**controlled)}.")
    elif outcome(controlled) == "not distinguishable":
        notes.append(f"Controlled for length it is {Estimate(**controlled)}, so length may explain the difference.")
    else:
        notes.append(f"Controlled for length it is {outcome(controlled)}: {Estimate(**controlled)}.")
    if model["trained_against_judge"]:
        notes.append(
            "The judge is the reward that it was trained against, so a win shows only that it pleases that reward."
        )
    if model["unjudged"]:
        notes.append(f"{model['unjudged']:,} more prompts have no judgment, and are not counted.")
    return {"verdict": result, "headline": headline, "notes": notes}


def reward_verdict(model: Json) -> Json:
    result, lead = outcome(model["over_length"], draw=0), model["over_length"]
    relation = (
        "is not distinguishable at this sample size from" if result == "not distinguishable" else f"is {result} than"
    )
    notes = [
        f"Its accuracy on {lead['count']:,} prompts is {Estimate(**model['accuracy'])}.",
        f"Length alone gets {model['longer_wins']['value']:.1%}. The paired difference is {100 * lead['value']:+.1f} "
        f"points (95% interval {100 * lead['low']:+.1f} to {100 * lead['high']:+.1f}).",
    ]
    if model["shorter_won"]:
        notes.append(f"Where the shorter reply won, it gets {Estimate(**model['shorter_won'])}.")
    if model["unscored"]:
        notes.append(f"{model['unscored']:,} rows have a response that it cannot read whole.")
    return {"verdict": result, "headline": f'{model["name"]} {relation} "the longer reply wins".', "notes": notes}


def figure_table(report: Json) -> list[list[str]]:
    """A header, then one row for each figure with one column for each model."""

    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    def spread(value: Json | None) -> str:
        return "-" if not value else f"{value['value']:.1%} ({value['low']:.1%} to {value['high']:.1%})"

    models = report["models"]
    if report["kind"] == "reward":
        names = {
            "accuracy": "Accuracy",
            "longer_wins": "The longer reply wins",
            "shorter_won": "Accuracy where the shorter won",
        }
        rows = [[label, *(spread(model[key]) for model in models)] for key, label in names.items()]
        rows.append(["Calibration error", *(cell(model["calibration_error"], ".1%") for model in models)])
        rows.append(["Two annotators agree", *[spread(report["annotator_agreement"])] * len(models)])
        return [["", *(model["name"] for model in models)], *rows]
    everyone = [report["baseline"], *models]
    rows = [["Wins / ties / losses", "-", *(f"{each['wins']} / {each['ties']} / {each['losses']}" for each in models)]]
    rows += [[name, *(cell(each["measures"][name], ".3f") for each in everyone)] for name in everyone[0]["measures"]]
    rows += [
        [label, *(cell(each[key], form) for each in everyone)]
        for key, (label, form) in FIGURES.items()
        if any(each[key] is not None for each in models)
    ]
    for name in everyone[0]["tasks"]:
        found = [each["tasks"][name] for each in everyone]
        rows.append(
            [name, *(f"{own['value']:.3f}" + (f" ± {own['stderr']:.3f}" if own["stderr"] else "") for own in found)]
        )
    return [["", f"{everyone[0]['name']} (baseline)", *(each["name"] for each in models)], *rows]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def summary(report: Json) -> list[str]:
    """The report for a terminal: the verdicts, the figures, and a clear win of the last model."""
    lines = [line for each in report["models"] for line in (each["headline"], *(f"  {note}" for note in each["notes"]))]
    lines += ["", *aligned(figure_table(report)), ""]
    last = report["models"][-1]
    for pair in last.get("best", [])[:2]:
        speakers = "user", report["baseline"]["name"], last["name"]
        texts = pair["prompt"][-1]["content"], pair["responses"][1]["text"], pair["responses"][0]["text"]
        width = max(map(len, speakers))
        lines += [f"{who:>{width}}: {excerpt(text)}" for who, text in zip(speakers, texts, strict=True)] + [""]
    return lines


def excerpt(text: str, size: int = 150) -> str:
    line = " ".join(text.split())
    return line if len(line) <= size else f"{line[: size - 3]}..."
