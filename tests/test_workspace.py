"""An output folder loses only what align put there, whenever the user's own files arrive."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from pipeline import UserError
from pipeline.outputs.changes import with_changes
from pipeline.outputs.output import FORMAT, Output, read_output
from pipeline.outputs.work_files import DRAFT, saved_step
from pipeline.outputs.workspace import Workspace

MINE = ["draft/notes.txt", "checkpoints/notes.txt", "checkpoints/step-best/w", "replacement/metrics.jsonl", ".lock"]


def record(seed):
    return {"format": FORMAT, "stage": "sft", "identity": {"stage": "sft", "seed": seed}, "defaults": []}


def put(out, names, text="mine"):
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(text)


@contextmanager
def claim(out, seed, overwrite=False):
    workspace = Workspace(out, record(seed), overwrite)
    try:
        yield workspace, workspace.claim()
    finally:
        workspace.release()


def run(out, seed, overwrite=False, finishes=True, meanwhile=(), files=("weights",)):
    """Returns the step that it went on from, or None if it was finished already."""
    with claim(out, seed, overwrite) as (workspace, folder):
        if isinstance(folder, Output):
            return None
        step = saved_step(folder)
        put(folder, [f"checkpoints/step-{step + 1:09d}/state.json", "metrics.jsonl"], "ours")
        put(out, meanwhile)
        if finishes:
            put(folder / DRAFT, files, str(seed))
            workspace.finish({"summary": []})
        return step


def listing(out):
    return {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}


LIFE = [
    {"seed": 0, "finishes": False},
    {"seed": 1, "finishes": False, "overwrite": True},
    {"seed": 1},
    {"seed": 2, "finishes": False, "overwrite": True},
    {"seed": 3, "overwrite": True},
    {"seed": 3, "overwrite": True},
]


@pytest.mark.parametrize("moment", range(len(LIFE)))
def test_the_users_folders_outlive_every_run(tmp_path, moment):
    for place, settings in enumerate(LIFE):
        run(tmp_path, **settings, meanwhile=MINE if place == moment else ())
    assert listing(tmp_path) == {*MINE, "weights", "metrics.jsonl", "manifest.json"}
    assert {(tmp_path / name).read_text() for name in MINE} == {"mine"}


def test_runs_of_the_users_in_folders_of_those_names_are_left_alone(tmp_path):
    run(tmp_path / "draft", 0)
    run(tmp_path / "replacement", 1, finishes=False)
    before = listing(tmp_path)
    assert [run(tmp_path, 0, finishes=False), run(tmp_path, 0), run(tmp_path, 1, overwrite=True)] == [0, 1, 0]
    assert listing(tmp_path) == before | {"weights", "metrics.jsonl", "manifest.json"}


def test_a_file_of_the_users_that_a_result_would_cover_is_kept(tmp_path):
    run(tmp_path, 0, meanwhile=["README.md"], files=["README.md"])
    put(tmp_path, ["report.html"])
    run(tmp_path, 1, overwrite=True, files=["README.md", "report.html"])
    assert {path.name: path.read_text() for path in tmp_path.glob("*.bak")} == {
        "README.md.1.bak": "mine",
        "report.html.1.bak": "mine",
    }
    put(tmp_path, ["run.json"], "{}")
    assert run(tmp_path, 1) is None
    with pytest.raises(UserError, match="which align did not write"):
        run(tmp_path, 2, overwrite=True)
    assert (tmp_path / "run.json").exists()


@pytest.mark.parametrize("again", [True, False])
def test_overwrite_runs_a_finished_run_again_and_that_resumes(tmp_path, again):
    assert [run(tmp_path, 0), run(tmp_path, 0), run(tmp_path, 0, overwrite=True)] == [0, None, 0]
    run(tmp_path, 0, overwrite=True, finishes=False)
    assert [run(tmp_path, 0, overwrite=again), run(tmp_path, 0)] == [1, None]


def test_an_earlier_releases_unfinished_replacement_resumes(tmp_path):
    def export(seed):
        return {"format": 1, "stage": "export", "identity": record(seed)["identity"]}

    run(tmp_path, 0)
    put(tmp_path, ["replacement/run.json"], json.dumps(export(1)))
    put(tmp_path, ["replacement/checkpoints/step-000000004.pt"])
    assert [run(tmp_path, 1, finishes=False), run(tmp_path, 1)] == [4, 5]
    assert {path.name for path in tmp_path.iterdir()} == {"weights", "metrics.jsonl", "manifest.json"}


def test_a_kill_while_a_result_moves_into_place_is_completed(tmp_path, monkeypatch):
    run(tmp_path, 0)
    replace = Path.replace
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda old, new: 1 / 0 if new == tmp_path / "weights" else replace(old, new))
        run(tmp_path, 1, overwrite=True)
    assert run(tmp_path, 1, overwrite=True) is None
    assert read_output(tmp_path).manifest["identity"]["seed"] == 1 and (tmp_path / "weights").read_text() == "1"


def test_a_change_that_trained_nothing_is_not_recorded():
    first = with_changes([], {"reward": "a"}, {"reward": "b"}, 3)
    assert with_changes(first, {"reward": "b"}, {"reward": "c"}, 3) == [
        {"what": "reward", "after_step": 3, "was": "a", "now": "c"}
    ]
    assert with_changes(first, {"reward": "b"}, {"reward": "a"}, 3) == []
    assert [change["after_step"] for change in with_changes(first, {"reward": "b"}, {"reward": "a"}, 5)] == [3, 5]
