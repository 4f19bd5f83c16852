"""A loss and callbacks of the user's own."""

import json

import pytest
import torch
from transformers import TrainerCallback

import pipeline
from pipeline import UserError
from pipeline.cli import main
from tests import tiny

LOSS = "import torch\n\n\ndef mine(leads):\n    return {}\n"


def test_dpos_loss_in_a_file_trains_as_dpo_does_and_an_edit_is_another_run(stage, sft, tmp_path):
    (file := tmp_path / "losses.py").write_text(LOSS.format("-torch.nn.functional.logsigmoid(leads)"))
    settings = {"max_steps": 3, "eval_every": 0, "learning_rate": None}
    expected, own = stage("dpo", sft, **settings), stage("dpo", sft, loss=f"{file}:mine", **settings)
    assert [row["loss"] for row in own.metrics] == pytest.approx([row["loss"] for row in expected.metrics], rel=1e-2)
    assert own.metrics[2]["loss"] != pytest.approx(own.metrics[0]["loss"], rel=0.05)
    file.write_text(LOSS.format("(1 - leads).relu()"))
    with pytest.raises(UserError, match="loss_function has changed"):
        stage("dpo", sft, loss=f"{file}:mine", out=own.path, **settings)
    hinge = stage("dpo", sft, loss=f"{file}:mine", max_steps=1, eval_every=0, length="learn")
    assert hinge.metrics[0]["loss"] == pytest.approx(1, abs=1e-3)
    card = (pipeline.export(model=hinge, out=tmp_path / "export").path / "README.md").read_text()
    assert "Its loss was the function `losses.py:mine`." in card and str(tmp_path) not in card


@pytest.mark.parametrize(
    ("loss", "ranks", "cause"),
    [
        (lambda leads: (1 - leads).relu(), [1, 2], "length explains every vote"),
        (lambda leads: (-leads).exp(), [1, 1], "favour no response"),
    ],
)
def test_votes_that_pull_on_nothing_train_no_model(stage, sft, loss, ranks, cause):
    rows = [
        {"prompt": prompt, "responses": ["yes indeed it is", "no"], "ranks": ranks} for prompt in tiny.questions(24)
    ]
    with pytest.raises(UserError, match=f"nothing to learn.*{cause}"):
        stage("dpo", sft, data=rows, loss=loss)


def test_an_edited_loss_goes_on_with_resume_and_one_of_ours_does_not(stage, sft, tmp_path):
    (file := tmp_path / "losses.py").write_text(LOSS.format("(1 - leads).relu()"))
    settings = {"max_steps": 2, "eval_every": 0, "loss": f"{file}:mine", "length": "learn", "out": tmp_path / "out"}
    with pytest.raises(UserError, match="Step 1 is saved"):
        stage("dpo", sft, callbacks=lambda step, metrics: 1 / 0, **settings)
    with pytest.raises(UserError, match="--resume allows only"):
        stage("dpo", sft, resume=True, **settings | {"loss": "dpo"})
    file.write_text(LOSS.format("(5 - leads).relu()"))
    output = stage("dpo", sft, resume=True, **settings)
    first, second = (row["loss"] for row in output.metrics)
    assert first == pytest.approx(1, abs=1e-3) and second > 3
    assert "--loss changed after step 1." in str(output)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        ("dpoo", "Choose from dpo, ipo"),
        ("missing.py:mine", "The loss's file missing.py does not exist"),
        (lambda leads: leads.exp(), "does not fall"),
        (lambda leads: (-leads).relu(), "does not fall"),
        (lambda leads: (-leads).exp().mean(), "one loss for each lead"),
        (lambda leads: torch.ones_like(leads), "has no gradient"),
        (lambda leads: -leads.log(), "is not finite"),
        (lambda leads: (leads.mean() - leads).exp(), "mixes the votes"),
        (lambda leads, margin: leads, "failed: TypeError.*margin"),
    ],
)
def test_a_loss_that_would_teach_the_wrong_thing_is_refused(stage, sft, tmp_path, loss, cause):
    with pytest.raises(UserError, match=cause):
        stage("dpo", sft, loss=loss, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_callbacks_get_each_steps_metrics_and_are_no_part_of_the_run(stage, sft, capsys):
    seen = []

    def meddling(step, metrics):
        print(f"own step {step}")
        metrics.clear()

    async def noting(step, metrics):
        seen.append((step, metrics))

    settings = {"reward": tiny.says_yes, "max_steps": 2, "eval_limit": 0}
    output = stage("ppo", sft, callbacks=[meddling, noting], **settings)
    assert seen == [(row["step"], row) for row in output.metrics] and len(seen) == 2
    assert capsys.readouterr().out == "own step 1\nown step 2\n"
    stage("ppo", sft, out=output.path, **settings)
    assert "finished already" in capsys.readouterr().err


def test_a_callback_that_fails_costs_no_step(stage, sft, tmp_path):
    seen = []

    def failing(step, metrics):
        seen.append(step)
        return 1 / (step - 2)

    settings = {"max_steps": 3, "eval_limit": 0, "callbacks": failing}
    with pytest.raises(UserError, match=r"The callback failing failed: ZeroDivisionError.*Step 2 is saved") as failure:
        stage("sft", sft, out=tmp_path, **settings)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    assert len(stage("sft", sft, out=tmp_path, **settings).metrics) == 3 and seen == [1, 2, 3]


def test_a_callbacks_prints_stay_out_of_the_commands_result(sft, files, tmp_path, capsys):
    (tmp_path / "notes.py").write_text("def note(step, metrics):\n    print('noted', step)\n")
    words = f"sft --model {sft.path} --data {files}/demonstrations.jsonl --max-steps 1 --eval-limit 0 --json".split()
    assert main([*words, "--out", f"{tmp_path}/out", "--callbacks", f"{tmp_path}/notes.py:note"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["steps"] == 1 and "noted 1" in printed.err


def test_a_callback_that_cannot_take_the_metrics_is_refused_before_training(base, files, tmp_path):
    with pytest.raises(UserError, match=r"must take \(step, metrics\)"):
        pipeline.sft(model=base, data=files / "demonstrations.jsonl", out=tmp_path, callbacks=[lambda metrics: None])
    with pytest.raises(UserError, match="callbacks: give a plain function"):
        pipeline.sft(model=base, data=files / "demonstrations.jsonl", out=tmp_path, callbacks=[TrainerCallback()])
