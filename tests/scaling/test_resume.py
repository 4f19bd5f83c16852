"""A run that is killed, stopped or short of disk ends where an unbroken one does."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from pipeline import UserError
from pipeline.preferences.store.store import Store
from pipeline.sampling.local import LocalSampler
from pipeline.training import checkpoints
from tests import tiny
from tests.scaling.processes import forked, signal_at, started
from tests.scaling.runs import ONE_QUICK_STAGE, assert_identical, outcome, run_until

UPDATE = "pipeline.training.model:TrainableModel.update"
DRAW = "pipeline.sampling.local:decode_shared"
# In training: within step 4, so that step 3 is logged and not saved. Else: within the second chunk of prompts.
MOMENTS = dict.fromkeys(("sft", "reward", "dpo", "kto"), (UPDATE, 4)) | {"ppo": (UPDATE, 12), "eval": (DRAW, 2)}
MOMENTS["sample"] = ("pipeline.commands.sample:draw", 2)


def kill(run, out, *moment):
    (ended,) = forked(run_until, run, out, *(moment or MOMENTS[run.stage]), signal.SIGKILL)
    assert ended.status == -signal.SIGKILL, ended.output


def saved_steps(out):
    return [checkpoints.read_content(path)["step"] for path in checkpoints.saved(out / "checkpoints")]


def chunks_saved(stage, out):
    if stage == "eval":
        return len(list(Path(f"{out}-cache", "answers").glob("*.json")))
    with Store(out / "store.db") as store:
        return len(list(store.records())) / 3


@pytest.mark.parametrize("stage", ONE_QUICK_STAGE)
def test_a_killed_stage_resumes_to_the_same_bits(runs, alone, tmp_path, stage, capsys):
    out = tmp_path / "out"
    kill(runs[stage], out)
    if stage in ("sample", "eval"):
        assert chunks_saved(stage, out) == 1
    else:
        assert saved_steps(out) == [2]
        assert len((out / "metrics.jsonl").read_text().splitlines()) == 3
    runs[stage](out)
    assert stage in ("sample", "eval") or "Resuming after step 2.\n" in capsys.readouterr().err
    assert_identical(out, alone(stage))


def test_a_resumed_evaluation_does_not_answer_again(runs, tmp_path, monkeypatch):
    kill(runs["eval"], tmp_path / "out")
    sample, asked = LocalSampler.sample, []
    monkeypatch.setattr(LocalSampler, "sample", lambda *given: (asked.extend(given[1]), sample(*given))[1])
    runs["eval"](tmp_path / "out")
    assert len(asked) == 2 * 7 - 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "changes"),
    [
        ("ppo", {"full": True, "learning_rate": 3e-4}),
        ("ppo", {"advantages": "grpo", "ppo_epochs": 2}),  # as many updates as with a critic, for MOMENTS
        ("reward", {"full": True}),
        ("sft", {"full": True, "optimizer": "adamw8bit"}),
        ("sft", {"optimizer": "adamw8bit", "quantize": "4bit", "lora_rank": 128}),
        ("dpo", {"quantize": "8bit"}),
        ("sft", {"precision": "fp16"}),
        *((stage, {"precision": "bf16"}) for stage in ("sft", "reward", "dpo", "ppo")),
    ],
    ids=str,
)
def test_other_kinds_of_training_resume_to_the_same_bits(runs, alone, tmp_path, stage, changes):
    run = runs[stage].but(**changes)
    kill(run, tmp_path / "out")
    run(tmp_path / "out")
    assert_identical(tmp_path / "out", alone(stage, **changes))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "moment",
    [
        ("pipeline.training.checkpoints:checksums", 2),  # a checkpoint's tensors are written, and not its values
        ("pipeline.training.checkpoints:flush_names", 3),  # it is whole, and not yet renamed
        ("shutil:rmtree", 6),  # an old one is on its way out
        ("pipeline.outputs.workspace:Workspace.finish", 1),  # the model is written, without its manifest
        ("pipeline.outputs.workspace:Workspace.publish", 1),
        ("pipeline.outputs.workspace:Workspace.tidy", 1),  # the result is in place, beside its checkpoints
    ],
    ids=str,
)
def test_a_kill_while_saving_leaves_nothing_half_done(runs, alone, tmp_path, moment):
    kill(runs["reward"], tmp_path / "out", *moment)
    runs["reward"](tmp_path / "out")
    assert_identical(tmp_path / "out", alone("reward"))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_in_hand(runs, alone, tmp_path, kind):
    out = tmp_path / "out"
    (ended,) = forked(run_until, runs["reward"], out, UPDATE, 3, kind)
    assert ended.status == 128 + kind and "Stopped and saved after step 3 of 5" in ended.output
    assert saved_steps(out) == [2, 3]
    runs["reward"](out)
    assert_identical(out, alone("reward"))


@pytest.mark.heavy
@pytest.mark.parametrize("stage", ["sample", "eval"])
def test_a_signal_saves_the_prompts_in_hand(runs, tmp_path, stage):
    (ended,) = forked(run_until, runs[stage], tmp_path / "out", *MOMENTS[stage], signal.SIGTERM)
    assert ended.status == 128 + signal.SIGTERM
    assert chunks_saved(stage, tmp_path / "out") == 2


def interrupted_twice(run, out):
    signal_at("pipeline.training.optimizer:Optimizer.combine", 3, signal.SIGINT)
    try:
        run_until(run, out, UPDATE, 3, signal.SIGINT)
    except KeyboardInterrupt:
        return "quit"


def test_a_second_ctrl_c_quits_at_once(runs, tmp_path):
    assert forked(interrupted_twice, runs["reward"], tmp_path / "out")[0].value == "quit"
    assert saved_steps(tmp_path / "out") == [2]


@pytest.fixture(scope="module")
def killed(runs, tmp_path_factory):
    out = tmp_path_factory.mktemp("killed") / "out"
    kill(runs["reward"].but(checkpoint_every=1), out, UPDATE, 5)
    return out


@pytest.fixture
def unfinished(killed, tmp_path):
    """A reward stage that saved every step and was killed in its fifth."""
    return shutil.copytree(killed, tmp_path / "out")


def test_old_checkpoints_are_pruned_and_hold_no_frozen_weights(unfinished, alone):
    assert saved_steps(unfinished) == [3, 4]
    trained = tiny.weights(alone("reward"))
    names = checkpoints.shapes(checkpoints.saved(unfinished / "checkpoints")[-1]).keys()
    forms = "0/weights/{}", "0/moments/{}/exp_avg", "0/moments/{}/exp_avg_sq", "copies/3/{}"
    assert names == {form.format(name.removeprefix("base_model.model.")) for name in trained for form in forms}


def newest_tensors(out):
    (path,) = checkpoints.saved(out / "checkpoints")[-1].glob("*.safetensors")
    return path


@pytest.mark.heavy
@pytest.mark.parametrize("damage", ["cut short", "one bit", "empty", "missing", "one digit"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(runs, alone, unfinished, damage, capsys):
    path = newest_tensors(unfinished)
    content = bytearray(path.read_bytes())
    content[content.index(next(iter(load_file(path).values())).numpy().tobytes())] ^= 1
    if damage == "missing":
        path.unlink()
    elif damage == "one digit":
        values = path.with_name("state.json")
        values.write_text(values.read_text().replace('"updates": 4', '"updates": 5'))
    else:
        path.write_bytes({"cut short": path.read_bytes()[:-100], "one bit": content, "empty": b""}[damage])
    runs["reward"](unfinished)
    assert "is damaged, so the one before it is used.\nResuming after step 3." in capsys.readouterr().err
    assert_identical(unfinished, alone("reward"))


def test_a_run_never_starts_again_silently(runs, unfinished):
    for path in (unfinished / "checkpoints").glob("*/*.safetensors"):
        path.write_bytes(b"")
    with pytest.raises(UserError, match=r"Every checkpoint in .* is damaged"):
        runs["reward"](unfinished)


def with_files_up_to(size, run, out):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    run(out)


def test_a_full_disk_costs_no_checkpoint(runs, alone, unfinished):
    """The system refuses a real write half way through the checkpoint."""
    size = newest_tensors(unfinished).stat().st_size
    (ended,) = forked(with_files_up_to, size // 2, runs["reward"], unfinished)
    assert ended.status == 1 and "Free some space" in ended.output and "Traceback" not in ended.output
    assert saved_steps(unfinished) == [3, 4] and len(os.listdir(unfinished / "checkpoints")) == 2
    runs["reward"](unfinished)
    assert_identical(unfinished, alone("reward"))


@pytest.mark.heavy
def test_a_full_disk_at_the_very_end_costs_no_step(runs, alone, tmp_path, capsys):
    out, size = tmp_path / "out", (alone("reward") / "adapter_model.safetensors").stat().st_size
    kill(runs["reward"], out, "pipeline.stages.publishing:save", 1)
    (ended,) = forked(with_files_up_to, size // 2, runs["reward"], out)
    assert ended.status == 1 and "Free some space" in ended.output and "Traceback" not in ended.output
    runs["reward"](out)
    assert "Resuming after step 5." in capsys.readouterr().err
    assert_identical(out, alone("reward"))


def test_changed_settings_or_data_are_not_resumed(runs, alone, unfinished, tmp_path):
    other = tiny.write_rows(tmp_path / "rankings.jsonl", tiny.rankings(7, start=1))
    for changes, cause in (({"seed": 3}, "seed was 0, is now 3"), ({"data": other}, "data has changed")):
        with pytest.raises(UserError, match=f"cannot continue \\({cause}\\)"):
            runs["reward"].but(**changes)(unfinished)
        assert saved_steps(unfinished) == [3, 4]
    runs["reward"].but(seed=3, overwrite=True)(unfinished)
    assert_identical(unfinished, alone("reward", seed=3))


def test_a_killed_replacement_leaves_the_earlier_result_whole(runs, alone, tmp_path):
    out, run = shutil.copytree(alone("reward"), tmp_path / "out"), runs["reward"].but(seed=3, overwrite=True)
    kill(run, out)
    torch.testing.assert_close(tiny.weights(out), tiny.weights(alone("reward")), rtol=0, atol=0)
    assert outcome(out)["metrics"] == outcome(alone("reward"))["metrics"]
    run(out)
    assert_identical(out, alone("reward", seed=3))


def test_two_runs_cannot_write_to_one_folder(runs, alone, tmp_path):
    out = tmp_path / "out"
    with started(run_until, runs["reward"], out, UPDATE, 2, signal.SIGSTOP) as ([process], wait):
        while psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
            process.join(0.05)
        for run in (runs["reward"], runs["reward"].but(seed=3, overwrite=True)):
            with pytest.raises(UserError, match="Another run is writing"):
                run(out)
        os.kill(process.pid, signal.SIGCONT)
        assert wait()[0].status == 0
    assert_identical(out, alone("reward"))


class Touches:
    """Unpickling one makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_runs_no_code(runs, unfinished, tmp_path):
    assert {path.suffix for path in unfinished.glob("checkpoints/*/*")} == {".safetensors", ".json"}
    for path in checkpoints.saved(unfinished / "checkpoints"):
        checkpoints.remove(path)
    torch.save({"step": Touches(tmp_path / "ran")}, unfinished / "checkpoints/step-000000004.pt")  # as in format 1
    with pytest.raises(UserError, match="not a checkpoint of plain values"):
        runs["reward"](unfinished)
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_run_no_code(runs, tmp_path):
    model = shutil.copytree(runs["sft"].settings["model"], tmp_path / "model")
    (model / "model.safetensors").unlink()
    torch.save({"weight": Touches(tmp_path / "ran")}, model / "pytorch_model.bin")
    with pytest.raises(UserError, match="does not load"):
        runs["sft"].but(model=model)(tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_a_models_own_code_runs_only_when_allowed(runs, tmp_path):
    model = shutil.copytree(runs["sft"].settings["model"], tmp_path / "model")
    (model / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | own))
    run = runs["sft"].but(model=model, max_steps=1)
    with pytest.raises(UserError, match="Allow it with --trust-remote-code"):
        run(tmp_path / "out")
    assert not (tmp_path / "ran").exists()
    (ended,) = forked(run.but(trust_remote_code=True), tmp_path / "out")
    assert ended.status == 0, ended.output
    assert (tmp_path / "ran").exists()


@pytest.mark.slow
def test_two_runs_that_share_a_cache_with_no_room_both_finish(runs, alone, tmp_path):
    shared = {"ALIGN_CACHE": tmp_path / "cache", "ALIGN_CACHE_GB": 0}
    with started(runs["dpo"], tmp_path / "first", environment=shared) as (_, wait):
        ended = [*forked(runs["dpo"], tmp_path / "second", environment=shared), *wait()]
    assert [each.status for each in ended] == [0, 0], [each.output for each in ended]
    for name in ("first", "second"):
        assert_identical(tmp_path / name, alone("dpo"))
