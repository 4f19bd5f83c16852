"""A report's figures, in words."""

from collections.abc import Iterator

from pipeline.console import Json, aligned, excerpt, figure
from pipeline.evaluation.statistics import Estimate

UNDECIDED = "not distinguishable"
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
    return "worse" if estimate and estimate["high"] < draw else UNDECIDED


def prompts(count: int) -> str:
    return "1 prompt" if count == 1 else f"{count:,} prompts"


def cautions(model: Json, judge: str) -> Iterator[str]:
    """What a reader should know before they believe a verdict."""
    if not model["length_controlled"]:
        yield (
            "Too few answers are alike in length to control for it: "
            f"its answer is the longer on {prompts(model['longer'])} and the shorter on {model['shorter']:,}."
        )
    elif (result := outcome(model["length_controlled"])) not in (outcome(model["win_rate"]), UNDECIDED):
        yield f"Once length is controlled, it is {result}."
    if model["trained_against_judge"]:
        yield "The judge is the reward that it was trained against, so a win shows only that it pleases that reward."
    different, tied = model["win_rate"]["count"] - model["identical"], model["ties"] - model["identical"]
    if judge == "chat model" and tied > different / 2:
        yield (
            f"The judge chose no side, or changed sides with the order, on {tied:,} of {different:,} pairs of "
            "different answers, so it may be too weak to tell them apart."
        )
    if model["unjudged"]:
        yield f"Not counted, for want of a judgment: {prompts(model['unjudged'])}."


def verdict(model: Json, baseline: Json, judge: str) -> Json:
    result, rate, controlled = outcome(model["win_rate"]), Estimate(**model["win_rate"]), model["length_controlled"]
    name, other = model["name"], baseline["name"]
    if result == UNDECIDED:
        headline = f"{name} is not distinguishable from {other} at this sample size."
    else:
        by = " by the reward that it was trained against" if model["trained_against_judge"] else ""
        doubt = ", but length may explain it" if outcome(controlled) != result else ""
        headline = f"{name} is {result} than {other}{by}{doubt}."
    notes = [f"Its win rate on {prompts(rate.count)} is {rate}."]
    if controlled:
        notes.append(f"Controlled for length it is {Estimate(**controlled)}.")
    return {"verdict": result, "headline": headline, "notes": notes, "cautions": list(cautions(model, judge))}


def reward_verdict(model: Json) -> Json:
    """It is judged by the mean of its accuracy where the longer reply won and where the shorter did.

    Any rule about length gets 50% on that. Votes that all go one way cannot give it.
    """
    name, accuracy, length = model["name"], Estimate(**model["accuracy"]), model["longer_wins"]["value"]
    notes = [f'Its accuracy on {prompts(accuracy.count)} is {accuracy}. "The longer reply wins" gets {length:.1%}.']
    if model["balanced"]:
        result = outcome(model["balanced"])
        verdicts = {UNDECIDED: "no better than chance at this sample size"}
        headline = f"{name} is {verdicts.get(result, f'{result} than chance')}, length aside."
        notes.insert(0, f"With longer and shorter winners weighed alike, it gets {Estimate(**model['balanced'])}.")
    else:
        result = UNDECIDED
        winner = "longer" if model["longer_won"] else "shorter"
        headline = f"{name} cannot be told from a rule about length, since the {winner} reply wins every vote."
    warnings = []
    if outcome(model["shorter_won"]) == "worse":
        warnings.append("Where the shorter reply won, it does worse than chance, so it rewards length.")
    if model["unscored"]:
        warnings.append(f"Rows with a response that it gave no score, such as one too long: {model['unscored']:,}.")
    return {"verdict": result, "headline": headline, "notes": notes, "cautions": warnings}


def figure_table(report: Json) -> list[list[str]]:
    """A header, then one row for each figure with one column for each model."""

    def spread(value: Json | None) -> str:
        return "-" if not value else f"{value['value']:.1%} ({value['low']:.1%} to {value['high']:.1%})"

    def benchmark(figure: Json | None) -> str:
        return (
            "-" if not figure else f"{figure['value']:.3f}" + (f" ± {figure['stderr']:.3f}" if figure["stderr"] else "")
        )

    models = report["models"]
    if report["kind"] == "reward":
        names = {
            "longer_won": "Accuracy where the longer won",
            "shorter_won": "Accuracy where the shorter won",
            "balanced": "Their mean",
            "accuracy": "Accuracy on all",
            "longer_wins": "The longer reply wins",
        }
        rows = [[label, *(spread(model[key]) for model in models)] for key, label in names.items()]
        rows.append(["Calibration error", *(figure(model["calibration_error"], ".1%") for model in models)])
        if agreement := report["annotator_agreement"]:
            rows.append([f"Two annotators agree ({prompts(agreement['count'])})", *[spread(agreement)] * len(models)])
        return [["", *(model["name"] for model in models)], *rows]
    with_baseline = [report["baseline"], *models]
    rows = [
        ["Wins / ties / losses", "-", *(f"{model['wins']} / {model['ties']} / {model['losses']}" for model in models)]
    ]
    rows += [
        [label, *(figure(model[key], form) for model in with_baseline)]
        for key, (label, form) in FIGURES.items()
        if any(model[key] is not None for model in models)
    ]
    rows += [
        [f"Mean {name}", *(figure(model["measures"][name], ".3f") for model in with_baseline)]
        for name in with_baseline[0]["measures"]
    ]
    rows += [
        [name, *(benchmark(model["tasks"].get(name)) for model in with_baseline)] for name in with_baseline[0]["tasks"]
    ]
    return [["", f"{with_baseline[0]['name']} (baseline)", *(model["name"] for model in models)], *rows]


def summary(report: Json) -> list[str]:
    """The report for a terminal: the verdicts, the figures, and a clear win of the last model."""
    lines = []
    for model in report["models"]:
        lines += [model["headline"], *(f"  {note}" for note in (*model["notes"], *model["cautions"]))]
    lines += ["", *aligned(figure_table(report)), ""]
    last = report["models"][-1]
    for pair in last.get("best", [])[:2]:
        speakers = "user", report["baseline"]["name"], last["name"]
        texts = pair["prompt"][-1]["content"], pair["responses"][1]["text"], pair["responses"][0]["text"]
        width = max(map(len, speakers))
        lines += [f"{who:>{width}}: {excerpt(text)}" for who, text in zip(speakers, texts, strict=True)] + [""]
    return lines
