"""A report's verdicts, in words."""

from collections.abc import Iterator
from dataclasses import replace

from pipeline.console import amount, excerpt
from pipeline.evaluation.changes import ENOUGH
from pipeline.evaluation.report.phrases import findings_of, listed
from pipeline.outputs.report import (
    SUSPECT,
    TOO_FEW,
    UNDECIDED,
    AuditedReward,
    ComparedModel,
    ComparisonReport,
    ModelFigures,
)
from pipeline.statistics.estimates import Estimate

IN_FULL = 3  # regressions whose figures stand in the headline. The others are only named.


def outcome(estimate: Estimate | None) -> str:
    if estimate and estimate.low > 0.5:
        return "better"
    return "worse" if estimate and estimate.high < 0.5 else UNDECIDED


def length_may_explain(model: ComparedModel, report: ComparisonReport) -> bool:
    result = outcome(model.win_rate)
    return report.length == "neutral" and result not in (UNDECIDED, outcome(model.length_controlled))


def length_cautions(model: ComparedModel) -> Iterator[str]:
    if not model.length_controlled:
        yield (
            "Too few answers are alike in length to control for it: "
            f"its answer is the longer on {amount(model.longer or 0)} and the shorter on {model.shorter:,}."
        )
    elif (result := outcome(model.length_controlled)) not in (outcome(model.win_rate), UNDECIDED):
        yield f"Once length is controlled, it is {result}."


def judge_cautions(model: ComparedModel, judged: int) -> Iterator[str]:
    if model.trained_against_judge:
        yield "The judge is the reward that it was trained against, so a win shows only that it pleases that reward."
    different = judged - model.identical
    if model.hesitant > different / 2:
        yield (
            f"The judge hardly chose a side, or changed sides with the order, on {model.hesitant:,} of "
            f"{different:,} pairs of different answers, so it may be too weak to tell them apart."
        )
    if model.unjudged:
        example = f" The first: {excerpt(model.unread[0].note)}" if model.unread else ""
        yield f"Not counted, for want of a judgment: {amount(model.unjudged)}.{example}"


def served_cautions(*models: ModelFigures) -> Iterator[str]:
    for name, served in ((model.name, model.served) for model in models if model.served):
        if served.refused:
            yield (
                f"The server of {name} refused {served.refused:,} of the prompts, which are left out for every "
                f"model. The first: {served.first_refusal.rstrip('.')}."
            )
        if len(served.served_as) > 1:
            yield f"The answers of {name} come from several models: {listed(served.served_as)}."


def cautions(model: ComparedModel, report: ComparisonReport) -> Iterator[str]:
    """What a reader should know before they believe a verdict."""
    found = [finding for finding in findings_of(model) if finding.has_direction]
    if suspects := [finding.clause for finding in found if finding.outcome == SUSPECT]:
        yield f"It may be chance, but {listed(suspects, IN_FULL)}. More prompts would tell."
    few = [finding.name for finding in found if finding.outcome == TOO_FEW]
    if few and model.identical < report.prompts:
        yield f"There were too few prompts to tell about {listed(few)}."
    for task, counts in report.task_questions.items():
        if counts["trained_on"] == counts["questions"]:
            yield f"A model was trained on every question of {task}, so a gain there shows nothing."
        elif counts["trained_on"]:
            yield f"A model was trained on {amount(counts['trained_on'], 'question')} of {task}, which count apart."
    if model.win_rate and report.length == "neutral":
        yield from length_cautions(model)
    if model.win_rate:
        yield from judge_cautions(model, model.win_rate.count)
    yield from served_cautions(report.baseline, model)


def judged_sentence(model: ComparedModel, report: ComparisonReport) -> str:
    name, other = model.name, report.baseline.name
    if model.identical == report.prompts:
        return f"{name} is not distinguishable from {other}: their answers are identical on every prompt."
    count = model.win_rate.count if model.win_rate else report.prompts
    too_few = f"{amount(count)} {'is' if count == 1 else 'are'} too few to tell"
    if not model.win_rate:
        if model.regressions:
            return f"{name} has got worse than {other}."
        return f"No figure shows {name} to be worse than {other}" + (f", but {too_few}." if count < ENOUGH else ".")
    if (result := outcome(model.win_rate)) == UNDECIDED:
        why = f": {too_few}" if count < ENOUGH else " at this sample size"
        return f"{name} is not distinguishable from {other}{why}."
    by = " by the reward that it was trained against" if model.trained_against_judge else ""
    doubt = ", but length may explain it" if length_may_explain(model, report) else ""
    return f"{name} is {result} than {other}{by}{doubt}."


def with_verdict(model: ComparedModel, report: ComparisonReport) -> ComparedModel:
    result = outcome(model.win_rate)
    headline = judged_sentence(model, report)
    if lost := [finding for finding in findings_of(model) if finding.outcome == "worse"]:
        clauses = [finding.clause for finding in lost[:IN_FULL]]
        if others := [finding.name for finding in lost[IN_FULL:]]:
            clauses.append(f"it got worse in {listed(others)}")
        joint = ". Also, " if result == "worse" else ". But "
        if not model.win_rate and model.identical < report.prompts:
            joint = ": "
        headline = f"{headline[:-1]}{joint}{listed(clauses)}."
    notes = [f"Its win rate on {amount(model.win_rate.count)} is {model.win_rate}."] if model.win_rate else []
    if model.length_controlled and report.length == "neutral" and model.identical < report.prompts:
        notes.append(f"Controlled for length it is {model.length_controlled}.")
    return replace(model, verdict=result, headline=headline, notes=notes, cautions=list(cautions(model, report)))


def with_reward_verdict(model: AuditedReward) -> AuditedReward:
    """It is judged by the mean of its accuracy where the longer reply won and where the shorter did.

    Any rule about length gets 50% on that. Votes that all go one way cannot give it.
    """
    accuracy, longer, shorter = model.accuracy, model.longer_won, model.shorter_won
    result = outcome(model.balanced)
    if longer and shorter:
        standing = "no better than chance at this sample size" if result == UNDECIDED else f"{result} than chance"
        headline = f"{model.name} is {standing}, length aside."
        notes = [
            f"It is right on {longer.amount} where the longer reply won, "
            f"and on {shorter.amount} where the shorter did.",
            f"Their mean is {model.balanced}, and chance gets 50%.",
        ]
    else:
        winner = "longer" if longer else "shorter"
        headline = f"{model.name} cannot be told from a rule about length, since the {winner} reply wins every vote."
        notes = []
    rule = f'"The longer reply wins" gets {model.longer_wins.amount}.'
    notes.append(f"Its accuracy on {amount(accuracy.count)} is {accuracy}. {rule}")
    warnings = []
    if result == UNDECIDED and accuracy.count < ENOUGH:
        warnings.append("There were too few prompts to tell.")
    if outcome(shorter) == "worse":
        warnings.append("Where the shorter reply won, it does worse than chance, so it rewards length.")
    if outcome(longer) == "worse" and outcome(shorter) == "better":
        warnings.append("Where the longer reply won, it does worse than chance, so it rewards brevity.")
    if model.unscored:
        warnings.append(f"Rows with a response that it gave no score, such as one too long: {model.unscored:,}.")
    return replace(model, verdict=result, headline=headline, notes=notes, cautions=warnings)
