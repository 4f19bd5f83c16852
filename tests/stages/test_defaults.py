"""A stored run keeps the defaults that it began with."""

import shutil
import signal

import pytest

import pipeline
from pipeline import UserError
from pipeline.errors import Interrupted
from pipeline.methods.dpo import DpoSettings
from pipeline.methods.method import Rates
from pipeline.settings.inference import EvalSettings
from pipeline.training import defaults
from pipeline.training.optimizer import Optimizer
from tests import tiny
from tests.releases.test_releases import ARCHIVES, run


@pytest.fixture
def change_defaults(monkeypatch):
    changed = []

    def change(settings, **defaults):
        for name, value in defaults.items():
            monkeypatch.setattr(settings.model_fields[name], "default", value)
        settings.model_rebuild(force=True)
        changed.append(settings)

    yield change
    monkeypatch.undo()
    for settings in changed:
        settings.model_rebuild(force=True)


def test_a_changed_default_strands_no_run_and_new_runs_take_it(sft, files, tmp_path, monkeypatch, change_defaults):
    def dpo(out, **changes):
        settings = {"data": files / "rankings.jsonl", "max_steps": 2, "eval_limit": 0, "device": "cpu"}
        return pipeline.dpo(model=sft, out=tmp_path / out, **settings | changes)

    monkeypatch.setattr("pipeline.algorithms.first_update.LIMIT", float("inf"))  # so that each rate is the default
    finished, set_rate = dpo("finished"), Optimizer.set_rate
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Optimizer, "set_rate", lambda *given: (signal.raise_signal(signal.SIGTERM), set_rate(*given)))
        dpo("stopped")
    change_defaults(DpoSettings, beta=0.3)
    monkeypatch.setattr(defaults, "SMALLEST_BATCH", 16)
    monkeypatch.setattr("pipeline.methods.dpo.ANCHORED_RATES", Rates(lora=(1e-2, 1e-2), full=(1e-2, 1e-2)))
    assert dpo("finished").manifest == finished.manifest
    assert [step["loss"] for step in dpo("stopped").metrics] == [step["loss"] for step in finished.metrics]
    assert dpo("stopped").manifest["settings"]["beta"] == 0.1
    with pytest.raises(UserError, match=r"beta was 0\.1, is now 0\.3"):
        dpo("finished", beta=0.3)
    for new in (dpo("new"), dpo("finished", seed=1, overwrite=True)):
        assert (new.manifest["settings"]["beta"], new.metrics[0]["learning_rate"]) == (0.3, 1e-2)


def test_leaving_out_a_setting_that_was_given_is_another_run(stage, sft, tmp_path):
    stage("dpo", sft, out=tmp_path, max_steps=1, eval_limit=0, beta=0.5)
    with pytest.raises(UserError, match=r"beta was 0\.5, is now 0\.1"):
        stage("dpo", sft, out=tmp_path, max_steps=1, eval_limit=0)


def test_the_runs_of_a_release_outlast_a_changed_default_too(tmp_path, monkeypatch, change_defaults, capsys):
    shutil.unpack_archive(ARCHIVES / "0.2.0.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    change_defaults(DpoSettings, beta=0.3, warmup=0.5, label_smoothing=0.1, dora=True)
    change_defaults(EvalSettings, temperature=0.5)
    finished, _ = run("0.2.0", "dpo", "finished"), run("0.2.0", "eval", "finished")
    assert capsys.readouterr().err.count("finished already") == 2
    resumed = run("0.2.0", "dpo", "interrupted")
    assert all(
        (weight - tiny.weights(finished)[name]).abs().max() < 1e-5 for name, weight in tiny.weights(resumed).items()
    )
