"""`--require`: whether a report lets its models pass."""

from collections.abc import Iterator

from pipeline.console import amount
from pipeline.errors import Refused, UserError, Waiting
from pipeline.evaluation.report.phrases import how_to_vote, listed
from pipeline.evaluation.report.verdict import outcome
from pipeline.evaluation.task_scores import TRAINED
from pipeline.outputs.output import Output
from pipeline.outputs.report import UNDECIDED, AnyReport, AuditedReward, ComparedModel, ComparisonReport, read_report
from pipeline.statistics.paired import FEWEST


def missing_evidence(model: ComparedModel, report: ComparisonReport) -> Iterator[str]:
    """A model does not pass merely because nothing could have shown it to be worse."""
    if model.identical == report.prompts:
        return
    contested = model.win_rate.count - model.identical if model.win_rate else 0
    guarded = [change for change in model.changes if change.direction and not change.name.endswith(TRAINED)]
    if model.win_rate and model.win_rate.count < FEWEST:
        yield f"was judged on {amount(model.win_rate.count)}, too few to show any loss"
    elif report.judge.kind == "chat model" and model.unjudged > report.prompts / 2:
        yield f"has no judgment on {model.unjudged:,} of {amount(report.prompts)}"
    elif model.verdict == UNDECIDED and contested >= FEWEST and model.hesitant > 0.9 * contested:
        yield "has a judge that could tell hardly any two answers apart"
    elif few := [change.name for change in guarded if change.difference.count < FEWEST]:
        yield f"has too few values of {listed(few)} to show any loss"


def objections(model: ComparedModel | AuditedReward, report: AnyReport, requirement: str) -> Iterator[str]:
    other = report.baseline.name if report.kind == "comparison" else "chance"
    controlled = model.length_controlled if isinstance(model, ComparedModel) else None
    if model.verdict == "worse":
        yield f"is worse than {other}"
    elif requirement == "better" and model.verdict != "better":
        yield f"is not surely better than {other}"
    elif report.kind == "comparison" and report.length == "neutral" and outcome(controlled) == "worse":
        yield f"is worse than {other} once length is controlled"
    if model.regressions:
        yield f"got worse in {listed(model.regressions)}"
    if report.kind == "comparison" and isinstance(model, ComparedModel):
        yield from missing_evidence(model, report)


def enforce(output: Output, requirement: str) -> None:
    """Every model must pass. The report is written by now, and a finished one is held to the requirement again."""
    report = read_report(output.results)
    if any(model.regressions is None for model in report.models):
        raise UserError(
            f"The report in {output.path} is from a release that looked for no regressions. Add --overwrite."
        )
    if report.kind == "comparison" and report.judge.kind == "people" and report.lacks_judgments:
        raise Waiting(f"--require waits until every pair has a vote. {how_to_vote(str(report.judge.name))}")
    failures = [
        f"{model.name} {' and '.join(found)}."
        for model in report.models
        if (found := list(objections(model, report, requirement)))
    ]
    if failures:
        raise Refused(f"--require {requirement} is not met: {' '.join(failures)}", output)
