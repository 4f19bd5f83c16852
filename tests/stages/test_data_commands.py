import json
import shutil
import subprocess
import sys

import pytest
from transformers import LlamaConfig

import pipeline
from pipeline import UserError, check_data
from pipeline.cli import main
from tests import tiny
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


def edit_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


REFUSED = {
    "a classifier": (lambda folder: edit_config(folder, architectures=["LlamaForSequenceClassification"]), {}),
    "no text model": (lambda folder: edit_config(folder, model_type="vit", architectures=["ViTModel"]), {}),
    "an unknown format": (lambda folder: edit_config(folder, quantization_config={"quant_method": "new"}), {}),
    "too few rows for its tokens": (lambda folder: edit_config(folder, vocab_size=10), {}),
    "no room for a prompt": (lambda folder: None, {"max_length": 40, "max_new_tokens": 40}),
    "all held out": (lambda folder: None, {"held_out": 0.999}),
    "an unknown variable": (lambda folder: None, {"chat_template_kwargs": {"mood": 1}}),
}


@pytest.mark.parametrize("case", REFUSED)
def test_check_refuses_what_the_stage_refuses_in_the_same_words(case, base, tmp_path):
    spoil, settings = REFUSED[case]
    spoil(folder := shutil.copytree(base, tmp_path / "model"))
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.demonstrations(2))
    with pytest.raises(UserError) as refusal:
        pipeline.sft(model=folder, data=data, out=tmp_path / "out", device="cpu", **settings)
    try:
        objection = check_data(data, model=folder, **settings).objection
    except UserError as error:
        objection = str(error)
    assert objection == str(refusal.value)
