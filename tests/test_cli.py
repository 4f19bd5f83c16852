"""The command line: help without torch, and one clear message for each mistake, before any training."""

import json
import re
import subprocess
import sys

import pytest

from pipeline.api import COMMANDS
from pipeline.cli import main
from pipeline.data.sources import Source


def test_every_help_answers_without_torch():
    code = f"""
import contextlib, sys
from pipeline.cli import main
for words in ["", *{list(COMMANDS)}]:
    with contextlib.suppress(SystemExit):
        main([*words.split(), "--help"])
assert not sys.modules.keys() & {{"torch", "pandas", "datasets"}}
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(f"usage: align {words} " in printed for words in COMMANDS)


@pytest.mark.parametrize("words", COMMANDS)
def test_help_lists_each_setting_once_and_the_required_ones_first(words, capsys):
    settings = COMMANDS[words].settings
    with pytest.raises(SystemExit):
        main([*words.split(), "--help"])
    listed = [name.replace("-", "_") for name in re.findall(r"(?m)^  --([\w-]+)", capsys.readouterr().out)]
    flags = {name: field for name, field in settings.model_fields.items() if name != settings.positional}
    assert sorted(listed) == sorted([*flags, "config", "json"])
    required = [name for name, field in flags.items() if field.is_required()]
    assert listed[: len(required) + len(settings.usual)] == [*required, *settings.usual]
    assert {name for names in settings.headings.values() for name in names} <= flags.keys()


MISTAKES = {
    "sft --model {base} --data nowhere.jsonl": "nowhere.jsonl",
    "sft --model no/such-model --data {demonstrations}": "neither a folder nor readable on the Hub",
    "sft --model {base} --data {demonstrations} --lerning-rate 1": "Did you mean '--learning-rate'?",
    "sft --model {base} --data {demonstrations} --config {config}": "Did you mean 'epochs'?",
    "sft --model {base} --data {demonstrations} --batch-size 0": "batch_size: input should be greater than 0",
    "sft --model {base} --data {demonstrations} --max-length 9999": "reads at most 512 tokens",
    "sft --model {base} --data {prompts}": "no response",
    "sft --data {demonstrations}": "'model' is required",
    "sft --model {reward} --data {demonstrations}": "needs a model that writes text",
    "dpo --model {sft} --data {demonstrations}": "no ranking",
    "dpo --model {sft} --data {rankings} --lora-rank 4": "whose lora_rank is 16",
    "dpo --model {sft} --data {rankings} --dora": "which is not DoRA",
    "dpo --model {sft} --data {rankings} --lora-targets q_proj": "which has other targets",
    "sft --model {base} --data {demonstrations} --lora-targets qproj": "Did you mean 'q_proj'?",
    "sft --model {base} --data {demonstrations} --full --dora": "--full trains no adapter",
    "dpo --model {sft} --data {rankings} --template plain": "trained with another chat template",
    "dpo --model {sft} --data {rankings} --loss ipo --label-smoothing 0.1": "ipo has no label smoothing",
    "dpo --model {sft} --data {rankings} --margin 1": "belongs to --loss simpo",
    "reward --model {sft} --data {rankings} --probe --full": "leaves the model frozen",
    "reward --model {sft} --data {rankings},flag=harmful": "is not a preference store",
    "ppo --model {sft} --data {prompts} --reward {reward} {reward} --reward-weights -1": "one number for each",
    "ppo --model {sft} --data {prompts} --reward {reward} --advantages rloo --responses 1": "--responses 2 or more",
    "ppo --model {sft} --data {prompts} --reward {reward} --ptx-weight 1": "Give --ptx-data",
    "reward --model {sft} --data {rankings} --eval-data {rankings} --model {base}": "Every prompt is held out",
    "ppo --model {sft} --data {prompts} --reward {sft}": "is not a reward model",
    "ppo --model {sft} --data {prompts} --reward {reward},label=good": "Drop ,label=good",
    "ppo --model {sft} --data {prompts} --reward nowhere.py:f": "nowhere.py does not exist",
    "ppo --model {sft} --data {prompts} --reward {broken}:f": "ZeroDivisionError",
    "ppo --model {sft} --data {prompts} --reward json:lodas": "Did you mean 'loads'?",
}


@pytest.fixture
def places(base, sft, reward, files, tmp_path):
    written = {"config": "epoch: 2\n", "prompts.txt": "One?\nTwo?\n", "broken.py": "1 / 0\n"}
    for name, text in written.items():
        (tmp_path / name).write_text(text)
    found = {path.stem: path for path in (*files.iterdir(), *(tmp_path / name for name in written))}
    return found | {"base": base, "sft": sft.path, "reward": reward.path}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("command", "cause"), MISTAKES.items())
def test_a_mistake_is_one_message_and_harms_no_earlier_output(command, cause, places, dpo, capsys):
    before = contents(dpo.path)
    capsys.readouterr()
    assert main([*command.format(**places).split(), "--out", str(dpo.path), "--overwrite"]) == 1
    printed = capsys.readouterr()
    assert cause in printed.err.partition("align: ")[2]
    assert "Loaded" not in printed.err
    assert not printed.out
    assert contents(dpo.path) == before


def test_a_finished_output_is_kept_until_overwriting_is_asked_for(places, tmp_path, capsys):
    def run(*more):
        command = "sft --model {base} --data {demonstrations} --samples 0 --json".format(**places)
        return main([*command.split(), "--out", str(tmp_path / "out"), *more]), capsys.readouterr()

    assert json.loads(run("--max-steps", "1")[1].out)["steps"] == 1
    first = contents(tmp_path / "out")
    assert "finished already" in run("--max-steps", "1", "--token-budget", "64")[1].err
    status, printed = run("--max-steps", "2")
    assert status == 1
    assert "max_steps was 1, is now 2" in printed.err
    assert contents(tmp_path / "out") == first
    assert json.loads(run("--max-steps", "2", "--overwrite")[1].out)["steps"] == 2
    assert contents(tmp_path / "out").keys() == first.keys()


def test_someone_elses_files_are_never_replaced(places, tmp_path, capsys):
    (tmp_path / "README.md").write_text("mine")
    assert main(f"sft --model {places['base']} --data {places['demonstrations']} --out {tmp_path} --overwrite".split())
    assert "which align did not write" in capsys.readouterr().err
    assert (tmp_path / "README.md").read_text() == "mine"


def test_the_help_is_aligned(capsys):
    assert main(["--help"]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    names, descriptions = zip(*(row.strip().split("  ", 1) for row in rows), strict=True)
    assert list(names) == list(COMMANDS)
    assert len({row.index(text.strip()) for row, text in zip(rows, descriptions, strict=True)}) == 1


def test_a_reward_that_exits_is_an_error(places, tmp_path, capsys):
    (tmp_path / "leaves.py").write_text("import sys\ndef f(completions):\n    sys.exit()\n")
    assert main(f"score --reward {tmp_path}/leaves.py:f --data {places['rankings']}".split()) == 1
    assert "SystemExit" in capsys.readouterr().err


def test_a_name_that_is_not_close_is_not_suggested(capsys):
    assert main(["sft", "--colour-scheme", "x"]) == 1
    assert "Did you mean" not in capsys.readouterr().err


def test_data_that_would_be_refused_fails_the_check(places):
    assert [main(["data", "check", str(places["demonstrations"]), "--stage", stage]) for stage in ("sft", "dpo")] == [
        0,
        1,
    ]


def test_only_without_may_be_repeated():
    assert Source.model_validate("votes.db,without=Ann,without=Bo").without == "Ann+Bo"
    for option in ("limit", "prompt"):
        with pytest.raises(ValueError, match="given twice"):
            Source.model_validate(f"rows.csv,{option}=1,{option}=2")


def test_score_prints_one_line_for_each_group(places, capsys):
    capsys.readouterr()
    assert main("score --reward tests.tiny:says_yes --data {rankings}".format(**places).split()) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["scores"] for row in rows] == [[1, 0], [0, 1, 0], [0, 1]] * 16


def test_init_replaces_no_file(tmp_path, capsys):
    (recipe := tmp_path / "configs/quickstart.yaml").parent.mkdir()
    recipe.write_text("mine")
    assert main(["init", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kept"] == ["configs/quickstart.yaml"]
    assert recipe.read_text() == "mine"
    assert (tmp_path / "data/honesty/judge.py").is_file()
    assert main(["init", str(recipe)]) == 1
    assert "cannot be written" in capsys.readouterr().err
