"""Reports of both kinds, written out by hand."""

from pipeline.evaluation.changes import Figure
from pipeline.evaluation.findings import findings
from pipeline.evaluation.verdict import reward_verdict, verdict


def estimate(value, half=0.05):
    return {"value": value, "low": value - half, "high": value + half, "count": 200}


def pair(text):
    prompt = [{"role": role, "content": text} for role in ("system", "user")]
    return {"prompt": prompt, "responses": [{"text": text, "finished": False}, {"text": "", "finished": True}]}


def lineage(text):
    curves = [
        {"step": step, "loss": 1 / step, "reward": step / 9 if step > 1 else None, "kl": step} for step in range(1, 9)
    ]
    step = {"stage": "ppo", "name": text, "model": text, "reward": text, "data": [text], "summary": [text]}
    return [step | {"examples": 1200, "steps": 8, "curves": curves}]


def changes_of(text, quiz):
    """Of 200 prompts. The quiz has 40 questions, of which the baseline gets all right and the model `quiz`."""
    figures = [
        Figure(
            "quiz acc", [[1] * 40, [1] * quiz + [0] * (40 - quiz)], 1, unit="question", examples=lambda *_: [pair(text)]
        ),
        Figure("stop_rate", [[1] * 180 + [0] * 20, [0] * 20 + [1] * 180], 1, "Stop rate"),
        Figure("length", [[12] * 200, [14] * 200], 0, "Length (tokens)", ".1f"),
    ]
    return findings(figures, [], None, [], 0)[0]


def comparison(text="text", name="new", judge="reward", length="neutral", quiz=40, **changes):
    figures = {"reward": 0.25, "kl": 0.0, "length": 12.0, "stop_rate": 0.9, "repetition": 0.02, "perplexity": 21.5}
    baseline = figures | {"name": "old", "measures": {text: None}, "lengths": [3, 12, 21]}
    model = baseline | {"name": name, "reward": 0.75, "kl": 3.25, "best": [pair(text)], "worst": [], "unread": []}
    model |= {"win_rate": estimate(0.7), "length_controlled": estimate(0.65), "trained_against_judge": False}
    model |= {"wins": 120, "ties": 40, "losses": 40, "identical": 10, "unjudged": 0, "longer": 150, "shorter": 2}
    model |= {"hesitant": 0} | changes_of(text, quiz) | changes
    report = {
        "kind": "comparison",
        "judge": {"kind": judge, "name": text, "rubric": text},
        "length": length,
        "prompts": 200,
        "trained_on": 1,
        "unlisted": ["old"],
        "data": [{"path": text}],
        "text": [],
        "copied_from": [],
        "task_questions": {},
        "sampling": {"temperature": 1.0, "top_p": 1.0, "max_new_tokens": 24, "seed": 0},
        "baseline": baseline,
        "lineage": lineage(text),
    }
    return report | {"models": [model | verdict(model, report)]}


def audit(text="text", name="new", **changes):
    model = {"name": name, "accuracy": estimate(0.7), "longer_wins": estimate(0.6), "over_length": estimate(0.1)}
    model |= {"longer_won": estimate(0.7), "balanced": estimate(0.615)}
    model |= {"shorter_won": estimate(0.53), "calibration_error": 0.04, "unscored": 0, "worst": [pair(text)]}
    model |= {"calibration": [{"confidence": 0.74, "accuracy": 0.7, "count": 200}]} | changes
    report = {"kind": "reward", "prompts": 200, "trained_on": 0, "unlisted": [], "data": [{"path": text}]}
    report |= {"annotator_agreement": estimate(0.75), "lineage": lineage(text)}
    return report | {"models": [model | reward_verdict(model)]}


def shares(report):
    return [row["shares"]["dpo"] for row in report["samples"]]
