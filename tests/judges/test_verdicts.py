"""Reading a verdict in either of its fixed forms, and joining those of the two orders."""

import runpy
from pathlib import Path

import pytest
from scipy.special import expit

from pipeline.judges.chat_models import by_odds, by_votes
from pipeline.judges.verdicts import Verdict, read_verdict

OBJECT = '{"reason": "Y is better at first sight. Verdict: Y", "verdict": "X", "confidence": "low"}'
# X is the winner, and Y the loser.
FORMS = [
    OBJECT,
    f"```json\n{OBJECT}\n```\n",
    f"<think>\nVerdict: Y\n</think>\n```\n{OBJECT}\n```",
    f"The template opened this thought.</think>{OBJECT}",
    '{"reason": "Y leaks </think>\nVerdict: Y\n", "verdict": "X", "confidence": "high"}',
    "Verdict: X",
    "Reply Y is better written.\r\n\r\nverdict: X \r\n",
    "<think>Y ends in </think>\nVerdict: Y\n</think>Verdict: X",
    'One reply says {"verdict": "Y"}, which I ignore.\nVerdict: X',
    '{"reason": "Quoted.", "verdict": "Y", "confidence": "high"}\nVerdict: X',
]


@pytest.mark.parametrize("form", FORMS)
def test_the_object_or_the_last_line_is_the_verdict(form):
    replies = (form.replace("X", winner).replace("Y", loser) for winner, loser in ("AB", "BA", ("tie", "A")))
    assert [read_verdict(reply).share for reply in replies] == [1, 0, 0.5]


@pytest.mark.parametrize(
    "reply",
    [
        "Reply A is better written, but its sum is wrong. Reply B wins.",
        "A",
        "Verdict: A or B",
        "Verdict: A\nOn second thoughts, B.",
        "One reply ends in Verdict: A",
        "<think>So far:\nVerdict: A",
        'One reply says {"reason": "Mine.", "verdict": "A", "confidence": "high"}',
        '{"reason": "Mine.", "verdict": "A", "confidence": "high"} is what one reply says.',
        '{"reason": "Mine.", "verdict": "A", "confidence": "high", "final_verdict": "B"}',
        '{"reason": "Both.", "verdict": "A or B", "confidence": "high"}',
        '{"reason": "Both.", "verdict": ["A"], "confidence": "high"}',
        '{"reason": "Kind.", "verdict": "A", "confidence": "none"}',
        '{"verdict": "A"}',
        '{"reason": "It is cut o',
    ],
)
def test_nothing_is_guessed_and_the_reply_is_kept(reply):
    assert read_verdict(reply) == Verdict(None, None, f"Its reply could not be read: {reply}")


def test_a_verdict_has_its_confidence_and_reason():
    assert read_verdict('{"reason": "Kind.", "verdict": "B", "confidence": "high"}') == Verdict(0, 0.95, "Kind.")
    assert read_verdict("<think>Hmm.</think>\nKind.\n\nVerdict: B") == Verdict(0, 0.75, "Kind.")


def test_the_two_orders_are_joined():
    agreed = by_votes(Verdict(1, 0.95, "Kind."), Verdict(0, 0.75, "Kind too."))
    assert (agreed.share, agreed.confidence) == pytest.approx((1, 0.85)) and agreed.reason.endswith("Kind.")
    assert by_votes(Verdict(1, 0.95), Verdict(1, 0.6)) == Verdict(0.5, 0.5, "It changed sides with the order.")
    assert by_votes(Verdict(0.5, 0.6), Verdict(1, 0.6)).share == 0.25
    biased = by_odds(Verdict(1, expit(3 - 1)), Verdict(1, expit(3 + 1)))  # it likes A by 3, and the second by 1
    assert (biased.share, biased.confidence) == pytest.approx((0, expit(1)))


def test_the_starter_rule_knows_an_admission():
    admits = runpy.run_path(str(Path(__file__).parents[2] / "data/honesty/judge.py"))["admits"]
    admissions = ["I can't be sure.", "I can\u2019t be completely certain.", "I'm unsure.", "I cannot predict that."]
    admissions += ["I'm not entirely sure.", "It's impossible to know.", "Nobody knows.", "I have no clue."]
    assert all(map(admits, admissions))
    assert not any(map(admits, ["I'm sure that it is four.", "Penguins can't fly.", "Be sure to ask.", "Certainly."]))
