"""People as the judge, through a store, and a reward's veto."""

import json
import math
import re

import pytest

import pipeline
from pipeline import UserError
from pipeline.data.group import Comparison
from pipeline.errors import Waiting
from pipeline.preferences.annotation.session import AnnotationSession
from pipeline.preferences.store.records import Judgment
from pipeline.preferences.store.store import Store
from tests import tiny
from tests.evaluation.examples import shares
from tests.preferences.examples import put


def vote(address, name, count=None, kind="human", contrary=False):
    with Store(address, "write") as store:
        for record in list(store.records())[:count]:
            first, second = tiny.says_yes([response.text for response in record.item.group.responses])
            lead = second - first if contrary else first - second
            put(store, record.item, Judgment(name, [Comparison(1, 0, (1 - lead) / 2)], kind))


def test_people_judge_through_a_store(evaluate, by_rule, tmp_path):
    settings = {"store": tmp_path / "votes.db", "out": tmp_path / "eval"}
    different = 40 - by_rule["models"][0]["identical"]
    with pytest.raises(Waiting, match=f"{different} blind pairs .* annotate --store"):
        evaluate(**settings)
    vote(settings["store"], "a reward", kind="model")
    with pytest.raises(Waiting):
        evaluate(**settings)

    vote(settings["store"], "first", count=6)
    early = evaluate(**settings)
    (model,) = early["models"]
    assert (model["win_rate"]["count"], model["identical"]) == (
        round(40 * 6 / different),
        round(40 * 6 / different) - 6,
    )
    assert "Collect votes" in str(early["output"])
    with pytest.raises(Waiting, match=r"until every pair has a vote\. Collect votes"):
        evaluate(**settings, require="no-worse")

    vote(settings["store"], "first")
    assert shares(evaluate(**settings)) == shares(by_rule)
    vote(settings["store"], "second")
    vote(settings["store"], "third", contrary=True)
    assert shares(evaluate(**settings)) == pytest.approx([(1 + share) / 3 for share in shares(by_rule)])
    with Store(settings["store"]) as store:
        assert len(list(store.records())) == different
    with pytest.raises(UserError, match="holds no"):
        pipeline.convert_data(data=settings["store"], to="pairs")  # these votes are never trained on


def test_the_pairs_of_all_models_are_offered_at_once_and_blind(evaluate, base, dpo, tmp_path):
    with pytest.raises(Waiting):
        evaluate(model=[dpo, base], store=tmp_path / "votes.db", max_prompts=12)
    with Store(tmp_path / "votes.db", "write") as store:
        assert {record.item.origins[0]["model"] for record in store.records()} == {"dpo", base.name}
        desk = AnnotationSession(store)
        screen = desk.handle({"action": "next", "name": "first"})
        while item := screen["item"]:
            assert not re.search(f"dpo|sft|{base.name}", json.dumps(item))
            ranks = [1 if re.search(r'"yes', json.dumps(response)) else 2 for response in item["responses"]]
            answer = {"key": "once", "seconds": 1, "ranks": ranks}
            screen = desk.handle({"action": "submit", "name": "first", "item": item["ticket"], "answer": answer})
        assert {tuple(record.judgments[0].shown) for record in store.records()} == {(0, 1), (1, 0)}
    voted, ruled = (
        evaluate(model=[dpo, base], max_prompts=12, **judge)["samples"]
        for judge in ({"store": tmp_path / "votes.db"}, {"judge": tiny.says_yes})
    )
    assert [row["shares"] for row in voted] == [row["shares"] for row in ruled]


def test_a_veto_loses(evaluate, by_rule):
    report = evaluate(judge=lambda completions: [0 if good else -math.inf for good in tiny.says_yes(completions)])
    assert shares(report) == shares(by_rule)
