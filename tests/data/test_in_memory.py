"""A Dataset, a DataFrame or a list of dicts reads as the same rows do from a file."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline import UserError, check_data, convert_data
from pipeline.data.sources import Source, content_hash
from tests import tiny

PAIRS = [{"prompt": f"q{n}", "chosen": f"a{n}", "rejected": f"b{n}"} for n in range(6)]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "1"}}}
OTHER_CALL = {"type": "function", "function": {"name": "negate", "arguments": {"b": "2"}}}
SETS = {
    "pairs": PAIRS,
    "nested": [
        {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]}
        for call in (CALL, OTHER_CALL)
    ],
    "gaps": [
        {"prompt": "q", "responses": ["a", "b", "c"], "scores": [1.5, None, 2.0], "system": "s", "annotator": None},
        {"prompt": "r", "responses": ["a", "b"], "scores": [3.0, 1.0], "system": None, "annotator": "ann"},
    ],
    "a column called path": [{"path": "a.jsonl", "prompt": "q", "rows": 3, "limit": 1}] * 2,
}
CONTAINERS = {
    "list": list,
    "frame": pd.DataFrame,
    "frame with pd.NA": lambda rows: pd.DataFrame(rows).convert_dtypes(),
    "frame with an index": lambda rows: pd.DataFrame(rows, index=[7] * len(rows)),
    "frame with a column as index": lambda rows: pd.DataFrame(rows).set_index(next(iter(rows[0]))),
    "frame of arrays": lambda rows: datasets.Dataset.from_list(rows).to_pandas(),
    "dataset": datasets.Dataset.from_list,
    "formatted dataset": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy", columns=[]),
}


def groups(data):
    return convert_data(data, to="groups")


def identity(data):
    return content_hash(Source.model_validate(data))


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", SETS)
def test_rows_give_the_groups_of_their_file(file, name, container):
    rows = SETS[name]
    assert groups(CONTAINERS[container](rows)) == groups(file(*rows))
    assert identity(CONTAINERS[container](rows)) == identity(rows)


def test_a_dataset_is_read_and_identified_as_it_was_rearranged(file, tmp_path):
    datasets.Dataset.from_list(PAIRS).save_to_disk(tmp_path / "saved")
    whole = datasets.load_from_disk(tmp_path / "saved")
    views = [whole, whole.shuffle(seed=0), whole.select([4, 1]), whole.filter(lambda row: row["prompt"] > "q2")]
    for view in views:
        assert groups(view) == groups(file(*view))
    assert len(set(map(identity, views))) == 4


def test_a_class_label_gives_its_name():
    votes = datasets.Dataset.from_list([{"prompt": "q", "response_1": "a", "response_2": "b", "winner": 1}])
    assert groups(votes.cast_column("winner", datasets.ClassLabel(names=["1", "2"])))[0]["ranks"] == [2, 1]


def test_numpys_values_and_pandas_blanks_are_plain_ones():
    row = {"prompt": np.str_("q"), "responses": np.array(["a", "b"]), "ranks": (np.int64(2), np.float32(1))}
    blanks = {"system": pd.NA, "annotator": np.nan, "when": pd.NaT, "file": Path("a.txt")}
    assert groups([row | blanks]) == [{"prompt": "q", "responses": ["a", "b"], "ranks": [2, 1]}]


def test_options_and_paths_beside_rows(file):
    path, numbered = file(*PAIRS[:2]), pd.DataFrame([["q", "a"], ["r", "b"]])
    mapped = {"rows": numbered, "limit": 1, "columns": {"prompt": 0, "response": 1}}
    found = groups([path, PAIRS[2:3], pd.DataFrame(PAIRS[3:4]), mapped, {"path": path, "limit": 1}])
    assert [group["prompt"] for group in found] == ["q0", "q1", "q2", "q3", "q", "q0"]
    assert groups([{"path": path, "limit": 1}, {"path": path}]) == groups([PAIRS[0], *PAIRS[:2]])
    assert identity(mapped) != identity(mapped | {"limit": 2})


def test_rows_are_the_same_in_another_process_and_a_changed_cell_is_not():
    code = f"from pipeline.data.sources import *; print(content_hash(Source(rows={PAIRS})))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == identity(PAIRS)
    assert identity([*PAIRS[:5], PAIRS[5] | {"chosen": "other"}]) != identity(PAIRS)
    sent = pickle.loads(pickle.dumps(Source(rows=datasets.Dataset.from_list(PAIRS))))  # as to a run's other processes
    assert groups(sent) == groups(PAIRS)


def cyclic():
    cell = []
    cell.append(cell)
    return [{"prompt": cell}]


MISTAKES = [
    (list, "'data' is an empty list"),
    (pd.DataFrame, "this DataFrame holds no rows"),
    (lambda: datasets.Dataset.from_list(PAIRS).select([]), "this Dataset holds no rows"),
    (lambda: datasets.DatasetDict(test=datasets.Dataset.from_list(PAIRS)), "choose a split.*It has: test"),
    (lambda: [datasets.DatasetDict(test=datasets.Dataset.from_list(PAIRS)), "a.csv"], "choose a split"),
    (lambda: datasets.Dataset.from_list(PAIRS).to_iterable_dataset(), r"Give list\(data\)"),
    (lambda: datasets.Dataset.from_list(PAIRS).with_transform(dict), r"\.map\(\)"),
    (lambda: (row for row in PAIRS), r"Give list\(data\)"),
    (lambda: PAIRS[0], "a dict gives options.*a list of dicts"),
    (lambda: ["What is 2 + 2?", "Why?"], r"'What is 2 \+ 2\?': no such file.*\"prompt\": text"),
    (lambda: ["Say 1/2. " * 200], "no such file.*Prompts go in"),
    (lambda: pd.Series(["q"]), "a list of dicts.*not this Series"),
    (lambda: [*PAIRS, "a.jsonl"], "mixes rows with sources"),
    (lambda: [*PAIRS, {"path": "a.jsonl"}], "mixes rows with sources"),
    (lambda: [{"path": "a.jsonl", "limt": 1}], "Did you mean 'limit'"),
    (lambda: {"path": "a.jsonl", "rows": PAIRS}, "a path or rows"),
    (lambda: {"rows": PAIRS, "split": "test"}, "'split' does not apply"),
    (lambda: [*PAIRS, None], "row 7: expected a dict"),
    (lambda: [*PAIRS, {"prompt": object()}], "row 7: a cell holds a object"),
    (lambda: [*PAIRS, {"prompt": "q", "responses": ["a", "b"], "ranks": [1, "x"]}], "row 7: expected a number"),
    (lambda: [{"a": 1}], "row 1: the columns 'a' match no known shape.*\"columns\""),
    (lambda: pd.DataFrame([["q", "r"]], columns=["prompt", "prompt"]), "the same name"),
    (cyclic, "row 1: the row is nested deeper"),
]


@pytest.mark.parametrize(("data", "message"), MISTAKES)
def test_other_data_gets_a_message_that_says_what_to_pass(data, message):
    with pytest.raises(UserError, match=message) as error:
        check_data(data())
    assert len(str(error.value)) < 300


def test_a_skipped_row_is_named():
    (place,) = check_data([*PAIRS, PAIRS[0] | {"chosen": "b0"}]).stats.first_skipped.values()
    assert place.endswith("(in memory), row 7")


def test_importing_the_same_rows_again_adds_no_vote(tmp_path):
    store = tmp_path / "votes.db"
    for data in (PAIRS, pd.DataFrame(PAIRS)):
        pipeline.import_preferences(data, store=store)
    exported = pipeline.export_preferences(store=store)
    assert len(exported) == len(PAIRS) and groups(exported) == groups(store)


def test_a_recipe_holds_no_rows(base, tmp_path):
    stages = [{"name": "dpo", "model": str(base), "data": PAIRS}]
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps({"stages": stages}))
    with pytest.raises(UserError, match="A recipe holds no rows"):
        pipeline.run(recipe, out=tmp_path, check=True)


def test_a_stage_trains_as_on_the_file_and_knows_its_rows_again(stage, sft, capsys):
    rows, settings = tiny.rankings(48), {"max_steps": 2, "eval_every": 0, "samples": 0}
    expected, output = stage("dpo", sft, **settings), stage("dpo", sft, data=pd.DataFrame(rows), **settings)
    assert [row["loss"] for row in output.metrics] == [row["loss"] for row in expected.metrics]
    assert output.results["held_out"] == expected.results["held_out"] > 0
    assert set(output.trained_prompts()) == set(expected.trained_prompts())
    (named,) = output.manifest["data"]
    assert named.keys() == {"path", "hash"} and named["path"].endswith("(in memory)")
    assert not any(row["prompt"] in json.dumps(output.manifest) for row in rows)
    stage("dpo", sft, data=datasets.Dataset.from_list(rows), out=output.path, **settings)
    assert "finished already" in capsys.readouterr().err
    with pytest.raises(UserError, match="data has changed"):
        stage("dpo", sft, data=rows[1:], out=output.path, **settings)


@pytest.mark.heavy
def test_the_other_settings_take_rows_too(stage, sft, tmp_path):
    prompts, text = [{"prompt": text} for text in tiny.questions(12, start=300)], [{"prompt": "yes no yes no"}] * 4
    results = []
    for given in (pd.DataFrame, lambda rows: tiny.write_rows(tmp_path / f"{len(rows)}.jsonl", rows)):
        data = {"data": given(prompts[:7]), "eval_data": given(prompts[7:]), "ptx_data": given(text)}
        ppo = stage("ppo", sft, reward=tiny.says_yes, max_steps=1, **data)
        data = {"data": given(prompts[7:]), "text": given([{"prompt": "no no yes"}]), "copied_from": given(text)}
        report = pipeline.evaluate(model=ppo, baseline=sft, max_new_tokens=4, out=ppo.path.with_name("eval"), **data)
        results.append((ppo.metrics[0]["loss"], ppo.results["reward"], report.results["models"][0]["perplexity"]))
        assert "yes no yes no" not in json.dumps([ppo.manifest, report.manifest["settings"]])
    assert results[0] == results[1]
