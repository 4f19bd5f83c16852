"""What release 0.1.0 stored still opens. releases/README.md says how the files were made."""

import json
import shutil
from pathlib import Path

import pytest

import pipeline

SETTINGS = {"model": "base", "data": "votes.db", "device": "cpu", "batch_size": 4, "max_steps": 2, "lora_rank": 1}
SETTINGS |= {"checkpoint_every": 1, "held_out": 0.3}
WRITING = {"max_new_tokens": 4}
STAGES = {"sft": WRITING, "reward": {}, "dpo": WRITING, "ppo": WRITING | {"reward": "finished/reward"}}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("releases") / "0.1.0.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def run(stage, state):
    return getattr(pipeline, stage)(out=f"{state}/{stage}", **SETTINGS, **STAGES[stage])


@pytest.mark.parametrize("stage", STAGES)
def test_a_finished_stage_is_not_redone_and_an_interrupted_one_resumes(stage, capsys):
    finished = run(stage, "finished")
    assert "finished already" in capsys.readouterr().err
    resumed = run(stage, "interrupted")
    assert "Resuming after step 1" in capsys.readouterr().err
    assert resumed.metrics[1]["loss"] == pytest.approx(finished.metrics[1]["loss"], rel=1e-3, abs=1e-5)
    assert resumed.results == pytest.approx(finished.results, rel=1e-3, abs=1e-4)


def test_a_reward_model_gives_the_same_scores_and_exports():
    expected = json.loads(Path("scores.json").read_text())
    for reward in ("finished/reward", pipeline.export(model="finished/reward", out="merged")):
        scores = [score for row in pipeline.score(reward=reward, data="votes.db") for score in row["scores"]]
        assert scores == pytest.approx(expected, abs=1e-5)
