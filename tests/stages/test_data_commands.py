import json
import subprocess
import sys

import pytest
from transformers import LlamaConfig

from pipeline.api import check_data
from pipeline.cli import main
from tests.vocabularies import chat_tokenizer

PAIRS = "prompt,chosen,rejected\nq,long,b\nq,long,b\nr,long,b\ns,a,long\nt,same,same\n"


@pytest.fixture
def pairs(tmp_path):
    (path := tmp_path / "pairs.csv").write_text(PAIRS)
    return path


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A model's folder without weights, which `check` must not need."""
    monkeypatch.setenv("ALIGN_CACHE", str(tmp_path / "cache"))
    chat_tokenizer("llama3").save_pretrained(tmp_path / "model")
    LlamaConfig(max_position_embeddings=256).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_check_counts_and_gives_a_verdict(pairs, capsys):
    assert main(["data", "check", str(pairs), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    expected = {"stage": "dpo", "accepted": False, "rows": 5, "kept": 4, "duplicates": 1, "longer_wins": 0.75}
    assert {name: report[name] for name in expected} == expected
    assert f"1 equal responses (first: {pairs}, line 6)" in str(check_data(pairs))
    assert "--max-skipped 0.2" in report["objection"]
    assert "`align dpo` accepts" in str(check_data(pairs, max_skipped=0.2))


def test_check_names_what_a_stage_lacks(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,reply\nq,a\n")
    assert check_data(path).stage == "ppo"
    assert "Its columns are: prompt, reply" in check_data(path, stage="sft").objection


@pytest.mark.parametrize(
    ("stage", "trained"),
    [
        ("sft", ["long<|eot_id|>"]),
        ("dpo", ["long<|eot_id|>", "b<|eot_id|>"]),
        ("reward", ["<|eot_id|>"] * 2),
        ("ppo", []),
    ],
)
def test_check_marks_the_trained_tokens(stage, trained, pairs, model):
    report = check_data(pairs, model=model, stage=stage)
    example = str(report).partition("\n\n<s>")[2]
    assert [part.partition("⟧")[0] for part in example.split("⟦")[1:]] == trained
    coloured = report.__rich__()
    assert [coloured.plain[start:end] for start, end, style in coloured.spans if "green" in style] == trained
    assert report.max_length == (128 if stage == "ppo" else 256)


def test_text_from_a_file_cannot_drive_the_terminal(tmp_path):
    (path := tmp_path / "a.txt").write_text("[red]\x1b[2J")
    assert check_data(path).__rich__().plain.endswith("user: [red]\\x1b[2J")


def test_check_without_a_model_imports_no_torch(pairs):
    code = "import sys, pipeline.cli; pipeline.cli.main(); print({'torch', 'transformers'} & {*sys.modules})"
    result = subprocess.run([sys.executable, "-c", code, "data", "check", pairs], capture_output=True, text=True)
    assert "4 of 5 rows" in result.stdout
    assert result.stdout.endswith("set()\n")


def test_convert_writes_rows_and_accounts_for_the_rest(tmp_path, capsys):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "q", "responses": ["a", "b", "c"], "ranks": [2, 1, 2]}\n"q"')
    assert main(["data", "convert", str(path), "--to", "pairs"]) == 0
    out, err = capsys.readouterr()
    rows = map(json.loads, out.splitlines())
    assert [row["chosen"][0]["content"] + row["rejected"][0]["content"] for row in rows] == ["ba", "bc"]
    assert "1 of 2 rows kept" in err
    assert "1 comparisons in those rows are ties" in err


def test_convert_writes_nothing_from_a_malformed_file(pairs, capsys):
    pairs.write_text(PAIRS + "a,b,c,d\n")
    assert main(["data", "convert", str(pairs), "--to", "groups"]) == 1
    out, err = capsys.readouterr()
    assert (out, "line 7" in err) == ("", True)
