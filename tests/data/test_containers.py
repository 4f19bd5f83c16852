import gzip
import json
import re
import subprocess
import sys
import zipfile

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import check_data, convert_data
from pipeline.data import json_rows, limits
from pipeline.data.reading import Entry, read_source
from pipeline.data.sources import Source, content_hash
from pipeline.errors import UserError

PAIRS = [("Agent?", "007"), ('Price, café;\n"net"?', "1.50"), ("Sodium?", "NA"), ("Null?", "None")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
CSV = 'prompt,response\nAgent?,007\n"Price, café;\n""net""?",1.50\nSodium?,NA\nNull?,None\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def separated(separator):
    return CSV.replace(",", separator).replace(f"Price{separator}", "Price,")


def pairs(*sources):
    return [(row["prompt"], *row["responses"]) for row in convert_data(list(sources), to="groups")]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    raw = content if isinstance(content, bytes) else content.encode()
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)
    return path


ORDINARY = {
    "clean.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + separated(";"),
    "spaced.csv": separated(", "),
    "tabs.tsv": separated("\t"),
    "tabs.txt": separated("\t"),
    "title.csv": "Questions, spring, draft\n\n" + CSV.replace("prompt,response", " Prompt ,RESPONSE") + ",\n\n",
    "joined.csv": CSV.replace("Sodium", "\ufeffprompt,response\nSodium"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "packed.csv.gz": CSV,
    "odd [1], é=2.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS, indent=2),
    "packed.json.gz": json.dumps(ROWS),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_reads_like_a_clean_one(name, tmp_path):
    assert pairs(save(tmp_path / name, ORDINARY[name])) == PAIRS


@pytest.mark.parametrize("block", [1, 7, 50, 64, 100])
def test_json_may_be_cut_anywhere_between_blocks(block, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "PIECE", block)
    path = save(tmp_path / "a.json", json.dumps(ROWS, indent=1))
    assert pairs(path) == PAIRS
    assert [entry.line for entry in read_source(Source(path=str(path))) if isinstance(entry, Entry)] == [2, 6, 10, 14]


def test_text_is_one_prompt_a_line(tmp_path):
    assert pairs(save(tmp_path / "a.txt", "\ufeffOne, two\r\n\r\n007\n")) == [("One, two",), ("007",)]


def test_a_workbook_reads_as_displayed(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the next sheet"])
    sheet = book.create_sheet("Data")
    for row in (
        ["Title"],
        [],
        ["Prompt", "Response"],
        ["a", 7, None, "a note"],
        ["b", 1.5],
        ["c", "#NAME?"],
        ["d", 1.25],
    ):
        sheet.append(row)
    sheet["B4"].number_format, sheet["B5"].number_format, sheet["B7"].number_format = "000", "0.00", "0.0"
    book.save(path := tmp_path / "a.xlsx")
    assert pairs(path) == [("a", "007"), ("b", "1.50"), ("d", "1.25")]
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(UserError, match="sheet=NAME"):
        pairs(path)
    assert pairs(f"{path},sheet=Data,limit=1") == [("a", "007")]


def test_parquet_adds_no_neighbours_fields_to_tool_calls(tmp_path):
    def row(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [call]}]}

    pq.write_table(pa.Table.from_pylist([row({"a": 1}), row({"b": "x"})]), path := tmp_path / "a.parquet")
    calls = [row["messages"][1]["tool_calls"][0] for row in convert_data(path, to="messages")]
    assert [call["function"]["arguments"] for call in calls] == [{"a": 1}, {"b": "x"}]


def test_arrow_json_and_class_labels_are_decoded(tmp_path):
    turns = pa.array([json.dumps({"role": "user", "content": "q"})], pa.json_())
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 1], turns), "response": ["r"]})
    pq.write_table(table, path := tmp_path / "a.parquet")
    assert pairs(path) == [([{"role": "user", "content": "q"}], "r")]
    votes = datasets.Dataset.from_list([{"prompt": "q", "response_1": "a", "response_2": "b", "winner": 1}])
    votes.cast_column("winner", datasets.ClassLabel(names=["1", "2"])).save_to_disk(tmp_path / "saved")
    assert convert_data(tmp_path / "saved", to="groups")[0]["ranks"] == [2, 1]


def test_folders_globs_and_limits(tmp_path):
    for name in ("train-0.csv", "more/train-1.csv", "test.csv", ".hidden/x.csv", "README.md", "notes.txt"):
        save(tmp_path / name, f"prompt\n{name}\n")
    assert pairs(tmp_path) == [("more/train-1.csv",), ("train-0.csv",)]
    assert pairs(f"{tmp_path},split=test", f"{tmp_path},limit=1") == [("test.csv",), ("more/train-1.csv",)]
    assert pairs(f"{tmp_path}/[Rt]*") == [("test.csv",), ("train-0.csv",)]


def test_a_file_that_only_sounds_like_a_split_is_not_dropped(tmp_path):
    save(tmp_path / "billing.csv", CSV)
    save(tmp_path / "dev_tools.csv", CSV)
    with pytest.raises(UserError, match=r"dev_tools\.csv may be held-out"):
        pairs(tmp_path)
    assert pairs(f"{tmp_path}/**") == PAIRS * 2


def test_saved_splits(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert (pairs(tmp_path), pairs(f"{tmp_path},split=test")) == (PAIRS, PAIRS[:1])
    with pytest.raises(UserError, match="one of: train, test"):
        pairs(f"{tmp_path},split=dev")


def test_hub_sets(monkeypatch):
    calls, rows = [], list(ROWS)

    def load_dataset(*arguments, **options):
        calls.append((arguments, options))
        return datasets.Dataset.from_list(rows)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert pairs("owner/set,config=en,split=test,revision=v1,limit=2") == PAIRS[:2]
    assert calls[-1] == (("owner/set", "en"), {"split": "test", "revision": "v1", "data_dir": None})
    before = content_hash(Source(path="owner/set"))
    rows.reverse()
    assert content_hash(Source(path="owner/set")) != before


def test_column_mapping(tmp_path):
    path = save(tmp_path / "a.csv", "Ticket text,Sent,context,question\nq,r,c,other\n")
    assert pairs(f"{path},prompt=ticket text,response=Sent") == [("q\n\nc", "r")]
    assert pairs(f"{path},prompt=ticket text,response=Sent,input=") == [("q", "r")]
    with pytest.raises(UserError, match=r"no column 'Sant'\. Did you mean 'Sent'"):
        pairs(f"{path},response=Sant")


MALFORMED = {
    "cut.jsonl": (JSONL + '{"prompt": "a\n' + JSONL, "line 5: the row is not valid JSON"),
    "open.json": (json.dumps(ROWS)[:-1], "line 1: the row is not valid JSON"),
    "twice.jsonl": (JSONL + '{"prompt": "a", "prompt": "b"}', "line 5: the key 'prompt' has two values"),
    "number.jsonl": (JSONL + "3\n", "line 5: expected an object"),
    "latin.csv": (CSV.encode("latin-1"), "line 3: this is not UTF-8"),
    "wide.csv": (CSV.encode("utf-16"), "line 1: .*UTF-8"),
    "commas.csv": (CSV + "a,b,c\n", "line 7: the row has 3 cells under 2 columns"),
    "trailing.csv": ("prompt,response,\na,b,c,\n", "line 2: the row has 4 cells"),
    "quote.csv": (CSV + '"a,b\nc,d\n', "line 7: a quoted cell is not closed"),
    "twice.csv": ("prompt,Prompt\na,b\n", "line 1: two columns are named"),
    "other.tsv": ("text\tlabel\na, b, c\t1\n", "line 2: the columns 'text', 'label' match no known shape"),
    "empty.csv": ("prompt,response\n", "holds no rows"),
    "text.xlsx": (CSV, "not a readable xlsx"),
    "text.parquet": (CSV, "not a readable Parquet"),
    "a.docx": (CSV, "cannot tell the format"),
    "deep.json": ('{"prompt": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "line 1: .*100 levels"),
    "cell.csv": ("prompt,responses\na," + "[" * 150 + "]" * 150, "line 2: .*100 levels"),
    "many.json": (json.dumps({"prompt": "a", "responses": ["b"] * 65}), "line 1: .*limit is 64"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_file_is_named_with_line_and_cause(name, tmp_path):
    content, cause = MALFORMED[name]
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        pairs(save(tmp_path / name, content))


def test_a_huge_parquet_row_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)
    pq.write_table(pa.table({"prompt": ["a"] * 9 + ["b" * 2000]}), path := tmp_path / "a.parquet")
    with pytest.raises(UserError, match="line 10: the row is larger"):
        pairs(path)


CAPPED = """
import resource, sys
from pipeline.data.reading import Source, UserError, read_source
resource.setrlimit(resource.RLIMIT_DATA, (500 << 20, 500 << 20))
for path in sys.argv[1:]:
    try:
        list(read_source(Source(path=path)))
    except UserError as error:
        print(error)
"""


def test_rows_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    bombs = {"text.jsonl": ('{"prompt": "', "a"), "deep.json": ('{"x": ', "["), "line.txt": ("", "a")}
    bombs["quote.csv"] = ('prompt\n"', "a" * 1023 + "\n")
    for name, (opening, filler) in bombs.items():
        megabyte = gzip.compress(filler.encode() * ((1 << 20) // len(filler)))
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(opening.encode()) + megabyte * 2000)
    command = [sys.executable, "-c", CAPPED, *tmp_path.iterdir()]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.count("than the limit of") == 4


def test_a_formula_without_a_saved_value_is_no_blank(tmp_path):
    book = openpyxl.Workbook()
    for row in (["prompt", "response", "label"], ["a", "b", "=1>2"], ["c", "d", None], ["e", "f", '=""']):
        book.active.append(row)
    book.save(path := tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="line 2: label is 'a formula whose value was never saved'"):
        check_data(path, stage="sft")
    with zipfile.ZipFile(path) as unsaved, zipfile.ZipFile(computed := tmp_path / "b.xlsx", "w") as saved:
        for name in unsaved.namelist():
            xml = re.sub(rb'<c r="C2">(<f>.*?</f>).*?</c>', rb'<c r="C2" t="b">\1<v>0</v></c>', unsaved.read(name))
            saved.writestr(name, xml.replace(b'<c r="C4">', b'<c r="C4" t="str">'))
    stats = check_data(computed, stage="sft").stats
    assert (stats.kept, stats.skipped) == (2, {"judged bad": 1})
