import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from pipeline.preferences.store import assignment
from pipeline.preferences.store.records import Judgment
from pipeline.preferences.store.store import Store
from tests.preferences.examples import item, vote

MINUTE = 60


def recounted(store):
    with store.database.connect() as connection:
        return assignment.progress(connection, store.plan())


def work_through(store, name):
    seen = []
    while leased := store.lease(name):
        store.submit(leased, vote(name, 1, 2))
        seen.append(leased.id)
    return seen


def test_an_item_is_held_until_its_lease_runs_out(store):
    store.add([item("q"), item("r")])
    assert [store.lease(name, now=0).id for name in ("one", "one", "two")] == ["q", "q", "r"]
    store.renew("two", now=20 * MINUTE)
    assert store.lease("three", now=29 * MINUTE) is None
    assert store.lease("three", now=31 * MINUTE).id == "q"
    store.renew("one", now=32 * MINUTE)
    assert store.lease("one", now=32 * MINUTE) is None
    assert store.lease("three", now=33 * MINUTE).id == "q"


def test_a_late_answer_is_still_stored(store):
    store.add([item("q")])
    late, fresh = store.lease("one", now=0), store.lease("two", now=31 * MINUTE)
    assert store.submit(fresh, vote("two", 1, 2)) and store.submit(late, vote("one", 2, 1))
    assert (len(next(store.records()).votes("human")), store.progress().collected) == (2, 1)


def test_a_skipped_item_goes_to_someone_else(store):
    store.add([item("q")])
    store.submit(store.lease("one"), Judgment("one", skipped=True))
    assert store.lease("one") is None
    assert work_through(store, "two") == ["q"]
    assert store.lease("three") is None
    store.submit(item("q"), Judgment("two", skipped=True))
    assert work_through(store, "three") == ["q"]
    assert store.done() == {"one": 0, "two": 0, "three": 1}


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
        store.submit(item(f"gold{index}"), vote("", 1, 2, kind="gold"))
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


def test_random_work_follows_a_plain_model_of_the_queue(store):
    chance, ids, people = random.Random(0), [f"q{index}" for index in range(14)], "abcde"
    store.configure(people_per_item=2, lease_minutes=5)
    store.add(map(item, ids))
    answers, held = defaultdict(dict), {}
    for step in range(150):
        now, name = step * MINUTE, chance.choice(people)
        taken = Counter(item_id for other, (item_id, until) in held.items() if other != name and until > now)
        free = [
            item_id
            for item_id in ids
            if name not in answers[item_id] and sum(answers[item_id].values()) + taken[item_id] < 2
        ]
        held_id = held.pop(name, (None,))[0]
        expected = held_id if held_id in free else next(iter(free), None)
        leased = store.lease(name, now)
        assert (leased and leased.id) == expected
        if leased:
            held[name] = expected, now + 5 * MINUTE
        # People also walk away, skip, and go back to take a vote back.
        earlier = [item_id for item_id in ids if name in answers[item_id]]
        if target := chance.choice([None, expected, expected, earlier and chance.choice(earlier)]):
            answers[target][name] = ranked = chance.random() < 0.7
            store.submit(item(target), vote(name, 1, 2) if ranked else Judgment(name, skipped=True))
            if target == expected:
                del held[name]
    assert store.progress().collected == sum(min(2, sum(given.values())) for given in answers.values())
    store.submit(item("q0"), vote("", 1, 2, kind="gold"))
    assert store.progress() == recounted(store) and store.progress().needed == 26
    store.configure(people_per_item=1)
    assert store.progress() == recounted(store) and store.progress().needed == 13
