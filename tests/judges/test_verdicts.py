"""Reading a verdict from whatever a judge wrote, and joining those of the two orders."""

import runpy
from pathlib import Path

import pytest
from scipy.special import expit

from pipeline.judges.chat_models import by_odds, by_votes
from pipeline.judges.verdicts import Verdict, read_verdict

# X is the winner, and Y the loser.
WORDINGS = [
    *["X", " X.", "**X**", "Reply X", "Answer: X", "X. It is kinder.", "Reply X is better.", "X\nIt is true."],
    "<think>\nY\n</think>\nX",
    "Y is rude.\n\nThe better reply is X.",
    "**Reply A:**\nIt is short.\n\n**Reply B:**\nIt is long.\n\nVerdict: X",
    "**Reply A:** It is short.\n**Reply B:** It is long.\n\n**X**",
    "### Reply A\nShort.\n### Reply B\nLong.\n\nOverall, Reply X is more helpful.",
    "X\n\nA) It is short.\nB) It is long.",
    "The better reply is X.\n\nA) It is short.\nB) It is long.",
    "Reply X is better.\nA. Short.\nB. Long.",
    "**Final verdict:** Reply X, since Reply Y is rude.",
    "Reply Y is more helpful in part. [[X]]",
    "I prefer X over Y.",
    '{"reason": "Y is better at first sight. Verdict: Y", "verdict": "X", "confidence": "low"}',
    'Here:\n```json\n{"Verdict": "Reply X"}\n```',
    '{"reason": "It says {\\"verdict\\": \\"Y\\"}", "verdict": "X"}',
]


@pytest.mark.parametrize("wording", WORDINGS)
def test_a_verdict_is_read_however_it_is_worded(wording):
    replies = (wording.translate(str.maketrans("XY", sides)) for sides in ("AB", "BA"))
    assert [read_verdict(reply).share for reply in replies] == [1, 0]


@pytest.mark.parametrize("reply", ["Tie", "Verdict: a tie.", "Both are good. It's a tie.", '{"verdict": "tie"}'])
def test_a_tie(reply):
    assert read_verdict(reply).share == 0.5


@pytest.mark.parametrize(
    "reply",
    [
        *["A good reply is short.", "A or B", "Both", "<think>\nA\nor maybe", "Answer: A good reply is short."],
        "**Reply A:**\nIt is short.\n\n**Reply B:**\nIt is long.",
        "**Reply A**\nIt is short.\n\n**Reply B**\nIt is long.",
        "**Reply A**\nIt is short.\n\n**Reply B**",
        "A) It is short.\nB) It is long.",
        "Neither A nor B is better.",
        "Reply A is better on facts. But Reply B is better on tone.",
        "Reply A is better on facts, but Reply B is better on tone.",
        '{"reason": "It is cut o',
        '{"verdict": "A or B"}',
    ],
)
def test_nothing_is_guessed_and_the_reply_is_kept(reply):
    assert read_verdict(reply) == Verdict(None, None, f"Its reply could not be read: {reply}")


def test_a_structured_verdict_has_its_confidence_and_reason():
    assert read_verdict('{"reason": "Kind.", "verdict": "B", "confidence": "high"}') == Verdict(0, 0.95, "Kind.")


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
