"""A store of format 1, in SQLite and in PostgreSQL."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import delete, insert

import pipeline
from pipeline.preferences.annotation.access import Access
from pipeline.preferences.review.session import ReviewSession
from pipeline.preferences.store import assignment, rulings, schema
from pipeline.preferences.store.links import Link
from pipeline.preferences.store.records import RANKABLE, Judgment
from pipeline.preferences.store.store import Store
from tests.preferences.examples import item, next_id, put, write_rows

ROWS = [
    {"prompt": "q", "chosen": "a", "rejected": "b", "annotator": "Ann Lee"},
    {"prompt": "q", "chosen": "b", "rejected": "a", "annotator": "ann lee"},
    {"prompt": "r", "chosen": "a", "rejected": "b", "answer": "old"},
]
TABLES = schema.state, schema.items, schema.judgments, schema.queue, schema.annotators


@pytest.fixture
def old(address, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "VERSION", "1")
        Store(tmp_path / "dump.db", "create").close()
        with closing(sqlite3.connect(tmp_path / "dump.db")) as dump:
            dump.executescript("DELETE FROM state;" + Path(__file__).with_name("version_1_imported.sql").read_text())
        with Store(tmp_path / "dump.db") as dump, dump.database.connect() as source:
            rows = {table: [row._asdict() for row in source.execute(table.select())] for table in TABLES}
        with Store(address, "create") as store, store.database.write() as target:
            target.execute(delete(schema.state))
            for table in TABLES:
                target.execute(insert(table), rows[table])
    return address


def version(address):
    with Store(address) as store, store.database.connect() as connection:
        return store.database.version(connection)


def test_reading_leaves_it_as_it_is_and_writing_keeps_every_vote(old):
    before = pipeline.export_preferences(store=old)
    assert [(row["prompt"], row["ranks"]) for row in before] == [("q", [2, 1]), ("r", [1, 2])]
    assert [earlier["annotator"] for earlier in before[0]["align"]["superseded"]] == ["Ann Lee"]
    assert (pipeline.check_data(old).stats.kept, version(old)) == (2, "1")
    with Store(old, "write") as store:
        assert (store.progress().collected, store.done()) == (2, {"Ann Lee": 1})
        assert next_id(store, "Bo") == ids(store)[0]
    assert (pipeline.export_preferences(store=old), version(old)) == (before, schema.VERSION)


@pytest.mark.parametrize("start", ["1", "2"])
def test_an_upgraded_store_has_links_and_its_people_keep_their_names(old, start, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "VERSION", start)
        Store(old, "write").close()
    assert (version(old), pipeline.check_data(old).stats.kept) == (start, 2)
    (link,) = pipeline.annotate(store=old, invite_known=True, serve=False).to_json()["people"].values()
    with Store(old, "write") as store:
        access = Access(store)
        assert access.handle(Link("shared"), {"action": "join", "name": "ann lee", "browser_key": "0" * 32})["taken"]
        screen = access.handle(access.identify(link.partition("=")[2]), {"action": "next"})
    assert (screen["name"], screen["done"]) == ("Ann Lee", 1)


def test_what_it_imported_before_is_not_added_again(old, tmp_path):
    result = pipeline.import_preferences(write_rows(tmp_path / "rows.jsonl", ROWS), store=old)
    assert (result.new_judgments, result.corrected) == (0, 0)
    changed = [ROWS[0], ROWS[2] | {"answer": "new"}]
    result = pipeline.import_preferences(write_rows(tmp_path / "rows.jsonl", changed), store=old)
    assert (result.new_judgments, result.corrected) == (1, 1)
    first, second = pipeline.export_preferences(store=old)
    assert (first["ranks"], second["answer"]) == ([1, 2], "new")


def test_the_lead_can_look_without_changing_it_and_then_rule_and_forget(old):
    with Store(old) as store, Store(old) as other_reader:
        session = ReviewSession(store)
        assert session.handle({"action": "items", "kind": "settled"})["rows"] == []
        assert [len(session.handle({"action": "item", "item": id})["votes"]) for id in ids(store)] == [2, 1]
        assert (session.handle({"action": "figures"})["figures"]["items"]["total"], version(old)) == (2, "1")
        assert session.handle({"action": "exclude", "name": "ANN LEE"}) == {"changed": 1}
        assert (version(old), [ruling.name for ruling in other_reader.exclusions()]) == (schema.VERSION, ["Ann Lee"])
        assert (
            session.handle({"action": "figures"})["figures"]["progress"]["collected"],
            pipeline.check_data(old).stats.kept,
        ) == (1, 1)
        session.store.close()
    assert pipeline.forget_annotator("Ann Lee", store=old).values["judgments"] == 2
    assert "lee" not in repr(pipeline.export_preferences(store=old)).lower()


def ids(store):
    return [record.item.id for record in store.records()]


def test_its_lone_responses_are_queued_for_thumbs(old, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "VERSION", "1")
        patch.setattr(assignment, "SHOWN", RANKABLE)
        patch.setattr(rulings, "exclusions", lambda _: [])
        with Store(old, "write") as store:
            store.add([item("unjudged", ["a"]), item("prompt alone", [])])
            put(store, item("bad", ["a"]), Judgment("Ann Lee", all_bad=True))
            assert store.progress() == assignment.Progress(4, 3)  # the plan asks for two people
    with Store(old, "write") as store:
        assert store.progress() == assignment.Progress(8, 3)
        store.configure(people_per_item=1)
        assert [next_id(store, "Bo"), next_id(store, "Cy")] == ["unjudged", None]
