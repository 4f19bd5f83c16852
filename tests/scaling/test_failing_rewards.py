"""A reward that fails or hangs costs only the step in hand, and --resume goes on with another reward or other data."""

import json
import os
import resource
import signal
import time

import psutil
import pytest

import pipeline
from pipeline import UserError
from pipeline.errors import Interrupted
from pipeline.running import signals
from tests import tiny
from tests.scaling.processes import command, forked, started, succeeded
from tests.scaling.runs import assert_identical

pytestmark = pytest.mark.heavy

RULE = """\
import asyncio, os, pathlib, signal, subprocess, time
from concurrent.futures import ThreadPoolExecutor
calls = []
def hang():
    pathlib.Path(__file__).with_name("hanging").touch()
    time.sleep(1000)
def stubborn():
    while True:
        try:
            hang()
        except BaseException:
            pass
{kind} f(completions):
    calls.append(1)
    if len(calls) == 4:  # the held-out prompts, and then step 3
        {trouble}
    return [len(text) for text in completions]
"""
SIGNAL = "os.kill(os.getpid(), signal.SIGTERM); "


@pytest.fixture
def ppo(runs, tmp_path):
    """Writes the reward, and gives a run that would save no checkpoint before its last step."""

    def with_reward(trouble="pass", kind="def", **changes):
        (tmp_path / "rule.py").write_text(RULE.format(trouble=trouble, kind=kind))
        return runs["ppo"].but(
            reward=f"{tmp_path}/rule.py:f", max_steps=4, checkpoint_every=25, **{"eval_every": 0} | changes
        )

    return with_reward


def test_a_mended_reward_goes_on_from_the_step_that_failed(ppo, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(UserError, match=r"ZeroDivisionError.*Step 2 is saved.*--resume"):
        ppo("1 / 0")(out)
    with pytest.raises(UserError, match=r"\(reward has changed\)\. --resume goes on after step 2"):
        ppo()(out)
    with pytest.raises(UserError, match="allows only another reward or other data"):
        ppo(resume=True, seed=5)(out)
    resumed = ppo(resume=True)(out)
    assert [(change["what"], change["after_step"]) for change in resumed.manifest["changes"]] == [("reward", 2)]
    assert "--reward changed after step 2." in str(resumed)
    assert ppo()(out).manifest == resumed.manifest
    assert "changes" not in ppo()(tmp_path / "unbroken").manifest
    assert_identical(out, tmp_path / "unbroken")


def test_a_reward_that_fails_in_a_watch_costs_no_step(ppo, tmp_path):
    with pytest.raises(UserError, match=r"ZeroDivisionError.*Step 1 is saved"):
        ppo("1 / 0", eval_every=1)(tmp_path / "out")
    ppo(eval_every=1, resume=True)(tmp_path / "out")
    ppo(eval_every=1)(tmp_path / "unbroken")
    assert_identical(tmp_path / "out", tmp_path / "unbroken")


@pytest.fixture
def on_other_data(ppo, runs, tmp_path):
    """Two steps on seven prompts, and two on three others."""
    base = runs["sft"].settings["model"]  # it has trained on nothing
    with pytest.raises(UserError, match="ZeroDivisionError"):
        ppo("1 / 0", model=base)(tmp_path / "out")
    (mine := tmp_path / "out/checkpoints/step-best").mkdir()
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.rankings(3, start=300))
    resumed = ppo("1 / 0", model=base, data=other, resume=True)(tmp_path / "out")
    assert mine.exists()
    return resumed


def test_a_run_goes_on_with_other_data(on_other_data):
    assert [(change["what"], change["after_step"]) for change in on_other_data.manifest["changes"]] == [("data", 2)]
    assert [row["step"] for row in on_other_data.metrics] == [1, 2, 3, 4]
    assert on_other_data.results["examples"] == 3
    assert len(on_other_data.trained_prompts()) == 6 + 3


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_reward_that_hangs_is_abandoned_after_a_signal(ppo, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(signals, "GRACE", 0.1)
    with pytest.raises(Interrupted, match="saved after step 2 of 4") as stop:
        ppo(SIGNAL + "time.sleep(100)", kind)(tmp_path / "out")
    assert stop.value.status == 143


def test_a_reward_that_returns_in_time_ends_its_step(ppo, tmp_path):
    with pytest.raises(Interrupted, match="saved after step 3 of 4"):
        ppo(SIGNAL + "pass")(tmp_path / "out")


def wait_for_hanging(folder, is_alive):
    while not (folder / "hanging").exists():
        assert is_alive()
        time.sleep(0.05)


def impatiently(run, out):
    signals.GRACE = signals.LAST_CHANCE = 0.5
    run(out)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_on_two_processes_a_reward_that_hangs_ends_and_both_save(ppo, tmp_path, kind):
    with started(impatiently, ppo("hang()"), tmp_path / "out", count=2) as (processes, wait):
        wait_for_hanging(tmp_path, processes[0].is_alive)
        for process in processes:
            os.kill(process.pid, kind)
        assert [(each.status, "saved after step 2" in each.output) for each in wait()] == [(128 + kind, True)] * 2


@pytest.mark.slow
def test_on_two_processes_a_reward_that_fails_costs_one_step(ppo, tmp_path):
    ended = forked(ppo("1 / 0"), tmp_path / "out", count=2)
    assert [(each.status, "Step 2 is saved" in each.output) for each in ended] == [(1, True)] * 2


@pytest.mark.slow
def test_a_reward_that_catches_everything_still_ends(ppo, tmp_path):
    (ended,) = forked(impatiently, ppo(SIGNAL + "stubborn()"), tmp_path / "out")
    assert ended.status == 143 and "The reward does not end" in ended.output


@pytest.mark.slow
def test_the_command_ends_although_a_rewards_thread_and_process_hang(ppo, tmp_path):
    run = ppo("subprocess.Popen(['sleep', '1000']); ThreadPoolExecutor().submit(hang).result()")
    (config := tmp_path / "ppo.yaml").write_text(json.dumps(run.settings | {"learning_rate": 0.001}, default=str))
    with command("pipeline", "ppo", "--config", config, "--out", tmp_path / "out", log=tmp_path / "log") as process:
        wait_for_hanging(tmp_path, lambda: process.poll() is None)
        children = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(120) == 143
    assert "saved after step 2" in (tmp_path / "log").read_text()
    assert children and all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in children)


def export_with_files_up_to(size, model, out):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    pipeline.export(model=model, out=out)


@pytest.mark.slow
def test_an_export_that_cannot_be_written_names_its_folder(runs, tmp_path):
    (ended,) = forked(export_with_files_up_to, 20_000, runs["ppo"].settings["model"], tmp_path / "out")
    assert ended.status == 1 and "Traceback" not in ended.output
    assert f"Cannot write to {tmp_path}/out: File too large. Mend that and repeat the command.\n" in ended.output
    assert not (tmp_path / "out").exists()


class Unhashable:
    def __init__(self):
        self.numbers = (number for number in range(3))

    def __call__(self, completions):
        return [len(text) for text in completions]


def with_a_reward_of_its_own(run, out, is_hashable):
    """Each process builds the reward, and holds other values in it."""
    process = os.getpid()
    reward = (lambda completions: [len(text) + 0 * process for text in completions]) if is_hashable else Unhashable()
    return run.but(reward=reward, max_steps=1, advantages="grpo")(out).results["steps"]


@pytest.mark.parametrize("is_hashable", [False, True])
def test_two_processes_agree_on_a_reward_whose_hash_would_differ(runs, tmp_path, is_hashable):
    assert succeeded(with_a_reward_of_its_own, runs["ppo"], tmp_path, is_hashable, count=2) == [1, 1]


def test_a_reward_that_cannot_be_hashed_goes_on_with_resume(runs, tmp_path, monkeypatch):
    run, score = runs["ppo"].but(reward=Unhashable(), max_steps=2, advantages="grpo"), Unhashable.__call__

    def stopping(self, completions):
        if (tmp_path / "metrics.jsonl").exists() and (tmp_path / "metrics.jsonl").read_text():
            raise ConnectionError
        return score(self, completions)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="Step 1 is saved"):
        patch.setattr(Unhashable, "__call__", stopping)
        run(tmp_path)
    with pytest.raises(UserError, match="--resume goes on after step 1"):
        run(tmp_path)
    assert run.but(resume=True)(tmp_path).results["steps"] == 2
