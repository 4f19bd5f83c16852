"""The GPU check goes on past a failure or a hang, and reports each."""

import psutil

from benchmarks import gpu_check
from benchmarks.gpu_check import Part

HANGS = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid, flush=True); import time; time.sleep(600)"


def test_a_failure_and_a_hang_cost_only_their_own_parts(tmp_path):
    plan = [
        [Part("Breaks", ["-c", "raise OSError('no driver')"], 60), Part("Hangs", ["-c", HANGS], 3)],
        [Part("Works", ["-c", "print('| a table |')"], 60)],
    ]
    assert not gpu_check.check(plan, tmp_path / "report.md", tmp_path, rehearsal=True)
    report = (tmp_path / "report.md").read_text()
    for said in (
        "Breaks | FAILED with status 1",
        "OSError: no driver",
        "Hangs | FAILED: out of time",
        "Works | passed",
    ):
        assert said in report
    worker = int(report.partition("## Hangs")[2].split()[0])
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE
    assert gpu_check.check(plan[1:], tmp_path / "report.md", tmp_path, rehearsal=True)


def test_nothing_starts_once_the_time_is_up(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "TOTAL_SECONDS", 0)
    assert not gpu_check.check([[Part("Late", ["-c", "pass"], 60)]], tmp_path / "report.md", tmp_path, rehearsal=False)
    assert "no time was left" in (tmp_path / "report.md").read_text()
