"""The cache is rebuilt when damaged, stays within its limit, and removes only idle entries of its own."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline import UserError, cache
from pipeline.hashing import digest_files


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ALIGN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(key, build=None):
    return cache.folder_entry("tokens", key, build or (lambda draft: (draft / "rows").write_text(key * 10_000)), Path)


def held(root):
    return "".join(sorted(path.read_text()[0] for path in root.glob("tokens/*/rows")))


@pytest.mark.parametrize("damage", ["cut short", "one letter", "missing", "no checksums", "a file"])
def test_a_folder_is_built_once_and_again_when_damaged(damage):
    rows = entry("a") / "rows"
    assert entry("a", pytest.fail) == rows.parent
    if damage == "missing":
        rows.unlink()
    elif damage == "no checksums":
        rows.with_name(cache.CHECKSUMS).write_bytes(b"\xff")
    elif damage == "a file":
        cache.remove(rows.parent)
        rows.parent.touch()
    else:
        rows.write_text("a" * 9_999 + ("b" if damage == "one letter" else ""))
    assert (entry("a") / "rows").read_text() == "a" * 10_000


@pytest.mark.parametrize("damaged", [b"", b"\xff", b"[1]", b"null", None])
def test_a_damaged_value_is_not_believed(root, damaged):
    cache.write_value("answers", "key", [0.25])
    assert cache.read_value("answers", "key") == [0.25]
    (path,) = (root / "answers").iterdir()
    path.write_bytes(path.read_bytes().replace(b"0.25", b"0.35") if damaged is None else damaged)
    assert cache.read_value("answers", "key") is None


def test_of_two_runs_that_build_one_entry_both_get_it(root):
    def overtaken(draft):
        (draft / "rows").write_text("late")
        entry("a")

    assert (entry("a", overtaken) / "rows").read_text() == "a" * 10_000
    assert len(list((root / "tokens").iterdir())) == 1


def test_a_full_cache_is_named_and_an_unreadable_input_is_not_blamed_on_it(root, tmp_path):
    def full(draft):
        raise OSError(errno.ENOSPC, "Error writing bytes")

    with pytest.raises(UserError, match=f"The cache {root} cannot be written: No space left.*ALIGN_CACHE"):
        entry("a", full)
    with pytest.raises(FileNotFoundError):
        entry("a", lambda _: (tmp_path / "input").read_text())
    assert not list((root / "tokens").iterdir())


def test_without_a_usable_cache_values_are_computed_and_it_is_said_once(root, monkeypatch, capsys):
    root.write_text("a file in the folder's place")
    monkeypatch.setattr(cache, "LARGE_FILE", 1)
    with cache.in_use():
        assert cache.file_hash(root) == cache.file_hash(root) == digest_files([root])
    assert capsys.readouterr().err.count(f"The cache {root} cannot be written") == 1
    with pytest.raises(UserError, match=f"The cache {root}"):
        entry("a")


def test_the_least_recently_used_go_first_and_nothing_of_the_users(root, monkeypatch):
    monkeypatch.setenv("ALIGN_CACHE_GB", "0.000035")  # three entries
    snapshot = root / "snapshots" / f"{'0' * 64}.jsonl"
    mine = [root / "notes.txt", root / "tokens" / "mine.txt", root / "models" / ("0" * 32)]
    for path in (snapshot, *mine):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x" * 10_000)
        os.utime(path, (0, 0))
    for age, key in enumerate("abc", 1):
        os.utime(entry(key), (age, age))
    entry("a")
    entry("d")
    assert held(root) == "acd"
    assert not snapshot.exists() and all(path.exists() for path in mine)


def test_what_another_process_uses_stays_until_it_is_killed(root, monkeypatch):
    monkeypatch.setenv("ALIGN_CACHE_GB", "0")
    code = """
from pipeline import cache
with cache.in_use():
    cache.folder_entry("tokens", "a", lambda draft: (draft / "rows").write_text("a"), str)
    input("ready\\n")
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        entry("b")
        entry("c")
        assert held(root) == "ac"
        other.kill()
    entry("d")
    assert held(root) == "d"


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("ALIGN_CACHE_GB", "lots")
    with pytest.raises(UserError, match="number of gigabytes"):
        entry("a")


def test_damaged_features_are_left_to_be_computed_again(root):
    import numpy as np

    from pipeline.training.probe_features import read_states, write_states

    folder = root / "states" / ("0" * 64)
    write_states(folder, {1: np.full(4, 1.5)})
    (first,) = folder.iterdir()
    write_states(folder, {2: np.ones(4)})
    first.write_bytes(first.read_bytes().replace(np.float64(1.5).tobytes(), np.float64(2.5).tobytes()))
    (folder / "empty.npz").touch()
    assert list(read_states(folder, [1, 2])) == [2]
