"""The docs are true: the README's commands run, links lead somewhere, and the settings page is current."""

import io
import re
import shlex
from pathlib import Path

import pytest

import pipeline
from docs import write_settings
from pipeline.cli import main
from tests import tiny

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_commands_for_your_own_data_run(tmp_path, monkeypatch, sft):
    """As written, on a tiny model that stands in a folder of the real one's name."""
    section = (ROOT / "README.md").read_text().partition("## On your own data")[2].partition("\n## ")[0]
    commands = [shlex.split(line, comments=True)[1:] for line in re.findall(r"(?m)^align .*", section)]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("What is 7?\n"))
    pipeline.export(model=sft, out="HuggingFaceTB/SmolLM2-135M")
    rows = (f"{row['prompt']},{row['response']}\n" for row in tiny.demonstrations(16))
    Path("instructions.csv").write_text("instruction,response\n" + "".join(rows))
    Path("prompts.txt").write_text("\n".join(tiny.questions(16, start=100)))
    Path("new.txt").write_text("\n".join(tiny.questions(8, start=200)))
    for words in commands:
        if words[0] == "annotate":  # it serves until it is stopped, so a rule votes in the people's place
            words = ["prefs", "label", *words[1:], "--reward", "tests.tiny:says_yes"]
        assert main(words) == 0, words
    assert len(commands) == 10
    assert Path("my-model/model.safetensors").is_file() and Path("runs/eval/report.html").is_file()


def test_links_in_the_docs_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


def test_the_settings_page_is_current():
    assert write_settings.PAGE.read_text() == write_settings.page(), "Run python docs/write_settings.py"
