"""Votes that favour length teach a reward model and DPO only what length leaves unexplained."""

import math

import pytest
from scipy.optimize import brentq
from scipy.special import expit

import pipeline
from tests import tiny

LONG = "yes" + " so" * 6


@pytest.fixture(scope="module")
def votes(tmp_path_factory):
    """The longer of two answers wins three quarters of each vote, and nothing else tells them apart."""
    rows = [{"prompt": q, "responses": [LONG, "yes"], "comparisons": [[0, 1, 0.75]]} for q in tiny.questions(60)]
    return tiny.write_rows(tmp_path_factory.mktemp("votes") / "votes.jsonl", rows)


@pytest.mark.parametrize("name", ["reward", "dpo"])
def test_the_offset_is_the_logistic_fit_and_enters_the_first_loss(name, stage, sft, votes):
    example = pipeline.check_data(votes, model=sft).example
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(sft.path)
    long, short = (len(tokenizer.encode(spans[-1].text, add_special_tokens=False)) for spans in example)
    gap = math.log(long / short)
    slope = brentq(lambda a: 60 * (expit(a * gap) - 0.75) * gap + a, 0, 10)
    output = stage(name, sft, data=votes, held_out=0, max_steps=1)
    assert output.results["length_offset"] == pytest.approx(slope, abs=1e-3)
    expected = -0.75 * math.log(expit(slope * gap)) - 0.25 * math.log(expit(-slope * gap))
    assert output.metrics[0]["loss"] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("how", [{"max_steps": 30}, {"probe": True}])
def test_a_neutral_reward_does_not_pay_for_length(how, stage, sft, votes):
    def lead(length):
        reward = stage("reward", sft, data=votes, length=length, **how)
        rows = pipeline.score(reward=reward, data=f"{votes},limit=8", device="cpu")
        return sum(row["scores"][0] - row["scores"][1] for row in rows) / len(rows)

    assert lead("learn") == pytest.approx(math.log(3), abs=0.2)
    assert lead("neutral") == pytest.approx(0, abs=0.2)


def test_brevity_is_learnt(stage, sft, tmp_path):
    rows = [{"prompt": q, "chosen": "yes", "rejected": LONG} for q in tiny.questions(30)]
    output = stage("reward", sft, data=tiny.write_rows(tmp_path / "rows.jsonl", rows), max_steps=5)
    assert (output.results["length_offset"], output.results["accuracy"]) == (0, 1)


def test_no_rule_about_length_raises_the_accuracy(stage, sft, votes, tmp_path):
    """The model learns that `so` loses. Of the held-out votes, three in four go to the answer without it."""
    pairs = [("yes", LONG), ("yes", LONG), ("yes", LONG), (LONG, "yes")] * 3
    rows = [{"prompt": q, "chosen": a, "rejected": b} for q, (a, b) in zip(tiny.questions(12, 200), pairs, strict=True)]
    brief = [{"prompt": q, "chosen": "yes", "rejected": LONG} for q in tiny.questions(30)]
    data, held_out = tiny.write_rows(tmp_path / "train.jsonl", brief), tiny.write_rows(tmp_path / "test.jsonl", rows)
    results = stage("reward", sft, data=data, eval_data=held_out, max_steps=5).results
    figures = [results[f"accuracy{part}"] for part in ("", "_longer", "_shorter", "_all")]
    assert figures == [0.5, 0, 1, 0.75]
