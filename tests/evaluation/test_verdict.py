"""The verdict's words."""

import pytest

from pipeline.evaluation.page import tone
from pipeline.evaluation.verdict import figure_table, summary
from tests.evaluation.examples import audit, comparison, estimate


@pytest.mark.parametrize(
    ("changes", "headline", "colour", "caution"),
    [
        ({}, "new is better than old.", "better", None),
        ({"win_rate": estimate(0.3), "length_controlled": estimate(0.4)}, "new is worse than old.", "worse", None),
        (
            {"win_rate": estimate(0.54), "length_controlled": estimate(0.46)},
            "new is not distinguishable from old at this sample size.",
            "unsure",
            None,
        ),
        (
            {"win_rate": estimate(0.54)},
            "new is not distinguishable from old at this sample size.",
            "unsure",
            "Once length is controlled, it is better.",
        ),
        ({"length_controlled": estimate(0.52)}, "new is better than old, but length may explain it.", "unsure", None),
        (
            {"length_controlled": estimate(0.4)},
            "new is better than old, but length may explain it.",
            "unsure",
            "Once length is controlled, it is worse.",
        ),
        (
            {"length_controlled": None},
            "new is better than old, but length may explain it.",
            "unsure",
            "the longer on 150 prompts and the shorter on 2.",
        ),
        (
            {"trained_against_judge": True},
            "new is better than old by the reward that it was trained against.",
            "unsure",
            "a win shows only that it pleases that reward.",
        ),
        ({"unjudged": 1}, "new is better than old.", "better", "for want of a judgment: 1 prompt."),
        ({"judge": "chat model"}, "new is better than old.", "better", None),
        ({"judge": "chat model", "ties": 110}, "new is better than old.", "better", "on 100 of 190 pairs"),
    ],
)
def test_a_comparison(changes, headline, colour, caution):
    (model,) = comparison(**changes)["models"]
    assert (model["headline"], tone(model)) == (headline, colour)
    assert [caution in text for text in model["cautions"]] == ([True] if caution else [])


@pytest.mark.parametrize(
    ("balanced", "headline"),
    [
        (estimate(0.6), "new is better than chance, length aside."),
        (estimate(0.54), "new is no better than chance at this sample size, length aside."),
        (estimate(0.4), "new is worse than chance, length aside."),
        (None, "new cannot be told from a rule about length, since the longer reply wins every vote."),
    ],
)
def test_an_audit(balanced, headline):
    (model,) = audit(balanced=balanced)["models"]
    assert model["headline"] == headline


def test_a_reward_that_follows_length_is_called_out():
    assert "rewards length" in audit(shorter_won=estimate(0.3))["models"][0]["cautions"][0]


def test_the_terminal_shows_the_verdict_first_and_then_every_figure():
    assert summary(comparison())[:3] == [
        "new is better than old.",
        "  Its win rate on 200 prompts is 70.0% (95% interval 65.0% to 75.0%).",
        "  Controlled for length it is 65.0% (95% interval 60.0% to 70.0%).",
    ]
    assert figure_table(comparison()) == [
        ["", "old (baseline)", "new"],
        ["Wins / ties / losses", "-", "120 / 40 / 40"],
        ["Judge's mean score", "0.250", "0.750"],
        ["KL from the baseline (nats)", "0.00", "3.25"],
        ["Length (tokens)", "12.0", "12.0"],
        ["Stop rate", "90%", "90%"],
        ["Repetition", "2.0%", "2.0%"],
        ["Perplexity", "21.50", "21.50"],
        ["Mean text", "-", "-"],
        ["quiz acc", "0.400 ± 0.020", "0.400 ± 0.020"],
    ]
