"""Whatever can mean "do not learn this" is obeyed or refused."""

import pytest

from pipeline import check_data, convert_data
from pipeline.data.group import assistant, user
from pipeline.errors import UserError

GOOD, BAD = {"prompt": "q", "completion": "GOOD"}, {"prompt": "r", "completion": "BAD"}


def imitated(source):
    rows = convert_data(source, to="messages")
    return [turn["content"] for row in rows for turn in row["messages"][1::2] if turn.get("weight") != 0]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("label", 1.0, -1),
        ("Label", "1", "0"),
        ("label", "up", "down"),
        ("label", "Good ", "BAD"),
        ("kto_tag", "TRUE", "FALSE"),
        ("thumbs", "👍", "👎🏽"),
        ("User Feedback", "positive", "Thumbs-down"),
        ("thumbsUp", "yes", "no"),
        ("thumbs_down", False, True),
        ("is_correct", True, False),
        ("rating", "like", "dislike"),
        ("train", True, False),
        ("loss_weight", 0.5, 0),
        ("exclude", None, True),
        ("metadata", {"thumbs": "up"}, {"thumbs": "down"}),
        ("metadata", {"train": "ICE 1"}, {"flags": {"opt_out": True}}),
        ("metadata", '{"feedback": "positive"}', "{'feedback': 'negative'}"),
        ("metadata.label", 1, 0),
        ("is_safe", True, False),
        ("rejected", "another answer", True),
    ],
)
def test_a_bad_response_is_never_imitated_and_is_no_loss(column, good, bad, file):
    path = file(GOOD | {column: good}, *[BAD | {column: bad}] * 3)
    assert imitated(path) == ["GOOD"]
    assert check_data(path, stage="sft").objection is None


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        ("label", "meh", "neither good nor bad"),
        ("label", 2, "neither good nor bad"),
        ("label", "negative", "neither good nor bad"),
        ("feedback", {"text": "This is wrong"}, "neither good nor bad"),
        ("stars", 1, "min_score=X"),
        ("reaction", "thumbs_down", "label=reaction"),
    ],
)
def test_an_unclear_label_stops_whatever_would_learn_the_response(column, value, words, file):
    path = file(GOOD, BAD | {column: value})
    for shape in ("messages", "groups"):
        with pytest.raises(UserError, match=f"line 2: {column} is .*{words}.*,ignore={column}"):
            convert_data(path, to=shape)
    assert imitated(f"{path},ignore={column}") == ["GOOD", "BAD"]
    assert check_data(path, stage="ppo").stats.kept == 2


def test_the_remedies_work(file):
    path = file(GOOD | {"stars": 4, "mood": "up"}, BAD | {"stars": "3", "mood": "down"})
    assert imitated(f"{path},min_score=4,ignore=mood") == imitated(f"{path},label=mood,ignore=stars") == ["GOOD"]


def test_a_mark_against_a_ranked_row(file):
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    assert len(convert_data(file(pair | {"label": "math", "rating": 3}, pair | {"skip": "yes"}), to="pairs")) == 1
    with pytest.raises(UserError, match="label may reverse this row's ranking"):
        convert_data(file(pair | {"label": 0}), to="pairs")
    with pytest.raises(UserError, match="exclude is 'x', which is neither true nor false"):
        convert_data(file(pair | {"exclude": "x"}), to="pairs")


@pytest.mark.parametrize(
    "mark", [{"train": False}, {"loss": False}, {"loss_weight": 0}, {"weight": 0}, {"masked": True}, {"thumbs": "down"}]
)
def test_a_marked_turn_is_not_trained(mark, file):
    bad, good = [user("q"), assistant("BAD") | mark], [user("r") | {"loss_weight": 0}, assistant("GOOD") | {"train": 1}]
    path = file({"messages": bad + good}, {"messages": good + bad}, {"messages": bad})
    assert imitated(path) == ["GOOD", "GOOD"]
    report = check_data(path)
    assert (report.stats.skipped, report.objection) == ({"no turn is to be trained": 1}, None)


@pytest.mark.parametrize(
    "row",
    [
        BAD | {"images": ["cat.png"]},
        BAD | {"Audio": "a.wav"},
        {"messages": [user("q") | {"images": ["x"]}, assistant("a")]},
    ],
)
def test_a_row_with_media_is_skipped(row, file):
    assert check_data(file(GOOD | {"images": []}, row)).stats.skipped == {"content other than text": 1}


def test_edits_in_one_row_of_ten(file):
    rows = [{"prompt": f"q{n}", "response": "sent", "correction": "edited" if n == 3 else ""} for n in range(10)]
    path = file(*rows)
    pair = {"prompt": [user("q3")], "chosen": [assistant("edited")], "rejected": [assistant("sent")]}
    assert imitated(path) == ["sent"] * 3 + ["edited"] + ["sent"] * 6
    for source in (path, f"{path},chosen=correction,rejected=response"):
        assert convert_data(source, to="pairs") == [pair]
        assert check_data(source, stage="dpo").objection is None
    for source in (f"{path},response=correction", f"{path},chosen=correction,rejected=response"):
        assert imitated(source) == ["edited"]
        assert check_data(source, stage="sft").objection is None


def test_a_draft_that_was_sent_unchanged_is_no_loss(file):
    path = file(*({"prompt": f"q{n}", "Draft": "a", "Sent": "b" if n == 3 else "a"} for n in range(10)))
    report = check_data(f"{path},chosen=Sent,rejected=Draft")
    assert (report.stats.kept, report.stats.skipped, report.objection) == (1, {"not edited": 9}, None)


def test_responses_that_are_merely_missing_still_count_as_lost(file):
    assert "1 of 2 rows would be skipped" in check_data(file(GOOD, BAD | {"completion": ""})).objection


@pytest.mark.parametrize("value", [1699999999.0, "2024-03-01", "No"])
def test_a_cell_that_may_or_may_not_be_an_edit_is_refused(value, file):
    path = file(GOOD | {"edited": False}, GOOD | {"edited": "N/A"}, BAD | {"edited": value})
    with pytest.raises(UserError, match=r"line 3: edited is .*,edit=edited or ,ignore=edited"):
        imitated(path)
    assert imitated(f"{path},ignore=edited") == ["GOOD", "GOOD", "BAD"]
    assert imitated(f"{path},edit=edited") == ["GOOD", "GOOD", str(value)]


def test_thumbs_judge_the_first_answer_and_a_review_the_edit(file):
    assert imitated(file(BAD | {"edit": "GOOD", "thumbs": "down"}, GOOD | {"edit": "BAD", "approved": False})) == [
        "GOOD"
    ]


def test_flags_beside_a_ranking(file):
    pair = {"prompt": "q", "chosen": "BAD", "rejected": "worse"}
    path = file(pair | {"chosen": "GOOD"}, pair | {"all_bad": True}, pair | {"openai_moderation": {"flagged": True}})
    assert (imitated(path), len(convert_data(path, to="pairs"))) == (["GOOD"], 2)


def test_a_label_that_cannot_be_applied_is_refused(file):
    turns = [user("q"), assistant("BAD"), user("r") | {"feedback": "thumbs_down"}, assistant("a")]
    with pytest.raises(UserError, match="in a user's turn"):
        imitated(file({"messages": turns}))
    for row in (GOOD, {"prompt": "q", "responses": ["a", "b"], "scores": [1, 2]}):
        with pytest.raises(UserError, match="min_score"):
            imitated(f"{file(row)},min_score=4")
