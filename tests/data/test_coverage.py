"""Every file, row and column of a source is used or reported, however the file was saved."""

import csv
import json
import random

import datasets
import openpyxl
import pytest

from pipeline import check_data, convert_data
from pipeline.data import json_rows
from pipeline.errors import UserError


def pairs(source):
    return [(row["prompt"], *row["responses"]) for row in convert_data(source, to="groups")]


@pytest.fixture
def save(tmp_path):
    def save(name, text):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    return save


def test_unread_columns_are_listed(save, capsys):
    turns = [{"role": "user", "content": "q", "sent_at": 1}, {"role": "assistant", "content": "a"}]
    rows = [
        {"messages": turns, "thumbs": "up", "Topic": "x"},
        {"prompt": "q", "chosen": "a", "rejected": "b", "ranks": 1},
    ]
    path = save("a.json", json.dumps(rows))
    report = check_data(path)
    assert report.to_json()["unread"] == ["Topic", "sent_at (in a turn)", "ranks"]
    assert "Not read    Topic, sent_at (in a turn), ranks" in str(report)
    convert_data(path, to="messages")
    assert "Labels: thumbs. Not read: Topic, sent_at (in a turn), ranks." in capsys.readouterr().err


def test_titles_repeated_headers_and_nameless_columns_are_reported(save):
    path = save("a.csv", "Spring survey\n\nprompt,,response\nq,note,a\nprompt,,response\nr,,b\n")
    stats = check_data(path).stats
    assert (stats.kept, list(stats.unread)) == (2, ["column 2"])
    assert stats.left_out == [
        f"{path}, line 1 ('Spring survey'), above the table",
        f"{path}, 1 rows that repeat the header",
    ]


def test_a_row_that_looks_like_a_header_is_data(save):
    path = save("a.csv", "prompt,response,topic\nq,a,t\nquestion,answer,context\nr,b,t\n")
    assert pairs(path) == [("q", "a"), ("question", "answer"), ("r", "b")]


def test_a_title_that_sounds_like_a_column_is_a_title(save):
    assert pairs(save("a.csv", "Question\nprompt;response\nq;a\n")) == [("q", "a")]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("Instruction,Be kind\nprompt,response\nq,a\n", (1, 2)),
        ("Ticket,Kind\nHelp me,request\nWhy?,question\nThanks,other\n", (1, 3)),
    ],
)
def test_two_possible_headers_are_both_named(text, lines, save):
    with pytest.raises(UserError, match=r"may be line {} .* or line {} .*,header=".format(*lines)):
        pairs(save("a.csv", text))


def test_the_user_can_name_the_header(save):
    path = save("a.csv", "Instruction,Be kind\nprompt,response\nq,a\n")
    assert pairs(f"{path},header=2") == [("q", "a")]
    assert pairs(f"{path},header=1") == [("prompt",), ("q",)]


def test_no_file_of_a_folder_vanishes(save, tmp_path):
    for name in ("train_chat.jsonl", "unit_test_writing.jsonl", "dev_tools.jsonl", "test_chat.jsonl"):
        save(name, json.dumps({"prompt": name}))
    save("more.xls", "")
    save("empty.csv", "prompt\n")
    with pytest.raises(UserError, match=r"dev_tools.jsonl, unit_test_writing.jsonl may be held-out data, or"):
        pairs(tmp_path)
    assert len(pairs(f"{tmp_path}/**")) == 4
    left_out = check_data(f"{tmp_path},split=train").stats.left_out
    assert [note.removeprefix(f"{tmp_path}/") for note in left_out] == [
        "dev_tools.jsonl (validation split)",
        "more.xls (not a data file)",
        "test_chat.jsonl (test split)",
        "unit_test_writing.jsonl (test split)",
        "empty.csv (no rows)",
    ]


def test_other_sheets_and_splits_are_reported(tmp_path):
    book = openpyxl.Workbook()
    for row in (["prompt"], ["q"]):
        book.active.append(row)
    book.create_sheet("More").append(["Ticket"])
    book.save(path := tmp_path / "a.xlsx")
    assert check_data(path).stats.left_out == [f"{path}, the sheet More"]
    rows = datasets.Dataset.from_list([{"prompt": "q"}])
    datasets.DatasetDict(train=rows, extra=rows).save_to_disk(saved := tmp_path / "saved")
    assert check_data(saved).stats.left_out == [f"{saved}, the split extra"]


@pytest.mark.parametrize("option", ["sheet=A", "header=2", "split=test", "without=ann"])
def test_an_option_without_effect_is_refused(option, save):
    with pytest.raises(UserError, match="does not apply"):
        pairs(f"""{save("a.jsonl", '{"prompt": "q"}')},{option}""")


def test_a_workbook_ranks_by_values_and_skips_its_totals(tmp_path):
    book = openpyxl.Workbook()
    rows = [["prompt", "response_a", "response_b", "score_a", "score_b"], ["q", 0.5, 1234, 0.504, 0.501]]
    for row in [*rows, ["Total", None, None, 0.504, 0.501]]:
        book.active.append(row)
    for cell, form in {"B2": "0%", "C2": "#,##0", "D2": "0%", "E2": "0%"}.items():
        book.active[cell].number_format = form
    book.save(path := tmp_path / "a.xlsx")
    assert convert_data(path, to="groups") == [{"prompt": "q", "responses": ["50%", "1,234"], "ranks": [1, 2]}]
    assert check_data(path).objection is None


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Title"], ["prompt", "response", "label"], ["q", "a", 1], [None, "b", 0], ["r", "c"], ["s", "d"]):
        book.active.append(row)
    for cells in ("A1:C1", "A3:A4", "C4:C5"):
        book.active.merge_cells(cells)
    book.save(path := tmp_path / "a.xlsx")
    rows = convert_data(path, to="groups")
    assert [(row["prompt"], row.get("all_bad")) for row in rows] == [("q", None), ("q", True), ("r", True), ("s", None)]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("piece", [3, 16, 1000])
def test_an_array_reads_as_python_wrote_it(indent, piece, save, monkeypatch):
    monkeypatch.setattr(json_rows, "PIECE", piece)
    text = 'He said "NaN", \\"[1, NaN]\\ 😀 \\ud83d'
    rows = [{"prompt": text, "input": float("nan"), "response": 10**30}, {"prompt": "q", "response": "\ud83d"}]
    path = save("a.json", json.dumps(rows, indent=indent))
    assert pairs(path) == [(text, str(10**30))]
    assert check_data(path).stats.skipped == {"broken Unicode": 1}


WORDS = [
    "question",
    "answer",
    "prompt",
    "a,b",
    "c;d",
    "e\tf",
    'say "hi"',
    "two\nlines",
    "007",
    "1.50",
    "NA",
    "é中",
    "|",
    "{",
]


@pytest.mark.parametrize("seed", range(40))
def test_any_way_of_saving_a_table_gives_its_rows(seed, tmp_path):
    rng = random.Random(seed)
    rows = [[" ".join(rng.choices(WORDS, k=rng.randint(1, 2))) for _ in range(3)] for _ in range(rng.randint(1, 8))]
    header = [rng.choice([str.upper, str.title, " {} ".format])(name) for name in ("prompt", "response", "topic")]
    titles = rng.choice([[], [["Survey"]], [["Exported by", "Ann"], []], [["Spring; draft, 2"], ["", "", ""]]])
    table = [*titles, header, *(part for row in rows for part in [row, *[["", "", ""]] * rng.randint(0, 1)])]
    with (path := tmp_path / "a.csv").open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])) as file:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(file, delimiter=rng.choice(",;\t|"), quoting=quoting).writerows(table)
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    lines = [json.dumps(dict(zip(header, row, strict=True)), indent=rng.choice([None, 2])) for row in rows]
    (tmp_path / "a.jsonl").write_text(rng.choice(["\n", "\r\n\r\n"]).join(lines))
    for saved in (path, tmp_path / "a.xlsx", tmp_path / "a.jsonl"):
        assert pairs(saved) == [(prompt, response) for prompt, response, _ in rows]
