"""report.html: one page that needs no other file and runs no script."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.evaluation.plots import behaviour, training_curves
from pipeline.evaluation.verdict import UNDECIDED, figure_table, outcome, prompts


def tone(model: dict[str, Any]) -> str:
    """A verdict's colour. A win is green only if neither length nor its own reward can explain it."""
    doubted = model["verdict"] == "better" and "win_rate" in model
    doubted = doubted and (model["trained_against_judge"] or outcome(model["length_controlled"]) != "better")
    return "unsure" if doubted or model["verdict"] == UNDECIDED else str(model["verdict"])


def page(report: dict[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader("pipeline.evaluation", ""), autoescape=True, undefined=StrictUndefined
    )
    environment.globals.update(tone=tone, prompts=prompts)
    return environment.get_template("report.html.jinja").render(
        report=report, table=figure_table(report), curves=list(training_curves(report)), plots=list(behaviour(report))
    )
