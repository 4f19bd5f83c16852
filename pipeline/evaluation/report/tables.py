"""A report's figures as tables, and the report for a terminal."""

from pipeline.console import aligned, amount, excerpt
from pipeline.evaluation.report.phrases import difference, level
from pipeline.outputs.report import (
    UNDECIDED,
    AnyReport,
    AuditReport,
    ComparedModel,
    ComparisonReport,
    FigureChange,
    ShownPair,
    SliceResult,
    WinCounts,
)
from pipeline.statistics.estimates import HANDFUL, Estimate, Proportion

Table = list[list[str]]  # a header, then rows. In a comparison the last column is the outcome.


def share(estimate: Estimate) -> tuple[str, str]:
    """A share, and its interval."""
    form = ".1%" if estimate.count >= HANDFUL else ".0%"
    value = estimate.amount if isinstance(estimate, Proportion) else format(estimate.value, form)
    return value, f"{estimate.low:{form}} to {estimate.high:{form}}"


def audit_table(report: AuditReport) -> Table:
    def cell(estimate: Estimate | None) -> str:
        return "{} ({})".format(*share(estimate)) if estimate else "-"

    models = report.models
    table = [
        ["", *(model.name for model in models)],
        ["Accuracy where the longer won", *(cell(model.longer_won) for model in models)],
        ["Accuracy where the shorter won", *(cell(model.shorter_won) for model in models)],
        ["Their mean", *(cell(model.balanced) for model in models)],
        ["Accuracy on all", *(cell(model.accuracy) for model in models)],
        ["The longer reply wins", *(cell(model.longer_wins) for model in models)],
        ["Calibration error", *(f"{model.calibration_error:.1%}" for model in models)],
    ]
    if agreement := report.annotator_agreement:
        table.append([f"Two annotators agree ({amount(agreement.count)})", *[cell(agreement)] * len(models)])
    return table


def marked(outcome: str | None) -> str:
    return "" if outcome in (UNDECIDED, None) else str(outcome)


def change_row(change: FigureChange, label: str) -> list[str]:
    levels = level(change, change.baseline), level(change, change.value)
    return [label, *levels, *difference(change), marked(change.outcome)]


def win_rows(counts: WinCounts, label: str, outcome: str | None) -> Table:
    """One row, or none without a judge. The baseline has the rest of the win rate, and the interval is the model's."""
    if not counts.win_rate:
        return []
    value, interval = share(counts.win_rate)
    tally = f"{counts.wins} won, {counts.ties} tied, {counts.losses} lost"
    return [[label, "", value, tally, interval, marked(outcome)]]


def header(model: ComparedModel, report: ComparisonReport) -> list[str]:
    return ["", report.baseline.name, model.name, "Change", "95% interval", ""]


def change_table(model: ComparedModel, report: ComparisonReport) -> Table:
    changes = [change_row(change, change.label) for change in model.changes]
    return [header(model, report), *win_rows(model, "Win rate", model.verdict), *changes]


def slice_table(model: ComparedModel, report: ComparisonReport) -> Table:
    table = [header(model, report)]
    for part in model.slices:
        table += win_rows(part, f"{part.name}: win rate", part.outcome)
        table += [change_row(change, f"{part.name}: {change.label}") for change in part.changes]
    return table


def exchange(pair: ShownPair, baseline: str, model: str) -> list[str]:
    speakers = "user", baseline, model
    texts = pair.prompt[-1]["content"], pair.responses[1].text, pair.responses[0].text
    width = max(map(len, speakers))
    return [*(f"{who:>{width}}: {excerpt(text)}" for who, text in zip(speakers, texts, strict=True)), ""]


def summary(report: AnyReport) -> list[str]:
    """The verdicts, the figures, a clear win of the last model, and an example of its first regression."""
    lines = []
    for each in report.models:
        lines += [each.headline, *(f"  {note}" for note in (*each.notes, *each.cautions))]
    if report.kind == "reward":
        return [*lines, "", *aligned(audit_table(report)), ""]
    for model in report.models:
        table = change_table(model, report) + slice_table(model, report)[1:]
        numbers = aligned([row[:-1] for row in table])
        lines += ["", *(f"{line}  {row[-1]}".rstrip() for line, row in zip(numbers, table, strict=True))]
    last = report.models[-1]
    lines.append("")
    tested: list[FigureChange | SliceResult] = [*last.changes, *last.slices]
    lost = [result for result in tested if result.outcome == "worse"]
    examples = [(result.name, pair) for result in lost for pair in result.examples if pair.responses][:1]
    for pair in last.best[: 2 - len(examples)]:
        lines += exchange(pair, report.baseline.name, last.name)
    for name, pair in examples:
        lines += [f"Worse in {name}:", *exchange(pair, report.baseline.name, last.name)]
    return [*lines, *report.served_notes]
