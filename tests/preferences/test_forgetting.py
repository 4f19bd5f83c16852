"""`prefs forget`."""

import pytest
from sqlalchemy import delete

import pipeline
from pipeline import UserError, cache, forget_annotator
from pipeline.data.sources import Source
from pipeline.preferences.store import forgetting, schema
from pipeline.preferences.store.datasets import pinned
from pipeline.preferences.store.links import Links
from pipeline.preferences.store.records import Record
from pipeline.preferences.store.ruling_changes import exclude
from tests.preferences.examples import item, next_id, put, vote, write_rows

TRACES = (b"zelda", b"her own words", b"her remark")


def fill(store, address, folder):
    store.configure(people_per_item=2)
    hers = {"written": "her own words " * 1000, "comment": "her remark"}
    store.merge(Record(item(f"q{n}"), [vote("Zelda Z", 1, 2, **hers), vote("Bo", 2, 1)]) for n in range(20))
    put(store, item("q0"), vote("zelda  z", 2, 1))
    rows = [{"id": "sheet", "prompt": "p", "chosen": "a", "rejected": "b", "who": "ZELDA Z", "answer": "42"}]
    pipeline.import_preferences(f"{write_rows(folder / 'zelda.jsonl', rows)},annotator=who", store=address)
    (folder / "zelda.jsonl").unlink()
    store.add([item("held")])
    next_id(store, "Zelda Z")
    return Links(store).issue("key", "person", "Zelda Z")


def traces(store, folder):
    """In every file of a SQLite store and of the cache, or in every table and statistic of PostgreSQL."""
    content = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    if not store.database.is_file:
        statistics = (
            "SELECT most_common_vals::text, histogram_bounds::text FROM pg_stats WHERE schemaname = current_schema"
        )
        with store.database.connect() as connection:
            rows = [connection.execute(table.select()).all() for table in schema.metadata.tables.values()]
            content += repr(
                [list(map(tuple, part)) for part in (*rows, connection.exec_driver_sql(statistics))]
            ).encode()
    return [trace for trace in TRACES if trace in content.lower()]


def cache_entry():
    return cache.folder_entry(
        "tokens", "key", lambda folder: (folder / "rows").write_text("Zelda Z"), lambda folder: folder
    )


@pytest.mark.parametrize("was_excluded", [False, True])
def test_nothing_of_the_person_is_left_and_all_else_is(store, address, tmp_path, was_excluded):
    token = fill(store, address, tmp_path)
    if was_excluded:
        exclude(store, ["Zelda Z"])
    store.analyse()
    cache_entry()
    cache.write_value("answers", "key", "costly")
    assert traces(store, tmp_path) == list(TRACES)
    result = forget_annotator("zelda z", store=address).values
    assert (result["judgments"], result["cache_entries"], result["mentions"]) == (22, 1, 0)
    assert traces(store, tmp_path) == []
    assert (Links(store).find(token), cache.read_value("answers", "key")) == (None, "costly")
    assert (store.done(), store.progress().collected, next_id(store, "Cy")) == ({"Bo": 20}, 20, "q0")
    assert store.find(["sheet"])["sheet"].item.group.columns == {"who": None, "answer": "42"}
    with pytest.raises(UserError, match="append-only"), store.database.write() as connection:
        connection.execute(delete(schema.judgments))
    with pytest.raises(UserError, match="has no person"):
        forget_annotator("zelda z", store=address)


def test_an_interrupted_erasure_is_finished_by_repeating_it(file_store, tmp_path, monkeypatch):
    fill(file_store, file_store.name, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(forgetting, "rewrite", lambda _: 1 / 0)
        forget_annotator("Zelda Z", store=file_store.name)
    assert traces(file_store, tmp_path)
    with cache.in_use():
        entry = cache_entry()
        with pytest.raises(UserError, match="in use by a running stage"):
            forget_annotator("Zelda Z", store=file_store.name)
        assert entry.exists()
    forget_annotator("Zelda Z", store=file_store.name)
    assert traces(file_store, tmp_path) == []


def test_what_it_cannot_erase_is_reported(file_store, capsys):
    file_store.merge([Record(item("q"), [vote("Zelda", 1, 2), vote("Bo", 1, 2, comment="Zelda is right")])])
    before = file_store.latest()
    assert "still part of 1 other" in str(forget_annotator("Zelda", store=file_store.name))
    pinned([Source(path=file_store.name, until=before)])
    assert "has forgotten a person since number 3" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "count"), [("Ann", 3), ("张伟", 1)], ids=ascii)
def test_a_name_inside_another_word_is_no_mention(store, name, count):
    prompts = ["Annual planning", "Ask\nANN's team", "请问Ann", "ann_2.csv", "是张伟a"]
    store.merge(Record(item(prompt, id=str(n)), [vote(name, 1, 2)]) for n, prompt in enumerate(prompts))
    assert forgetting.forget(store, name).mentions == count


def test_a_reference_answer_that_equals_the_name_stays(file_store, tmp_path):
    rows = [{"prompt": f"q{n}", "chosen": "a", "rejected": "b", "annotator": "1", "answer": n} for n in (1, 2)]
    pipeline.import_preferences(write_rows(tmp_path / "rows.jsonl", rows), store=file_store.name)
    forget_annotator(1, store=file_store.name)
    assert [record.item.group.columns for record in file_store.records()] == [{"answer": 1}, {"answer": 2}]
