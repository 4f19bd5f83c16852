"""`align eval` without a baseline: a reward against held-out rankings."""

import math
from statistics import fmean

import pytest

import pipeline
from pipeline import UserError
from tests import tiny


def stars(completions):
    return [text.count("*") for text in completions]


def pair(prompt, winner, loser, **more):
    return {"prompt": prompt, "responses": [winner, loser], "ranks": [1, 2]} | more


def test_every_figure_by_hand(evaluate, tmp_path):
    rows = [
        pair("right, longer", "long *", "no"),
        pair("right, shorter", "***", "longer"),
        pair("wrong, shorter", "no", "long *"),
        pair("undecided, longer", "longer", "no"),
        {"prompt": "a tie", "responses": ["*", "no"], "ranks": [1, 1]},
        {"prompt": "two of three right, all longer", "responses": ["long **", "no", "*"], "ranks": [1, 2, 3]},
    ]
    (model,) = evaluate(model=f"{__file__}:stars", baseline=None, data=tiny.write_rows(tmp_path / "a.jsonl", rows))[
        "models"
    ]
    assert (model["accuracy"]["value"], model["accuracy"]["count"]) == pytest.approx(((2.5 + 2 / 3) / 5, 5))
    assert model["longer_wins"]["value"] == pytest.approx(3 / 5)
    assert model["over_length"]["value"] == pytest.approx((2.5 + 2 / 3 - 3) / 5)
    assert (model["shorter_won"]["value"], model["shorter_won"]["count"]) == (0.5, 2)
    assert model["balanced"]["value"] == pytest.approx(((1.5 + 2 / 3) / 3 + 0.5) / 2)
    one, two, three = (1 / (1 + math.exp(-margin)) for margin in (1, 2, 3))
    assert model["calibration_error"] == pytest.approx((4 * (one - 0.5) + (1 - two) + (1 - three)) / 7)
    assert sorted([own["text"] for own in each["responses"]] for each in model["worst"]) == [
        ["no", "*"],
        ["no", "long *"],
    ]
    assert model["verdict"] == "not distinguishable"


def test_a_trained_reward_is_audited_on_prompts_that_it_never_saw(evaluate, reward, files):
    both = [files / "rankings.jsonl", files / "new.jsonl"]
    report = evaluate(model=reward, baseline=None, data=both)
    assert (report["trained_on"], report["prompts"]) == (reward.results["examples"], 40 + reward.results["held_out"])
    assert report["models"][0]["headline"] == "reward is better than chance, length aside."
    assert report["annotator_agreement"] is None

    (model,) = evaluate(model=reward, baseline=None, data=files / "new.jsonl")["models"]
    hits, confidences = [], []
    for row, given in zip(pipeline.score(reward=reward, data=files / "new.jsonl"), tiny.rankings(40, 100), strict=True):
        best = given["ranks"].index(1)
        margins = [row["scores"][best] - score for index, score in enumerate(row["scores"]) if index != best]
        hits.append(fmean(margin > 0 for margin in margins))
        confidences += [1 / (1 + math.exp(-abs(margin))) for margin in margins]
    assert model["accuracy"]["value"] == fmean(hits)
    said = sum(row["confidence"] * row["count"] for row in model["calibration"])
    assert said == pytest.approx(sum(confidences), abs=1e-3)


@pytest.mark.parametrize("sign", [1, 0, -1])
def test_no_rule_about_length_beats_chance(sign, evaluate, tmp_path):
    rows = [pair(f"question {i}", *(["no", "longer"] if i % 10 < 7 else ["longer", "no"])) for i in range(200)]
    (tmp_path / "rule.py").write_text(f"def rule(completions):\n    return [{sign} * len(c) for c in completions]\n")
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    (model,) = evaluate(model=f"{tmp_path}/rule.py:rule", baseline=None, data=data)["models"]
    assert (model["balanced"]["value"], model["verdict"]) == (0.5, "not distinguishable")


def test_the_limit_on_prompts_does_not_follow_the_files_order(evaluate, tmp_path):
    rows = [pair(f"question {i}", *(["*", "no"] if i < 30 else ["no", "*"])) for i in range(60)]
    settings = {"model": f"{__file__}:stars", "baseline": None, "max_prompts": 20}
    forward, backward = (
        evaluate(**settings, data=tiny.write_rows(tmp_path / f"{step}.jsonl", rows[::step]))["models"][0]["accuracy"]
        for step in (1, -1)
    )
    assert forward == backward
    assert forward["count"] == 20


@pytest.mark.parametrize("through", ["file", "store"])
def test_annotators_agreement(evaluate, tmp_path, through):
    rows = [
        *(pair("all agree", "*", "no", annotator=name) for name in "ab"),
        *(pair("one of three pairs of people agrees", "*", "no", annotator=name) for name in "ab"),
        pair("one of three pairs of people agrees", "no", "*", annotator="c"),
        pair("one person", "*", "no", annotator="a"),
        pair("one side and one tie", "*", "no", annotator="a"),
        pair("one side and one tie", "*", "no", annotator="b", ranks=[1, 1]),
    ]
    data = tiny.write_rows(tmp_path / "votes.jsonl", rows)
    if through == "store":
        pipeline.import_preferences(data, store=tmp_path / "votes.db")
        pipeline.label_preferences(store=(data := tmp_path / "votes.db"), reward=stars)  # a model is no annotator
    agreement = evaluate(model=f"{__file__}:stars", baseline=None, data=data)["annotator_agreement"]
    assert (agreement["value"], agreement["count"]) == pytest.approx(((1 + 1 / 3) / 2, 2))


def test_votes_on_a_pair_are_pooled_before_the_reward_is_called_wrong(evaluate, tmp_path):
    rows = [
        *(pair("most side with it", "*", "no", annotator=name) for name in "ab"),
        pair("most side with it", "no", "*", annotator="c"),
        *(pair("most oppose it", "no", "*", annotator=name) for name in "ab"),
        pair("most oppose it", "*", "no", annotator="c"),
        pair("most oppose it", "*", "no", annotator="d", ranks=[1, 1]),
        pair("split", "no", "*", annotator="a"),
        pair("split", "*", "no", annotator="b"),
        pair("a person outranks models", "*", "no", annotator="a"),
        *(pair("a person outranks models", "no", "*", annotator=name, labelled_by="model") for name in "xy"),
    ]
    data = tiny.write_rows(tmp_path / "votes.jsonl", rows)
    (model,) = evaluate(model=f"{__file__}:stars", baseline=None, data=data)["models"]
    assert (model["accuracy"]["value"], model["accuracy"]["count"]) == pytest.approx((2 / 3, 3))
    (wrong,) = model["worst"]
    assert (wrong["prompt"][0]["content"], wrong["responses"][0]["text"]) == ("most oppose it", "no")
    assert (wrong["votes"], wrong["note"]) == (
        {"for": 2, "tied": 1, "against": 1},
        "Votes: 2 of 4 for the first, and 1 tied.",
    )


def test_data_without_a_winner_is_refused(evaluate, files, tmp_path):
    settings = {"model": f"{__file__}:stars", "baseline": None}
    with pytest.raises(UserError, match="needs ranked responses"):
        evaluate(**settings, data=files / "demonstrations.jsonl")
    with pytest.raises(UserError, match="no accuracy"):
        evaluate(**settings, data=tiny.write_rows(tmp_path / "ties.jsonl", [pair("tie", "a", "b", ranks=[1, 1])]))
