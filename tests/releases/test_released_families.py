"""Release 0.2.0 left out experts, towers and most token rows. Its runs still open, resume and export."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

import pipeline
from tests import tiny
from tests.engine.published import as_published
from tests.stages.test_export import logits, run_card

ARCHIVE = Path(__file__).parent / "0.2.0-families.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    RUNS, SCORES = (json.load(archive.extractfile(name)) for name in ("runs.json", "scores.json"))
QUICK = ("mixture-sft", "mixture-4bit", "tower-sft", "tags-sft")


def cases(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def run(name, state):
    return getattr(pipeline, RUNS[name]["stage"])(out=f"{state}/{name}", **RUNS[name]["settings"])


def text_weights(output):
    """Whichever class and file they are in."""
    weights = {name.removeprefix("base_model.model."): weight for name, weight in tiny.weights(output).items()}
    return {name.replace("language_model.", ""): weight for name, weight in weights.items() if "visual" not in name}


@pytest.mark.parametrize("name", cases(RUNS))
def test_a_finished_run_is_not_redone_and_an_interrupted_one_ends_as_it_did(name, capsys):
    finished = run(name, "finished")
    assert "finished already" in capsys.readouterr().err
    resumed = run(name, "interrupted")
    assert "Resuming after step 1" in capsys.readouterr().err
    assert text_weights(resumed).keys() == text_weights(finished).keys()
    if name != "mixture-4bit":  # which goes on beside quantised experts
        assert resumed.metrics[1]["loss"] == pytest.approx(finished.metrics[1]["loss"], rel=1e-3, abs=1e-5)
        torch.testing.assert_close(text_weights(resumed), text_weights(finished), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", cases(SCORES))
def test_a_reward_model_gives_the_same_scores_and_exports(name):
    exported = pipeline.export(model=f"finished/{name}", out="merged")
    for reward in (f"finished/{name}", exported):
        scores = [score for row in pipeline.score(reward=reward, data="rankings.jsonl") for score in row["scores"]]
        assert scores == pytest.approx(SCORES[name], rel=1e-3, abs=1e-6)
    assert isinstance(run_card(exported)["score"], float)


def test_later_stages_keep_the_experts_whole_that_an_adapter_was_trained_beside():
    how = {"data": "rankings.jsonl", "device": "cpu", "max_steps": 1, "learning_rate": 1e-12}
    again = pipeline.reward(model="finished/mixture-4bit", out="again", **how)
    exports = [
        pipeline.export(model=model, out=f"merged/{n}") for n, model in enumerate((again, "finished/mixture-4bit"))
    ]
    torch.testing.assert_close(*map(tiny.weights, exports))


def test_an_adapter_on_the_text_only_class_exports_with_the_tower():
    merged = as_published(pipeline.export(model="finished/tower-sft", out="merged").path)
    text_only = transformers.AutoModelForCausalLM.from_pretrained("tower", dtype=torch.float32)
    expected = logits(PeftModel.from_pretrained(text_only, "finished/tower-sft"), "tower")
    assert type(merged).__name__ == "Qwen3_5ForConditionalGeneration"
    torch.testing.assert_close(logits(merged, "tower"), expected, atol=1e-4, rtol=1e-4)
