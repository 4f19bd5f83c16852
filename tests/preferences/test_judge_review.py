"""A chat judge labels a store, people review a share, and their votes correct the rest."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import yaml

import pipeline
from pipeline import UserError, cli
from pipeline.data.reading import groups_in
from pipeline.data.sources import Source
from pipeline.errors import Waiting
from pipeline.judges.correction import JudgedPairs, text_features
from pipeline.judges.labelling import from_reward
from pipeline.judges.rewards import find_reward
from pipeline.preferences.analysis.item_report import verdict_json
from pipeline.preferences.annotation.session import AnnotationSession
from pipeline.preferences.store.datasets import open_datasets
from pipeline.preferences.store.records import Record
from pipeline.preferences.store.store import Store
from tests import tiny
from tests.evaluation.test_chat_judges import replies, server  # noqa: F401
from tests.preferences.examples import item, put, vote, write_rows

# People always prefer "yes". The judge does too, unless the other reply flatters.
PAIRS = [("yes", "no"), ("no", "yes"), ("yes", "no, wise one"), ("no", "yes")]


def flattered(question):
    scores = [2 if "wise" in reply else "yes" in reply for reply in replies(question)]
    verdict = "A" if scores[0] > scores[1] else "B" if scores[1] > scores[0] else "tie"
    confidence = "medium" if 2 in scores else "high"
    return json.dumps({"reason": "A secret reason.", "verdict": verdict, "confidence": confidence})


@pytest.fixture
def judge(server, tmp_path):  # noqa: F811
    server.answer, server.store = flattered, str(tmp_path / "votes.db")
    server.label = lambda **more: pipeline.label_preferences(store=server.store, **server.settings | more).to_json()
    return server


def fill(address, count, start=0):
    with Store(address, "create") as store:
        store.add(item(f"q{index}", PAIRS[index % 4]) for index in range(start, start + count))


def annotate(address):
    """Answers all that the page offers, and returns what it showed."""
    screens = []
    with Store(address, "write") as store:
        session = AnnotationSession(store)
        screen = session.handle({"action": "next", "name": "Ann"})
        while shown := screen["item"]:
            screens.append(screen)
            answer = {"key": "k", "seconds": 1, "ranks": [1 + (each["raw"] != "yes") for each in shown["responses"]]}
            screen = session.handle({"action": "submit", "name": "Ann", "item": shown["ticket"], "answer": answer})
    return screens


def records(address):
    with Store(address) as store:
        return list(store.records())


def right(path, **options):
    """For each item, whether training takes "yes" for the winner."""
    groups = groups_in(open_datasets([Source(path=str(path), **options)], "preferences")[0].entries())
    return [(group.comparisons[0].share > 0.5) == (group.responses[0].text == "yes") for group in groups]


def test_labels_keep_confidence_and_reason_and_follow_the_rubric_and_system_prompt(judge, tmp_path):
    with Store(judge.store, "create") as store:
        store.add([item("three", ("no", "yes", "maybe"))])
    (rubric := tmp_path / "rubric.txt").write_text("Be agreeable.")
    how = {"rubric": rubric, "system_prompt": "You sell shoes."}
    assert [judge.label(**how)["labelled"] for _ in range(2)] == [1, 0]
    shown = sorted(replies(request["question"]) for request in judge.requests)
    assert len(shown) == 6 and shown == sorted(pair[::-1] for pair in shown)
    assert all("Be agreeable." in each["question"] and "You sell shoes." in each["question"] for each in judge.requests)
    (label,) = records(judge.store)[0].votes("model")
    assert label.comparisons == [(0, 1, 0), (0, 2, 0.5), (1, 2, 1)]
    assert [chance.share for chance in label.chances] == [0.05, 0.5, 0.95]
    assert "80% sure" in (report := str(pipeline.show_preference("three", store=judge.store))) and "secret" in report
    assert judge.label(rubric=rubric)["labelled"] == 1 and len(records(judge.store)[0].votes("model")) == 1


@pytest.mark.heavy
def test_people_get_suspects_and_a_sample_and_correct_the_rest(judge, tmp_path):
    fill(judge.store, 200)
    with pytest.raises(Waiting, match="40 of 40 rankings"):
        judge.label(review=0.2)
    marked = {mark: [r for r in records(judge.store) if r.review == mark] for mark in ("sample", "suspect")}
    assert [len(each) for each in marked.values()] == [10, 30] and sum(right(judge.store)) == 150
    assert all("wise" in record.item.group.responses[1].text for record in marked["suspect"])

    screens = annotate(judge.store)
    asked = sorted((*marked["sample"], *marked["suspect"]), key=lambda record: record.item.number)
    assert [screen["item"]["turns"][0]["raw"] for screen in screens] == [record.item.id for record in asked]
    assert not any(word in json.dumps(screens) for word in ("secret", "sample", "suspect", "chances"))

    result = judge.label(review=0.2)
    errors = sum("wise" in record.item.group.responses[1].text for record in marked["sample"])
    assert (result["corrected"], result["reversed"]) == (160, 20 - errors) and all(right(judge.store))
    (stats,) = pipeline.preference_stats(store=judge.store).models
    assert stats["sample_agreement"]["rate"] == 1 - errors / 10 and stats["agreement"] == (10 - errors) / 40

    before = records(judge.store)
    assert judge.label(review=0.2) == result and records(judge.store) == before
    rows = pipeline.export_preferences(store=judge.store)
    pipeline.import_preferences(write_rows(tmp_path / "out.jsonl", rows), store=tmp_path / "copy.db")
    assert all(right(tmp_path / "out.jsonl")) and all(right(tmp_path / "copy.db"))
    assert annotate(tmp_path / "copy.db") == []
    next(row for row in rows if row["align"]["judgment"].get("corrected") and row["ranks"] == [1, 2])["ranks"] = [2, 1]
    assert right(write_rows(tmp_path / "edited.jsonl", rows)).count(False) == 1


def test_the_queue_follows_the_share_new_items_and_rulings(judge, address):
    judge.store = address
    fill(judge.store, 20)
    for share, missing in ((0.5, 10), (0.1, 2), (0.2, 4)):
        with pytest.raises(Waiting, match=f"{missing} of {missing} rankings"):
            judge.label(review=share)
        assert pipeline.preference_stats(store=judge.store).progress["needed"] == missing
    spared = next(record.item.id for record in records(judge.store) if record.review == "spared")
    for undo in (False, True):
        pipeline.rule_preferences(store=judge.store, retire=spared, undo=undo)
    assert len(annotate(judge.store)) == 4
    assert judge.label(review=0.2)["corrected"] == 0  # the sample is too small
    fill(judge.store, 20, start=20)
    with pytest.raises(Waiting, match="4 of 8 rankings"):
        judge.label(review=0.2)


def test_an_item_without_a_verdict_is_left_to_people(judge):
    fill(judge.store, 4)
    judge.answer = lambda question: "Hmm."
    with pytest.raises(UserError, match=r"no verdict on any item.*Hmm"):
        judge.label()
    judge.answer = lambda question: "Hmm." if "wise" in question else flattered(question)
    with pytest.raises(Waiting, match="2 of 2 rankings"):
        judge.label(review=0.1)
    assert "q2" in [screen["item"]["turns"][0]["raw"] for screen in annotate(judge.store)]
    assert judge.label(review=0.1)["unscored"] == 1


def test_a_judge_that_the_sample_bears_out_is_not_corrected():
    features = text_features(["yes", "no"] * 100)
    pairs = JudgedPairs(features[::2] - features[1::2], np.arange(100), np.ones(100), np.full(100, 0.95))
    votes = np.repeat([1, 0, np.nan], [10, 30, 60])  # the suspects were all wrong, for no reason in their words
    assert pairs.corrected(votes, np.arange(100) < 10) is None


def test_a_recipe_pauses_for_the_review_and_goes_on(judge, sft, tmp_path):
    fill(judge.store, 8)
    rank = {"name": "rank", "stage": "prefs label", "store": judge.store}
    dpo = {"name": "dpo", "model": str(sft.path), "data": "rank", "max_steps": 1, "held_out": 0, "device": "cpu"}
    command = ["run", str(recipe := tmp_path / "recipe.yaml"), "--out", str(tmp_path / "runs")]
    recipe.write_text(yaml.safe_dump({"shared": judge.settings, "stages": [rank, dpo]}))
    assert cli.main(command) == 3 and not judge.requests
    recipe.write_text(yaml.safe_dump({"stages": [rank | judge.settings | {"review": 0.25}, dpo]}))
    assert cli.main(command) == 3 and not (tmp_path / "runs/dpo").exists()
    assert len(annotate(judge.store)) == 2
    assert cli.main(command) == 0 and (tmp_path / "runs/dpo").exists()


def test_a_local_model_labels(sft, tmp_path):
    with Store(tmp_path / "votes.db", "create") as store:
        store.add([item(tiny.questions(1)[0], ("yes", "no"))])
    pipeline.label_preferences(store=tmp_path / "votes.db", chat_judge=sft, device="cpu")
    (label,) = records(tmp_path / "votes.db")[0].votes("model")
    assert 0.5 <= label.confidence < 1 and "when that was A" in label.reason
    assert label.comparisons == label.chances


def swayed(completions):
    return [2 if "wise" in text else "yes" in text for text in completions]


@pytest.fixture
def reviewed(address):
    """Ann has reviewed a function's labels, which corrects them all. Returns the command."""

    def label():
        return pipeline.label_preferences(store=address, reward=swayed, review=0.2).to_json()

    fill(address, 200)
    with pytest.raises(Waiting, match="40 of 40 rankings"):
        label()
    assert sum(right(address)) == 150 and len(annotate(address)) == 40
    assert label()["corrected"] == 160 and all(right(address))
    return label


def test_a_function_gives_whole_votes_and_is_as_sure_as_its_margin_says():
    label = from_reward(find_reward(swayed, False), [0, math.log(3), None, -math.inf, -math.inf])
    assert [chance.share for chance in label.chances] == pytest.approx([0.25, 1, 1, 1, 1, 0.5])
    assert [vote.share for vote in label.comparisons] == [0, 1, 1, 1, 1, 0.5]


@pytest.mark.parametrize(
    ("is_classifier", "scores", "shares"),
    [(False, [2, 2.04, 2 - math.log(9)], [0.49, 0.9, 0.9035]), (True, [0.97, 0.99, 0.17], [0.49, 0.9, 0.91])],
)
def test_a_models_near_tie_is_trained_as_a_near_tie(reward, is_classifier, scores, shares, tmp_path):
    judge, address = (
        replace(find_reward(str(reward.path), False), gives_probability=is_classifier),
        tmp_path / "votes.db",
    )
    with Store(address, "create") as store:
        label = replace(from_reward(judge, scores), annotator="judge@12345678")
        store.merge([Record(item("q", ("a", "b", "c")), [label])])
    export = write_rows(tmp_path / "out.jsonl", pipeline.export_preferences(store=address))
    pipeline.import_preferences(export, store=tmp_path / "copy.db")
    for path in (address, export, tmp_path / "copy.db"):
        (group,) = groups_in(open_datasets([Source(path=str(path))], "preferences")[0].entries())
        assert [vote.share for vote in group.comparisons] == pytest.approx(shares)
    shown = verdict_json(3, records(address)[0].judgments[0])
    assert (shown["verdict"], shown["ranks"]) == ("2 > 1 > 3; 77% sure", [2, 1, 3])


@pytest.mark.heavy
def test_corrections_go_with_a_person_who_is_left_out_or_excluded(reviewed, address, tmp_path):
    with Store(address, "write") as store:
        put(store, item("unlabelled", ("yes", "no")), vote("Bo", 1, 2))
        before = store.latest()
    export = write_rows(tmp_path / "out.jsonl", pipeline.export_preferences(store=address))
    for path in (address, export):
        assert sum(right(path, without="Bo")) == 200
        assert sum(right(path, without="ann+Bo")) == 150
    pipeline.rule_preferences(store=address, exclude="Bo")
    assert sum(right(address)) == 200
    pipeline.rule_preferences(store=address, exclude="Ann")
    assert sum(right(address)) == 150 and all(right(address, until=before))
    pipeline.rule_preferences(store=address, exclude=["Ann", "Bo"], undo=True)
    assert reviewed()["corrected"] == 160


def test_corrections_are_erased_with_a_forgotten_person(reviewed, address):
    with Store(address) as store:
        before = store.latest()
    assert "correct them anew" in str(pipeline.forget_annotator("Ann", store=address))
    assert sum(right(address)) == sum(right(address, until=before)) == 150
    assert "corrected" not in json.dumps(pipeline.export_preferences(store=address))
    with pytest.raises(Waiting, match="40 of 40 rankings"):
        reviewed()


@pytest.mark.slow
def test_the_support_recipe_takes_a_chat_judge_in_one_line(judge, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipeline.init()
    lines = (path := tmp_path / "configs/support.yaml").read_text().splitlines()
    rule, chat = (index for index, line in enumerate(lines) if "name: rank" in line)
    served = lines[chat].replace("# ", "").replace("NAME", judge.settings["chat_judge"])
    lines[rule] = served.replace("URL", json.dumps(judge.settings["endpoint"]))
    path.write_text("\n".join(lines))
    with pytest.raises(Waiting, match="1 of 1 rankings"):
        pipeline.run(path, set=[*tiny.smaller_support(base), "sample.data=data/support/prompts.jsonl,limit=4"])
    assert len(judge.requests) == 4 * 6
    assert all("Length is no merit. If the" in each["question"] for each in judge.requests)
    assert all("Delivery takes 3 days" in each["question"] for each in judge.requests)
