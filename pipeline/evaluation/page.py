"""report.html: one page that needs no other file and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.console import Json, amount
from pipeline.evaluation.changes import ENOUGH, EQUAL, SMALL, SUSPECT, TOO_FEW, UNDECIDED
from pipeline.evaluation.phrases import Finding, findings_of, listed
from pipeline.evaluation.plots import behaviour, training_curves
from pipeline.evaluation.tables import audit_table, change_table, share, slice_table
from pipeline.evaluation.verdict import length_may_explain
from pipeline.statistics.estimates import Proportion

COLUMNS = {
    "Better": ("better",),
    "Worse": ("worse",),
    "Could not be told": (SUSPECT, TOO_FEW, UNDECIDED, SMALL, EQUAL),
}


def tone(model: Json, report: Json) -> str:
    """A verdict's colour. A win is green only with no regression, and if neither length nor training explains it."""
    if model["verdict"] == "worse":
        return "worse"
    if model["regressions"]:
        return "unsure"
    if model["verdict"] == UNDECIDED:
        return "plain"
    doubted = "win_rate" in model and (model["trained_against_judge"] or length_may_explain(model, report))
    return "unsure" if doubted else "better"


def decision(model: Json) -> dict[str, list[Finding]]:
    """The judge's verdict and each figure that has a direction, under the heading for its outcome."""
    found = [finding for finding in findings_of(model) if finding.has_direction]
    if model["win_rate"]:
        rate = Proportion(**model["win_rate"])
        result = TOO_FEW if model["verdict"] == UNDECIDED and rate.count < ENOUGH else model["verdict"]
        found.insert(0, Finding("the judge's verdict", result, True, "", f"wins {rate.amount}", str(rate), []))
    return {
        heading: [finding for outcome in outcomes for finding in found if finding.outcome == outcome]
        for heading, outcomes in COLUMNS.items()
    }


def moved(model: Json) -> list[str]:
    """Sure changes that are neither good nor bad. The KL always rises, and the judge's score has its verdict."""
    others = model | {"changes": [row for row in model["changes"] if row["name"] not in ("kl", "reward")], "slices": []}
    return [finding.clause for finding in findings_of(others) if finding.outcome in ("higher", "lower")]


def losses(model: Json) -> list[Finding]:
    return [finding for outcome in ("worse", SUSPECT) for finding in findings_of(model) if finding.outcome == outcome]


def page(report: Json) -> str:
    environment = Environment(
        loader=PackageLoader("pipeline.evaluation", ""), autoescape=True, undefined=StrictUndefined
    )
    functions = (tone, decision, moved, losses, amount, listed, share, audit_table, change_table, slice_table)
    environment.globals.update({function.__name__: function for function in functions})
    environment.filters["losses"] = losses
    return environment.get_template("report.html.jinja").render(
        report=report, curves=list(training_curves(report)), plots=list(behaviour(report))
    )
