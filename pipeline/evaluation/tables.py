"""A report's figures as tables, and the report for a terminal."""

from pipeline.console import Json, aligned, amount, excerpt, figure
from pipeline.evaluation.changes import UNDECIDED
from pipeline.evaluation.phrases import difference, level
from pipeline.statistics.estimates import HANDFUL, Proportion

Table = list[list[str]]  # a header, then rows. In a comparison the last column is the outcome.

AUDITED = {
    "longer_won": "Accuracy where the longer won",
    "shorter_won": "Accuracy where the shorter won",
    "balanced": "Their mean",
    "accuracy": "Accuracy on all",
    "longer_wins": "The longer reply wins",
}


def share(estimate: Json, is_proportion: bool = True) -> tuple[str, str]:
    """A share, and its interval."""
    form = ".1%" if estimate["count"] >= HANDFUL else ".0%"
    value = Proportion(**estimate).amount if is_proportion else format(estimate["value"], form)
    return value, f"{estimate['low']:{form}} to {estimate['high']:{form}}"


def audit_table(report: Json) -> Table:
    def cell(estimate: Json | None, is_proportion: bool = True) -> str:
        return "{} ({})".format(*share(estimate, is_proportion)) if estimate else "-"

    models = report["models"]
    rows = [[label, *(cell(model[key], key != "balanced") for model in models)] for key, label in AUDITED.items()]
    rows.append(["Calibration error", *(figure(model["calibration_error"], ".1%") for model in models)])
    if agreement := report["annotator_agreement"]:
        rows.append([f"Two annotators agree ({amount(agreement['count'])})", *[cell(agreement)] * len(models)])
    return [["", *(model["name"] for model in models)], *rows]


def marked(outcome: str | None) -> str:
    return "" if outcome in (UNDECIDED, None) else str(outcome)


def change_row(change: Json, label: str) -> list[str]:
    return [label, level(change, "baseline"), level(change, "value"), *difference(change), marked(change["outcome"])]


def win_row(counts: Json, label: str, outcome: str) -> list[str]:
    """The baseline has the rest of the win rate, and the interval is the model's."""
    value, interval = share(counts["win_rate"])
    tally = f"{counts['wins']} won, {counts['ties']} tied, {counts['losses']} lost"
    return [label, "", value, tally, interval, marked(outcome)]


def header(model: Json, report: Json) -> list[str]:
    return ["", report["baseline"]["name"], model["name"], "Change", "95% interval", ""]


def change_table(model: Json, report: Json) -> Table:
    rows = [win_row(model, "Win rate", model["verdict"])] if model["win_rate"] else []
    rows += [change_row(change, change["label"]) for change in model["changes"]]
    return [header(model, report), *rows]


def slice_table(model: Json, report: Json) -> Table:
    rows = []
    for part in model["slices"]:
        if part["win_rate"]:
            rows.append(win_row(part, f"{part['name']}: win rate", part["outcome"]))
        rows += [change_row(change, f"{part['name']}: {change['label']}") for change in part["changes"]]
    return [header(model, report), *rows]


def exchange(pair: Json, baseline: str, model: str) -> list[str]:
    speakers = "user", baseline, model
    texts = pair["prompt"][-1]["content"], pair["responses"][1]["text"], pair["responses"][0]["text"]
    width = max(map(len, speakers))
    return [*(f"{who:>{width}}: {excerpt(text)}" for who, text in zip(speakers, texts, strict=True)), ""]


def summary(report: Json) -> list[str]:
    """The verdicts, the figures, a clear win of the last model, and an example of its first regression."""
    lines = []
    for model in report["models"]:
        lines += [model["headline"], *(f"  {note}" for note in (*model["notes"], *model["cautions"]))]
    if report["kind"] == "reward":
        return [*lines, "", *aligned(audit_table(report)), ""]
    for model in report["models"]:
        table = change_table(model, report) + slice_table(model, report)[1:]
        numbers = aligned([row[:-1] for row in table])
        lines += ["", *(f"{line}  {row[-1]}".rstrip() for line, row in zip(numbers, table, strict=True))]
    last, baseline = report["models"][-1], report["baseline"]["name"]
    lines.append("")
    lost = [row for row in (*last["changes"], *last["slices"]) if row["outcome"] == "worse"]
    examples = [(row["name"], pair) for row in lost for pair in row["examples"] if pair["responses"]][:1]
    for pair in last["best"][: 2 - len(examples)]:
        lines += exchange(pair, baseline, last["name"])
    for name, pair in examples:
        lines += [f"Worse in {name}:", *exchange(pair, baseline, last["name"])]
    return lines
