"""Who gets which item, through the requests that the page sends."""

import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from pipeline.preferences.annotation.session import AnnotationSession
from pipeline.preferences.annotation.tickets import ticket_for
from pipeline.preferences.store import assignment
from pipeline.preferences.store.store import Store
from tests.preferences.examples import answer, ask, item, next_id, put, shown, vote


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(minute=0, time=lambda: 60 * clock.minute)
    monkeypatch.setattr("pipeline.preferences.store.answers.time", clock)
    return clock


def recounted(store):
    with store.database.connect() as connection:
        return assignment.progress(connection, store.plan())


def work_through(store, name):
    session, seen = AnnotationSession(store), []
    screen = ask(session, "next", name)
    while screen["item"]:
        seen.append(shown(session, screen))
        ranking = {"key": "k", "seconds": 1, "ranks": [1, 2]}
        screen = ask(session, "submit", name, item=screen["item"]["ticket"], answer=ranking)
    return seen


def test_an_item_is_held_until_its_lease_runs_out(store, clock):
    store.add([item("q"), item("r")])
    session = AnnotationSession(store)
    assert [next_id(store, name) for name in ("one", "one", "two")] == ["q", "q", "r"]
    clock.minute = 20
    ask(session, "renew", "TWO")
    clock.minute = 29
    assert next_id(store, "three") is None
    clock.minute = 31
    assert next_id(store, "three") == "q"
    clock.minute = 32
    ask(session, "renew", "one")
    assert [next_id(store, name) for name in ("three", "one")] == ["q", None]
    clock.minute = 33
    assert next_id(store, "three") == "q"


def test_a_late_answer_is_still_stored(store, clock):
    store.add([item("q")])
    assert next_id(store, "one") == "q"
    clock.minute = 31
    assert next_id(store, "two") == "q"
    answer(store, "two", "q", 1, 2)
    answer(store, "one", "q", 2, 1)
    assert (len(next(store.records()).votes("human")), store.progress().collected) == (2, 1)


def test_a_skipped_item_goes_to_someone_else(store):
    store.add([item("q")])
    assert answer(store, "one", next_id(store, "one")) is None
    assert work_through(store, "two") == ["q"]
    assert next_id(store, "three") is None
    answer(store, "two", "q")
    assert work_through(store, "three") == ["q"]
    assert store.done() == {"one": 0, "two": 0, "three": 1}


def test_an_imported_vote_ends_its_voter_s_lease_and_no_other(store):
    store.configure(people_per_item=2)
    store.add([item("q"), item("r")])
    assert [next_id(store, name) for name in ("one", "two")] == ["q", "q"]
    put(store, item("q"), vote("one", 1, 2))
    assert [next_id(store, name) for name in ("three", "one", "two")] == ["r", "r", "q"]
    store.configure(people_per_item=5)
    put(store, item("r"), vote("one", 1, 2))
    assert next_id(store, "one") is None


def test_finished_people_get_new_work_with_evaluation_first(store):
    store.add([item("q"), item("none", []), item("many", "abcdefghij")])
    assert (work_through(store, "one"), work_through(store, "two")) == (["q"], [])
    store.configure(people_per_item=2)
    store.add([item("r"), item("blind", collection="trial")])
    assert (work_through(store, "one"), work_through(store, "two")) == (["blind", "r"], ["blind", "q", "r"])


def test_everyone_gets_one_gold_item_in_each_run_of_items(store):
    store.configure(gold_every=4)
    store.add([item(f"q{index}") for index in range(9)])
    for index in range(2):
        put(store, item(f"gold{index}"), vote("", 1, 2, kind="gold"))
    for people, name in enumerate(("one", "two"), 1):
        store.configure(people_per_item=people)
        seen = work_through(store, name)
        assert len(seen) == len(set(seen)) == 11
        assert [sum("gold" in item_id for item_id in seen[start : start + 4]) for start in (0, 4, 8)] == [1, 1, 0]


def test_people_at_once_fill_every_item_exactly(store, address):
    store.configure(people_per_item=3)
    store.add([item(f"q{index}") for index in range(12)])

    def annotate(name):
        with Store(address, "write") as worker_store:
            return work_through(worker_store, name)

    with ThreadPoolExecutor(6) as pool:
        seen = list(pool.map(annotate, "abcdef"))
    assert all(len(ids) == len(set(ids)) for ids in seen)
    assert Counter(item_id for ids in seen for item_id in ids) == {f"q{index}": 3 for index in range(12)}


def test_random_work_follows_a_plain_model_of_the_queue(store, clock):
    chance, ids, people = random.Random(0), [f"q{index}" for index in range(14)], "abcde"
    store.configure(people_per_item=2, lease_minutes=5)
    store.add(map(item, ids))
    session = AnnotationSession(store)
    answers, held, has_ranked = defaultdict(dict), {}, set()

    def lease(name):
        taken = Counter(id for other, (id, until) in held.items() if other != name and until > clock.minute)
        with_room = [id for id in ids if sum(answers[id].values()) + taken[id] < 2]
        held_id, _ = held.pop(name, (None, None))
        leased = held_id if held_id in with_room else next((id for id in with_room if name not in answers[id]), None)
        if leased:
            held[name] = leased, clock.minute + 5
        return leased

    def give(name, id, is_ranked):
        answers[id][name] = is_ranked
        if is_ranked:
            has_ranked.add((name, id))
        if name in held and held[name][0] == id:
            del held[name]

    for clock.minute in range(150):
        name = chance.choice(people)
        leased = lease(name)
        assert next_id(store, name) == leased
        # People also walk away, skip, go back to take a vote back, and undo a skip.
        earlier = [id for id in ids if name in answers[id]]
        if target := chance.choice([None, leased, leased, earlier and chance.choice(earlier)]):
            is_ranked = chance.random() < 0.7
            give(name, target, is_ranked)
            assert answer(store, name, target, *([1, 2] if is_ranked else [])) == lease(name)
            if not is_ranked and chance.random() < 0.4:
                ticket = ticket_for(session.site.secret, name, store.find([target])[target].item)
                ask(session, "unskip", name, item=ticket)
                if (name, target) in has_ranked:
                    give(name, target, True)
                else:
                    held[name] = target, clock.minute + 5
    assert store.done() == {name: sum(given.get(name, 0) for given in answers.values()) for name in people}
    assert store.progress().collected == sum(min(2, sum(given.values())) for given in answers.values())
    put(store, item("q0"), vote("", 1, 2, kind="gold"))
    assert store.progress() == recounted(store) and store.progress().needed == 26
    store.configure(people_per_item=1)
    assert store.progress() == recounted(store) and store.progress().needed == 13
