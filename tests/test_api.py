"""The commands as Python functions: their help, their types, and what they say to a loaded model."""

import inspect
import pickle
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import pipeline
from docs import write_settings
from pipeline import UserError
from pipeline.api import COMMANDS
from pipeline.cli import main

ROOT = Path(__file__).parents[1]
ROWS = [{"prompt": "q", "responses": ["a", "bb"]}]


def test_help_and_the_signature_show_the_settings():
    text = pydoc.render_doc(pipeline.dpo, renderer=pydoc.plaintext)
    assert "dpo(*, model, data, out, beta=0.1" in text and "beta: How closely the model is held" in text
    assert inspect.signature(pipeline.dpo).parameters.keys() == {*COMMANDS["dpo"].settings.model_fields, "config"}
    assert str(inspect.signature(pipeline.convert_data)) == "(data, *, to, config=None)"
    assert pickle.loads(pickle.dumps(pipeline.evaluate)) is pipeline.evaluate


def test_only_a_commands_own_argument_goes_without_a_keyword():
    assert pipeline.convert_data(data=ROWS, to="groups") == pipeline.convert_data(ROWS, to="groups") == ROWS
    for call in (lambda: pipeline.dpo("m"), lambda: pipeline.check_data(ROWS, data=ROWS)):
        with pytest.raises(TypeError, match="settings by keyword"):
            call()


@pytest.fixture(scope="module")
def loaded(base):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    generator = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    return [model, tokenizer, generator, adapted, torch.nn.DataParallel(model)]


@pytest.mark.parametrize(
    ("command", "setting"),
    [("ppo", "model"), ("ppo", "reward"), ("ppo", "watch_judge")]
    + [("evaluate", name) for name in ("model", "baseline", "judge", "chat_judge", "measure")],
)
def test_a_loaded_model_is_told_to_be_saved(loaded, command, setting):
    settings = {"model": "m", "data": "d", "out": "o"} | ({"reward": "r"} if command == "ppo" else {})
    for value in loaded:
        with pytest.raises(UserError, match=rf"^{setting}: give a Hub name.*save_pretrained") as error:
            getattr(pipeline, command)(**settings | {setting: value})
        assert len(str(error.value)) < 200


def test_a_module_of_the_users_own_is_a_reward():
    class Length(torch.nn.Module):
        def forward(self, completions, **columns):
            return [len(text) for text in completions]

    class Pretrained(Length, transformers.PreTrainedModel):
        pass

    for reward in (Length(), Pretrained(transformers.PretrainedConfig())):
        assert pipeline.score(reward=reward, data=ROWS, device="cpu")[0]["scores"] == [1, 2]


def test_the_stub_is_current():
    assert write_settings.STUB.read_text() == write_settings.stub(), "Run python docs/write_settings.py"


TYPED = """\
from pathlib import Path
from typing import Any, assert_type

import pipeline
from pipeline.outputs.output import Output

class Frame:
    def to_dict(self, orient: str = "dict") -> dict[str, Any]:
        return {}

def brief(completions: list[str]) -> list[float]:
    return []

rows = [{"prompt": "q"}]
sft = pipeline.dpo(model="m", data="d.jsonl", out="runs/x", beta=0.1)
assert_type(sft, Output)
pipeline.ppo(model=sft, data=[Path("a"), rows, Frame()], out=Path("o"), reward=[brief, sft], reward_weights=[1, 0.5])
pipeline.ppo(model=sft, data=rows, out="o", reward=brief, trackers="wandb", callbacks=print, config="c.yaml")
pipeline.evaluate(model=[sft, "m"], baseline=sft, judge=brief, data={"rows": rows, "limit": 1}, out="o")
assert_type(pipeline.convert_data(Frame(), to="pairs"), list[dict[str, Any]])
errors = pipeline.UserError, pipeline.errors.Refused
pipeline.dpo(model="m", data="d", out="o", bta=0.1)  # wrong
pipeline.dpo(model="m", data="d")  # wrong
pipeline.dpo(model="m", data="d", out="o", beta="high")  # wrong
pipeline.dpo(model="m", data=3, out="o")  # wrong
pipeline.dpo(model=brief, data="d", out="o")  # wrong
pipeline.sft(model="m", data="d", out="o", beta=0.1)  # wrong
pipeline.convert_data("d", to="csv")  # wrong
pipeline.dop  # wrong
sft.result  # wrong
"""
# Following every result's imports would reach torch, which takes a minute.
MYPY = """\
[mypy]
follow_imports = skip
[mypy-pipeline,pipeline.errors,pipeline.outputs.output]
follow_imports = normal
"""


@pytest.mark.heavy
def test_mypy_flags_the_wrong_calls_and_no_others(tmp_path):
    (script := tmp_path / "script.py").write_text(TYPED)
    (config := tmp_path / "mypy.ini").write_text(MYPY)
    command = [sys.executable, "-m", "mypy", "--config-file", config, "--cache-dir", tmp_path, script]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    flagged = {int(line) for line in re.findall(r"script\.py:(\d+): error", printed)}
    assert flagged == {number for number, line in enumerate(TYPED.splitlines(), 1) if "# wrong" in line}, printed


def test_trls_name_for_a_setting_leads_to_ours(capsys):
    with pytest.raises(UserError, match="Did you mean 'out'"):
        pipeline.sft(model="m", data="d", output_dir="o")
    assert main(["dpo", "--lr", "1"]) == 1
    assert "Did you mean '--learning-rate'" in capsys.readouterr().err


def test_rows_in_memory_get_a_remedy_that_suits_them():
    report = pipeline.check_data([{"prompt": "Hi", "respnse": "Hello"}], stage="sft")
    assert '{"rows": ROWS, "columns"' in report.objection and "PATH" not in report.objection
