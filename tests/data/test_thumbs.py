"""Which answers KTO takes as liked, and which as disliked."""

import pytest

from pipeline import UserError
from pipeline.data.group import assistant, user
from pipeline.data.reading import read_source
from pipeline.data.sources import Source
from pipeline.data.stats import DataStats
from tests import tiny

ROW = {"prompt": "q", "response": "a"}


def thumbs(folder, *rows, **options):
    entries = read_source(Source(path=str(tiny.write_rows(folder / "log.jsonl", rows)), **options))
    found = []
    for group, _ in DataStats("thumbs").select(entries, lambda _: None):
        messages = [*group.prompt, *(response.message for response in group.responses)]
        found += [(messages[turn]["content"], is_up) for turn, is_up, _ in group.thumbs]
    return found


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"label": True}, True),
        ({"label": False}, False),
        ({"Thumbs": "Down"}, False),
        ({"metadata": {"feedback": "positive"}}, True),
        ({"thumbs": ""}, None),
        ({}, None),
        ({"thumbs_up": True, "thumbs_down": False}, True),
        ({"thumbs_up": False, "thumbs_down": True}, False),
        ({"thumbs_up": False, "thumbs_down": False}, None),
        ({"thumbs_up": False, "thumbs_down": None}, None),
        ({"user_feedback": "down", "human_feedback": "up"}, False),
        ({"flagged": False, "safe": True}, None),
        ({"thumbs": "up", "flagged": True}, False),
        ({"thumbs": "up", "exclude": True}, None),
        ({"all_bad": True}, False),
    ],
    ids=str,
)
def test_only_a_verdict_is_a_thumb(tmp_path, labels, expected):
    assert thumbs(tmp_path, ROW | labels) == ([] if expected is None else [("a", expected)])


def test_stars_need_a_threshold(tmp_path):
    rows = ROW | {"stars": 5}, ROW | {"stars": 1}
    assert thumbs(tmp_path, *rows, min_score=4) == [("a", True), ("a", False)]
    with pytest.raises(UserError, match="min_score"):
        thumbs(tmp_path, *rows)


def test_a_zero_beside_minus_one_is_not_taken_for_a_thumb_down(tmp_path):
    assert thumbs(tmp_path, ROW | {"feedback": 1}, ROW | {"feedback": 0}) == [("a", True), ("a", False)]
    with pytest.raises(UserError, match="both -1 and 0"):
        thumbs(tmp_path, *(ROW | {"feedback": value} for value in (0, 1, -1)))


def test_a_greeting_and_a_turn_that_is_left_out_have_no_thumb(tmp_path):
    turns = [assistant("Hello") | {"thumbs": "up"}, user("q"), assistant("a") | {"train": False}]
    assert thumbs(tmp_path, {"messages": turns, "thumbs": "up"}) == []


def test_each_turn_keeps_its_own_thumb(tmp_path):
    marks = {"a": {"thumbs": "down"}, "b": {}, "c": {"thumbs": "up", "train": False}, "d": {"thumbs": "up"}}
    turns = [turn for text, mark in marks.items() for turn in (user("q"), assistant(text) | mark)]
    assert thumbs(tmp_path, {"messages": turns}) == [("a", False), ("d", True)]
    assert thumbs(tmp_path, {"messages": turns, "thumbs": "down"}) == [("a", False), ("d", False)]
    assert thumbs(tmp_path, {"messages": [*turns[2:4], user("thanks")], "thumbs": "up"}) == [("b", True)]


def test_an_edit_and_a_ranking_give_both_kinds(tmp_path):
    assert thumbs(tmp_path, ROW | {"edit": "b"}, ROW | {"edit": "", "thumbs": "up"}) == [
        ("b", True),
        ("a", False),
        ("a", True),
    ]
    ranked = {"prompt": "q", "responses": ["a", "b", "c"], "ranks": [3, 2, 1]}
    assert thumbs(tmp_path, ranked) == [("a", False), ("c", True)]
    assert thumbs(tmp_path, ranked | {"all_bad": True}) == [("a", False), ("b", False), ("c", False)]
