"""The whole loop: sample, rank, and train on the store, with no export between."""

import json
from urllib.parse import urlsplit

import pytest

from pipeline import UserError, check_data, convert_data, label_preferences, sample, score
from pipeline.data.group import assistant, user
from pipeline.data.sources import Source, content_hash
from pipeline.preferences.annotation.session import AnnotationSession
from pipeline.preferences.store.snapshot import as_files
from pipeline.preferences.store.store import Store
from tests import tiny
from tests.preferences.examples import item, vote

COUNT = 12


def rank_all(address, name, best, **more):
    """Answer as the page does, knowing only what it shows."""
    with Store(address, "write") as store:
        session = AnnotationSession(store)
        screen = session.handle({"action": "next", "name": name})
        while shown := screen["item"]:
            ranks = [1 if response["raw"] == best else 2 for response in shown["responses"]]
            answer = {"key": "k", "seconds": 1, "ranks": ranks} | more
            screen = session.handle({"action": "submit", "name": name, "item": shown["number"], "answer": answer})


@pytest.fixture(scope="module")
def speakers(stage, sft, tmp_path_factory):
    """A model that always says yes, and one that always says no."""

    def saying(word):
        rows = [{"prompt": prompt, "response": word} for prompt in tiny.questions(COUNT)]
        data = tiny.write_rows(tmp_path_factory.mktemp(word) / "rows.jsonl", rows)
        return stage("sft", sft, data=data, max_steps=20, held_out=0)

    return [saying("yes"), saying("no")]


@pytest.fixture
def fill(speakers, files):
    """Every item is yes against no. One person prefers yes; another, and a model, prefer no."""

    def run(address):
        data = f"{files / 'rankings.jsonl'},limit={COUNT}"
        added = sample(model=speakers, data=data, store=address, temperature=0, max_new_tokens=6, device="cpu")
        with Store(address, "write") as store:
            store.configure(people_per_item=2)
        rank_all(address, "annotator-1", "yes")
        rank_all(address, "annotator-2", "no")
        labelled = label_preferences(reward=lambda completions: [text == "no" for text in completions], store=address)
        print(added, labelled, json.dumps([added.to_json(), labelled.to_json()]))

    return run


def yes_wins(reward, folder):
    rows = [{"prompt": prompt, "responses": ["yes", "no"]} for prompt in tiny.questions(COUNT)]
    scored = score(reward=reward, data=tiny.write_rows(folder / "yes_no.jsonl", rows), device="cpu")
    return sum(row["scores"][0] > row["scores"][1] for row in scored) / len(rows)


def test_a_reward_learns_the_votes_that_are_not_left_out(fill, stage, sft, tmp_path):
    fill(store := str(tmp_path / "votes.db"))
    found = {}
    for options in ("", ",without=annotator-2,labels=human"):
        trained = stage("reward", sft, data=store + options, max_steps=20, held_out=0)
        found[options] = trained.manifest["rows"]["kept"], yes_wins(trained, tmp_path)
    assert list(found.values()) == [(3 * COUNT, 0), (COUNT, 1)]


@pytest.mark.parametrize(("name", "use"), [("dpo", "preferences"), ("sft", "demonstrations")])
def test_the_manifest_names_the_snapshot_and_later_votes_do_not_change_it(fill, stage, sft, tmp_path, name, use):
    fill(store := str(tmp_path / "votes.db"))
    settings = {"max_steps": 1, "held_out": 0, "out": tmp_path / "out"}
    first = stage(name, sft, data=f"{store},labels=human", **settings)
    (snapshot,) = as_files([Source(path=store, labels="human")], use)
    until = 4 * COUNT  # each item, and its three judgments
    assert first.manifest["data"] == [
        {"path": store, "labels": "human", "until": until, "hash": content_hash(snapshot)}
    ]
    with Store(store, "write") as opened:
        opened.submit(item("late"), vote("annotator-1", 1, 2))
    assert stage(name, sft, data=f"{store},labels=human,until={until}", **settings).manifest == first.manifest
    with pytest.raises(UserError, match="data has changed"):
        stage(name, sft, data=f"{store},labels=human", **settings)


def test_a_password_reaches_no_output_and_no_log(fill, stage, sft, postgres_address, tmp_path, capfd):
    fill(postgres_address)
    trained = stage("reward", sft, data=postgres_address, max_steps=1, held_out=0)
    password = urlsplit(postgres_address).password
    assert trained.manifest["data"][0]["path"] == postgres_address.replace(password, "***")
    written = [path for folder in (trained.path, tmp_path) for path in folder.rglob("*") if path.is_file()]
    assert [path.name for path in written if password.encode() in path.read_bytes()] == []
    printed = "".join(capfd.readouterr())
    assert "align:***@" in printed and password not in printed


def test_sft_and_dpo_train_on_a_written_answer(file_store, base):
    file_store.add([item("Well?", ["yes", "no"])])
    rank_all(file_store.name, "annotator-1", "yes", all_bad=True, written="hello")
    for name, expected in (("sft", ["hello"]), ("dpo", ["yes", "no", "hello"])):
        example = check_data(file_store.name, stage=name, model=base).example
        trained = [span.text for sequence in example for span in sequence if span.trained]
        assert trained == [f"{text}<|im_end|>" for text in expected]
    pairs = [(row["chosen"], row["rejected"]) for row in convert_data(file_store.name, to="pairs")]
    assert pairs == [([assistant(a)], [assistant(b)]) for a, b in (("yes", "no"), ("hello", "yes"), ("hello", "no"))]


def test_check_and_convert_read_a_store_as_a_stage_does(store, address, capsys):
    store.add([item("open")])
    with pytest.raises(UserError, match=r"no rankings to train on.*align annotate"):
        check_data(address)
    store.submit(item("q"), vote("annotator-1", 2, 1))
    store.submit(item("q"), vote("judge", 1, 1, kind="model"))
    report = check_data(address).to_json()
    assert (report["stage"], report["accepted"], report["rows"], report["kept"]) == ("dpo", True, 2, 2)
    assert capsys.readouterr().err.count("until=4") == 1
    assert check_data(address, stage="ppo").stats.kept == 2
    assert convert_data(address, to="messages") == [{"messages": [user("q"), assistant("b")]}]
    assert convert_data(f"{address},labels=human", to="groups") == [
        {"prompt": "open", "responses": ["a", "b"]},
        {"prompt": "q", "responses": ["a", "b"], "ranks": [2, 1], "annotator": "annotator-1"},
    ]
