import json
import random
import subprocess
import sys
from collections import Counter

import pytest
from sqlalchemy import event, select

from pipeline.preferences.annotation.screens import order_for
from pipeline.preferences.annotation.session import AnnotationSession
from pipeline.preferences.store.ruling_changes import exclude
from pipeline.preferences.store.schema import queue
from pipeline.preferences.store.store import Store
from tests.preferences.examples import item, next_id, put, vote


def submission(screen, **answer):
    answer = {"key": "k", "seconds": 2} | answer
    return {"action": "submit", "name": screen["name"], "item": screen["item"]["ticket"], "answer": answer}


def test_a_repeated_submission_stores_one_judgment_of_the_item_it_names(store):
    store.add([item("q"), item("r")])
    session = AnnotationSession(store)
    request = submission(session.handle({"action": "next", "name": "one"}), ranks=[1, 2])
    assert session.handle(request) == session.handle(request)
    assert [len(record.judgments) for record in store.records()] == [1, 0]


def test_what_is_stored_is_what_stood_on_the_page(file_store):
    file_store.configure(people_per_item=4)
    file_store.add([item("q", "wxyz")])
    session, orders = AnnotationSession(file_store), set()
    for name in ("one", "two", "three", "four"):
        screen = session.handle({"action": "next", "name": name})
        page = [response["raw"] for response in screen["item"]["responses"]]
        ranks = [{"w": 3, "x": 1, "y": 2, "z": 2}[text] for text in page]
        session.handle(submission(screen, ranks=ranks, flags=[[page.index("w"), "untrue"]]))
        stored = next(file_store.records()).judgments[-1]
        assert (["wxyz"[index] for index in stored.shown], stored.flags) == (page, [(0, "untrue")])
        assert stored.comparisons == [(0, 1, 0), (0, 2, 0), (0, 3, 0), (1, 2, 1), (1, 3, 1), (2, 3, 0.5)]
        given = session.handle({"action": "back", "name": name})["given"]
        assert (given["ranks"], given["flags"]) == (ranks, [[page.index("w"), "untrue"]])
        orders.add(tuple(page))
    assert len(orders) > 2


def test_every_order_is_about_as_likely_for_one_person():
    orders = Counter(tuple(order_for("one", item(f"q{index}", "abc"))) for index in range(600))
    assert len(orders) == 6 and all(70 < count < 130 for count in orders.values())


def test_the_page_is_blind(file_store):
    file_store.configure(people_per_item=2)
    secret = item("q", id="secret-id", origins=[{"model": "secret-model"}] * 2, collection="secret-trial")
    put(file_store, secret, vote("secret-person", 1, 2, comment="secret-comment", flags=[(0, "secret-flag")]))
    screen = AnnotationSession(file_store).handle({"action": "next", "name": "one"})
    assert screen["item"] and "secret" not in json.dumps(screen)


def test_a_name_in_other_capitals_is_the_same_person(file_store):
    file_store.configure(people_per_item=2)
    put(file_store, item("q"), vote("Rater One", 1, 2))
    screen = AnnotationSession(file_store).handle({"action": "next", "name": " rater  ONE "})
    assert (screen["name"], screen["done"], screen["item"]) == ("Rater One", 1, None)


def test_requests_that_do_not_fit_store_nothing(file_store):
    file_store.add([item("q"), item("r")])
    session = AnnotationSession(file_store)
    screen = session.handle({"action": "next", "name": "one"})
    for request, words in (
        (submission(screen, ranks=[1, 2]) | {"item": "2"}, "not given to you"),
        (submission(screen, ranks=[1, 2]) | {"name": "two"}, "not given to you"),
        (submission(screen, ranks=[1]), "does not fit"),
        (submission(screen, ranks=[1, 2], flags=[[5, "untrue"]]), "does not fit"),
        (submission(screen, ranks=[1, 2], written="x" * 100_001), "limit of 100,000"),
        ({"action": "export", "name": "one"}, "unexpected"),
        ({"action": "next", "name": " "}, "Give a name"),
        ({"action": "back", "name": "one"}, "no earlier item"),
    ):
        assert words in session.handle(request)["error"]
    assert file_store.latest() == 2


def test_the_widget_needs_no_torch():
    code = "import sys, pipeline.preferences.widget; print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_an_answer_replaces_only_one_that_its_sender_has_seen(store):
    store.add([item("q")])
    session = AnnotationSession(store)
    screen = session.handle({"action": "next", "name": "one"})
    first, second = submission(screen, ranks=[1, 2]), submission(screen, ranks=[2, 1], key="other")
    session.handle(first)
    newer = AnnotationSession(store).handle(second)["newer"]
    assert newer["ranks"] == [1, 2] and "newer" in session.handle(submission(screen, skipped=True, key="skip"))
    assert "error" not in session.handle(second | {"seen": newer["version"]})
    assert session.handle(first)["newer"]["ranks"] == [2, 1]  # a late copy of the first
    assert "error" not in session.handle(submission(screen, ranks=[1, 1], key="third") | {"sent": ["other"]})
    assert len(next(store.records()).judgments) == 3


def test_undoing_a_skip_takes_the_item_back_from_the_queue(store):
    store.add([item("q"), item("r")])
    session = AnnotationSession(store)
    screen = session.handle({"action": "next", "name": "one"})
    session.handle(submission(screen, skipped=True))
    session.handle({"action": "unskip", "name": "one", "item": screen["item"]["ticket"]})
    assert [next_id(store, name) for name in ("two", "one")] == ["r", "q"]


def test_nothing_on_a_screen_marks_a_gold_item(file_store):
    file_store.configure(gold_every=3)
    file_store.add([item(f"q{index}") for index in range(3)])
    put(file_store, item("gold"), vote("", 1, 2, kind="gold"))
    session, shown = AnnotationSession(file_store), []
    screen = session.handle({"action": "next", "name": "one"})
    while screen["item"]:
        shown.append(screen)
        screen = session.handle(submission(screen, ranks=[1, 2]))
    assert [(each["done"], each["team"]) for each in shown] == [(done, None) for done in range(4)]
    assert all(int(each["item"]["ticket"][24:], 16) > 1000 for each in shown)
    assert screen["team"] == {"needed": 3, "collected": 3}


def test_skipping_a_gold_item_does_not_bring_the_next_one(store):
    store.configure(gold_every=3)
    store.add([item(f"q{index}") for index in range(12)])
    for index in range(6):
        put(store, item(f"gold{index}"), vote("", 1, 2, kind="gold"))
    session, shown = AnnotationSession(store), ""
    screen = session.handle({"action": "next", "name": "one"})
    while screen["done"] < 9:
        shown += screen["item"]["turns"][0]["raw"][0]
        skips = shown[-1] == "g" or shown.endswith("gq")
        screen = session.handle(submission(screen, skipped=True) if skips else submission(screen, ranks=[1, 2]))
    assert shown.count("g") == shown.count("gqq") == 3


@pytest.mark.heavy
def test_answers_on_the_page_are_counted_as_imported_ones_are(store, file_store):
    def counts(counted):
        with counted.database.connect() as connection:
            return counted.progress(), counted.done(), sorted(connection.execute(select(queue.c.item, queue.c.votes)))

    chance, session, screens = random.Random(0), AnnotationSession(store), []
    for each in (store, file_store):
        each.configure(people_per_item=2, gold_every=3, lease_minutes=0)  # so that items get votes to spare
        each.add([item(f"q{index}") for index in range(8)])
        put(each, item("gold"), vote("", 1, 2, kind="gold"))
    for step in range(90):
        if step == 45:
            assert [exclude(each, ["c"]) for each in (store, file_store)] == [1, 1]
        if (screen := session.handle({"action": "next", "name": "abc"[step % 3]}))["item"]:
            screens.append(screen)
        screen = chance.choice([screens[-1], chance.choice(screens)])
        ticket = {"name": screen["name"], "item": screen["item"]["ticket"]}
        seen = (session.handle(ticket | {"action": "open"})["given"] or {}).get("version")
        answer = chance.choice([{"ranks": [1, 2]}, {"ranks": [2, 1]}, {"skipped": True}])
        reply = session.handle(submission(screen, key=str(step), **answer) | {"seen": seen})
        assert reply["done"] == store.done()[screen["name"]]
        if step % 4 == 0:
            assert "error" not in session.handle(ticket | {"action": "unskip"})
        for name in store.done():
            next_id(file_store, name)
        file_store.merge(store.records())
        assert counts(store) == counts(file_store)


def test_an_answer_takes_one_transaction_and_few_queries(postgres_address):
    """On a server each is a round trip, during which every other annotator waits."""
    with Store(postgres_address, "create") as store:
        store.configure(gold_every=0)
        store.add([item("q"), item("r")])
        session, calls = AnnotationSession(store), Counter()
        screen = session.handle({"action": "next", "name": "one"})
        for name in ("begin", "before_cursor_execute"):
            event.listen(store.database.engine, name, lambda *_, name=name: calls.update([name]))
        assert session.handle(submission(screen, ranks=[1, 2]))["done"] == 1
    assert calls["begin"] == 1 and calls["before_cursor_execute"] <= 15
