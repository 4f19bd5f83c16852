"""An environment of the user's own, from sampled episodes to the next stages, in fewer bits and on two processes."""

import json
import shutil
import threading
from pathlib import Path

import pytest

import pipeline
from pipeline.commands.sample_draws import flaw
from pipeline.data.group import Comparison, Group, assistant, user
from pipeline.distributed.world import World
from pipeline.episodes.environment_copies import NotCopied, packed, unpacked
from pipeline.errors import UserError
from pipeline.evaluation.agent_answers import as_saved, replayed, still_holds
from pipeline.preferences.store.records import Judgment, Record
from pipeline.preferences.store.store import Store
from pipeline.settings.parts import Hardware
from pipeline.training.watching import Watcher
from tests import tiny
from tests.episodes import adding
from tests.episodes.agents import questions, scripted, toolbox_with
from tests.scaling.processes import forked, succeeded
from tests.scaling.runs import Run, assert_close

DESK = '''
import sqlite3
from dataclasses import dataclass

DATABASE, TASKS = sqlite3.connect(":memory:"), []

@dataclass
class Entry:
    a: int

class Desk:
    database = None

    def reset(self, hint):
        self.entries, self.database = [], DATABASE
        TASKS.append(hint)
        return hint

    def add(self, a: int, b: int) -> int:
        """Adds.

        Args:
            a: One number.
            b: Another.
        """
        self.entries.append(Entry(a))
        return a + b

    def get_reward(self):
        return float(len(self.entries) == 1)

def entered(environments):
    assert TASKS and all(isinstance(entry, Entry) for each in environments for entry in each.entries)
    return [len(each.entries) for each in environments]

def connected(environments):
    return [float(each.database is not None) for each in environments]
'''
ROWS = {
    "own prompts": questions(6, hint=" so"),
    "one prompt": [{"question": "What is", "hint": f" {number}?"} for number in range(6)],
}


@pytest.fixture
def desk(agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("desk.py").write_text(DESK)
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS["own prompts"])
    environment = f"{tmp_path}/desk.py:Desk"
    return {"model": agent, "data": data, "environment": environment, "max_new_tokens": 8, "device": "cpu"}


def ranked(desk):
    """A store in which a person has ranked each prompt's episodes."""
    pipeline.sample(store="s.db", responses=2, **desk)
    with Store("s.db", "write") as store:
        store.merge([Record(each.item, [Judgment("Ann", [Comparison(0, 1, 1.0)])]) for each in store.records()])
    return str(Path("s.db").resolve())


@pytest.mark.parametrize("rows", ["own prompts", pytest.param("one prompt", marks=pytest.mark.heavy)])
def test_a_stored_episode_counts_as_its_row(desk, stage, rows):
    tiny.write_rows(Path(desk["data"]), ROWS[rows])
    store = ranked(desk)
    dpo = stage("dpo", desk["model"], data=store, held_out=0, batch_size=6, max_steps=1, eval_every=0)
    more = tiny.write_rows(Path("more.jsonl"), [*ROWS[rows], {"question": "What is", "hint": " 77?"}])
    report = pipeline.evaluate(out="report", **desk | {"model": dpo.path, "data": more}).results
    assert (report["trained_on"], report["prompts"]) == (6, 1)

    assert pipeline.sample(store=store, responses=2, seed=1, retire_others=True, **desk).values["retired"] == 0
    pipeline.sample(store="again.db", responses=2, **desk | {"data": store})
    with Store(store) as first, Store("again.db") as again:
        asked = [{record.item.group.text for record in each.records()} for each in (first, again)]
    assert asked[0] == asked[1] == {row["question"] + row["hint"] for row in ROWS[rows]}


def test_an_environment_is_known_by_its_file_which_a_reward_shares(desk, capsys):
    settings = desk | {"reward": "desk.py:entered", "max_steps": 1, "batch_size": 2, "eval_every": 0, "out": "out"}
    settings["accept_failure"] = True
    pipeline.ppo(**settings)
    pipeline.ppo(**settings)
    assert "finished already" in capsys.readouterr().err
    Path("desk.py").write_text(DESK.replace("a + b", "a * b"))
    with pytest.raises(UserError, match="environment"):
        pipeline.ppo(**settings)


def test_a_copy_has_no_default_in_place_of_what_stayed_behind():
    class Slotted:
        __slots__ = ("count", "unset")

    class Kept(Slotted):
        lock, pages = None, ()

    kept = Kept()
    kept.count, kept.name, kept.lock, kept.pages = 2, "A", threading.Lock(), ["x" * 2_000_000]
    copy = unpacked(Kept, packed(kept))
    assert (copy.count, copy.name, hasattr(copy, "unset"), isinstance(copy, Kept)) == (2, "A", False, True)
    for name in ("lock", "pages"):
        with pytest.raises(NotCopied, match=f"`{name}`.*get_reward"):
            getattr(copy, name, None)


def test_an_episode_with_a_stray_control_token_in_an_earlier_turn_is_not_stored():
    unreadable = '<tool_call>\n{"name": "add", "arguments": {"a": 1,}\n</tool_call><|im_end|>'
    for first, cause in ((f"<|im_start|>{unreadable}", "malformed"), (unreadable, None)):
        (episode,) = scripted([first, assistant("Done.")], toolbox_with(adding.add))
        assert len(episode.own_turns) == 2 and flaw(episode, is_served=False) == cause


def test_a_cached_episode_is_outdated_once_the_user_has_more_to_say():
    replies = []

    class Customer:
        def reset(self):
            pass

        def reply_as_user(self, answer):
            return replies.pop() if replies else None

    toolbox, world = toolbox_with(environment=Customer), World(Hardware(device="cpu"))
    saved = as_saved(scripted([assistant("Done.")], toolbox)[0])
    assert still_holds(saved, replayed([Group([user("Q")])], [[saved]], toolbox, world)[0][0])
    replies.append("No.")
    assert not still_holds(saved, replayed([Group([user("Q")])], [[saved]], toolbox, world)[0][0])


@pytest.mark.slow
def test_on_two_processes_a_reward_reads_a_true_copy_or_fails(desk, tmp_path):
    settings = {"max_steps": 1, "batch_size": 3, "held_out": 0, "eval_every": 0, "accept_failure": True}
    run = Run("ppo", desk | settings | {"reward": f"{tmp_path}/desk.py:entered"})
    succeeded(run, tmp_path / "two", count=2)
    run(tmp_path / "one")
    one, two = (
        [json.loads(line)["rewards"] for line in (tmp_path / name / "rollouts.jsonl").read_text().splitlines()]
        for name in ("one", "two")
    )
    assert one == two and any(rewards["entered"] for rewards in one)
    ended = forked(run.but(reward=f"{tmp_path}/desk.py:connected"), tmp_path / "refused", count=2)
    assert all(each.status and "`database` cannot be pickled" in each.output for each in ended)


@pytest.mark.slow
def test_on_two_processes_each_copy_is_of_its_rows_environment(desk, tmp_path):
    tiny.write_rows(Path(desk["data"]), [row for name in adding.TASKS for row in questions(2, environment=name)])
    settings = {"max_steps": 1, "batch_size": 4, "held_out": 0, "eval_every": 0, "accept_failure": True}
    settings |= {"environment": f"{adding.__file__}:TASKS", "reward": f"{adding.__file__}:is_of_its_row"}
    succeeded(Run("ppo", desk | settings), tmp_path / "two", count=2)
    rewards = [json.loads(line)["rewards"] for line in (tmp_path / "two/rollouts.jsonl").read_text().splitlines()]
    assert all(each["is_of_its_row"] == 1 for each in rewards) and {each["get_reward"] < 0 for each in rewards} == {
        0,
        1,
    }


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_two_processes_learn_from_episodes_as_one_does(desk, tmp_path, shard):
    settings = {"model": desk["model"], "data": ranked(desk), "device": "cpu", "batch_size": 3, "max_steps": 3}
    run = Run("dpo", settings | {"held_out": 0, "eval_every": 0, "max_new_tokens": 4, "accept_failure": True})
    succeeded(run.but(shard=shard), tmp_path / "two", count=2)
    assert_close(tmp_path / "two", run(tmp_path / "one").path)


@pytest.mark.heavy
def test_episodes_in_bf16(desk, stage):
    """Before its first step a model is its own reference, in any precision."""
    settings = {"data": ranked(desk), "held_out": 0, "max_steps": 1, "eval_every": 0}
    exact, rounded = (stage("dpo", desk["model"], precision=bits, **settings).metrics[0] for bits in ("fp32", "bf16"))
    assert rounded["loss"] == pytest.approx(exact["loss"], abs=1e-3)
    assert rounded["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.1)
    settings = desk | settings | {"data": desk["data"], "precision": "bf16", "accept_failure": True}
    (first,) = pipeline.ppo(out="ppo", **settings).metrics
    assert first["calls"] and abs(first["kl"]) < 1e-3 and first["sampler_gap"] < 0.05


@pytest.mark.heavy
def test_watches_under_other_tools_are_not_compared(agent, stage, tmp_path, monkeypatch):
    file = shutil.copy(adding.__file__, tmp_path / "mine.py")
    settings = {"data": tiny.write_rows(tmp_path / "rows.jsonl", questions(12)), "out": tmp_path / "out"}
    settings |= {"tools": f"{file}:add", "reward": adding.is_yes, "max_steps": 2, "batch_size": 2, "eval_every": 1}
    with pytest.raises(UserError, match="callback"):
        stage("ppo", agent, callbacks=[lambda step, metrics: 1 / 0], **settings)
    compared, forget = [], Watcher.forget_other_measures

    def noting(watcher):
        before = bool(watcher.state.first_scores)
        forget(watcher)
        compared.append((before, bool(watcher.state.first_scores)))

    monkeypatch.setattr(Watcher, "forget_other_measures", noting)
    file.write_text(file.read_text().replace("a + b", "a * b"))
    stage("ppo", agent, resume=True, **settings)
    assert compared[0] == (True, False)
