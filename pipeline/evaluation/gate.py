"""`--require`: whether a report lets its models pass."""

from collections.abc import Iterator

from pipeline.console import Json, amount
from pipeline.errors import Refused, UserError, Waiting
from pipeline.evaluation.changes import UNDECIDED
from pipeline.evaluation.phrases import listed
from pipeline.evaluation.task_scores import TRAINED
from pipeline.evaluation.verdict import outcome
from pipeline.outputs.output import Output
from pipeline.statistics.paired import FEWEST


def is_blind(model: Json) -> bool:
    different = model["win_rate"]["count"] - model["identical"]
    return bool(different >= FEWEST and model["hesitant"] > 0.9 * different)


def missing_evidence(model: Json, report: Json) -> Iterator[str]:
    """A model does not pass merely because nothing could have shown it to be worse."""
    if model["identical"] == report["prompts"]:
        return
    if model["win_rate"] and model["win_rate"]["count"] < FEWEST:
        yield f"was judged on {amount(model['win_rate']['count'])}, too few to show any loss"
    elif report["judge"]["kind"] == "chat model" and model["unjudged"] > report["prompts"] / 2:
        yield f"has no judgment on {model['unjudged']:,} of {amount(report['prompts'])}"
    elif model["win_rate"] and model["verdict"] == UNDECIDED and is_blind(model):
        yield "has a judge that could tell hardly any two answers apart"
    else:
        guarded = [row for row in model["changes"] if row["direction"] and not row["name"].endswith(TRAINED)]
        if few := [row["name"] for row in guarded if row["difference"]["count"] < FEWEST]:
            yield f"has too few values of {listed(few)} to show any loss"


def objections(model: Json, report: Json, requirement: str) -> Iterator[str]:
    is_comparison = report["kind"] == "comparison"
    other = report["baseline"]["name"] if is_comparison else "chance"
    if model["verdict"] == "worse":
        yield f"is worse than {other}"
    elif requirement == "better" and model["verdict"] != "better":
        yield f"is not surely better than {other}"
    elif is_comparison and report["length"] == "neutral" and outcome(model["length_controlled"]) == "worse":
        yield f"is worse than {other} once length is controlled"
    if model["regressions"]:
        yield f"got worse in {listed(model['regressions'])}"
    if is_comparison:
        yield from missing_evidence(model, report)


def enforce(output: Output, requirement: str) -> None:
    """Every model must pass. The report is written by now, and a finished one is held to the requirement again."""
    report = output.results
    if any("regressions" not in model for model in report["models"]):
        raise UserError(
            f"The report in {output.path} is from a release that looked for no regressions. Add --overwrite."
        )
    if report.get("judge", {}).get("kind") == "people" and any(model["unjudged"] for model in report["models"]):
        raise Waiting(f"--require waits until every pair has a vote. {output.manifest['summary'][-2]}")
    failures = [
        f"{model['name']} {' and '.join(found)}."
        for model in report["models"]
        if (found := list(objections(model, report, requirement)))
    ]
    if failures:
        raise Refused(f"--require {requirement} is not met: {' '.join(failures)}", output)
