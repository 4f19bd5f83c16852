"""A new user's first steps, from an empty folder. `.ci/wheel` points ALIGN_TEST_PROGRAM at a clean installation."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pipeline.preferences.store.store import Store
from tests.preferences.visitors import Visitor

PROGRAM = os.environ.get("ALIGN_TEST_PROGRAM") or Path(sys.executable).with_name("align")


@pytest.mark.slow
def test_init_the_quick_start_the_report_and_the_page(base, browser, tmp_path):
    def align(*words):
        done = subprocess.run([PROGRAM, *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "run configs/quickstart.yaml" in align("init")
    smaller = [f"sft.model={base}", "shared.max_new_tokens=4", "shared.max_steps=1", "ppo.max_steps=1"]
    assert "annotate --store" in align("run", "configs/quickstart.yaml", "--set", *smaller)

    report = Visitor(browser, (tmp_path / "runs/quickstart/eval/report.html").as_uri())
    expect(report.page.locator("body")).to_contain_text("96 prompts")

    serving = [PROGRAM, "annotate", "--store", "runs/quickstart/sample.db", "--port", "0"]
    with subprocess.Popen(serving, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            visitor = Visitor(browser, server.stdout.readline().strip())
            visitor.sign_in("one")
            visitor.sees("What is my licence plate number?")
            visitor.press("1", "2", "Enter")
            visitor.sees("How many legs does a horse have?")
        finally:
            server.terminate()
    assert not report.errors and not visitor.errors
    with Store(tmp_path / "runs/quickstart/sample.db") as store:
        assert store.progress().collected == 1
