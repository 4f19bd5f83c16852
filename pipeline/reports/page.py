"""report.html: one page that needs no other file and runs no script."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.reports.plots import behaviour, training_curves
from pipeline.reports.verdict import figure_table


def page(report: dict[str, Any]) -> str:
    environment = Environment(loader=PackageLoader("pipeline.reports", ""), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("report.html.jinja").render(
        report=report, table=figure_table(report), curves=list(training_curves(report)), plots=list(behaviour(report))
    )
