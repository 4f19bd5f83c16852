"""report.html: one page that needs no other file and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.console import amount
from pipeline.evaluation.changes import ENOUGH
from pipeline.evaluation.report.phrases import Finding, findings_of, listed, of_change
from pipeline.evaluation.report.plots import behaviour, training_curves
from pipeline.evaluation.report.tables import audit_table, change_table, share, slice_table
from pipeline.evaluation.report.verdict import length_may_explain
from pipeline.outputs.report import EQUAL, SMALL, SUSPECT, TOO_FEW, UNDECIDED, AnyReport, ComparedModel, Conclusion

COLUMNS = {
    "Better": ("better",),
    "Worse": ("worse",),
    "Could not be told": (SUSPECT, TOO_FEW, UNDECIDED, SMALL, EQUAL),
}


def tone(model: Conclusion, report: AnyReport) -> str:
    """A verdict's colour. A win is green only with no regression, and if neither length nor training explains it."""
    if model.verdict == "worse":
        return "worse"
    if model.regressions:
        return "unsure"
    if model.verdict == UNDECIDED:
        return "plain"
    if report.kind == "comparison" and isinstance(model, ComparedModel):
        return "unsure" if model.trained_against_judge or length_may_explain(model, report) else "better"
    return "better"


def decision(model: ComparedModel) -> dict[str, list[Finding]]:
    """The judge's verdict and each figure that has a direction, under the heading for its outcome."""
    found = [finding for finding in findings_of(model) if finding.has_direction]
    if rate := model.win_rate:
        result = TOO_FEW if model.verdict == UNDECIDED and rate.count < ENOUGH else model.verdict
        found.insert(0, Finding("the judge's verdict", result, True, "", f"wins {rate.amount}", str(rate), []))
    return {
        heading: [finding for outcome in outcomes for finding in found if finding.outcome == outcome]
        for heading, outcomes in COLUMNS.items()
    }


def moved(model: ComparedModel) -> list[str]:
    """Sure changes that are neither good nor bad. The KL always rises, and the judge's score has its verdict."""
    others = [change for change in model.changes if change.name not in ("kl", "reward")]
    return [of_change(change).clause for change in others if change.outcome in ("higher", "lower")]


def losses(model: ComparedModel) -> list[Finding]:
    return [finding for outcome in ("worse", SUSPECT) for finding in findings_of(model) if finding.outcome == outcome]


def page(report: AnyReport) -> str:
    environment = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
    functions = (tone, decision, moved, losses, amount, listed, share, audit_table, change_table, slice_table)
    environment.globals.update({function.__name__: function for function in functions})
    environment.filters["losses"] = losses
    template = environment.get_template("report.html.jinja")
    return template.render(report=report, curves=list(training_curves(report)), plots=list(behaviour(report)))
