"""notebooks/walkthrough.ipynb, executed on a tiny model."""

import json
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from pipeline.outputs.output import read_output
from pipeline.preferences.store.store import Store

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "walkthrough.ipynb"


@pytest.mark.slow
def test_the_walkthrough_runs_the_whole_pipeline(base, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(NOTEBOOK, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source += f"\nMODEL, OUT, CHANGES = {str(base)!r}, Path({str(tmp_path / 'out')!r}), {{'max_steps': 2}}"
    NotebookClient(notebook, timeout=None, startup_timeout=300).execute(cwd=NOTEBOOK.parent)

    exported = read_output(tmp_path / "out" / "export")
    assert [step["stage"] for step in exported.manifest["lineage"]] == ["sft", "reward", "ppo"]
    audit, report = (json.loads((tmp_path / "out" / name / "report.json").read_text()) for name in ("audit", "eval"))
    assert audit["kind"] == "reward"
    assert (report["prompts"], [model["name"] for model in report["models"]]) == (96, ["dpo", "ppo"])
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any(report["models"][0]["headline"] in data.get("text/html", "") for data in shown)
    assert any("application/vnd.jupyter.widget-view+json" in data for data in shown)
    with Store(tmp_path / "out" / "answers.db") as offered, Store(tmp_path / "out" / "rankings.db") as trained:
        items = [record.item for record in offered.records()]
        assert {Path(origin["model"]).name for item in items for origin in item.origins} == {"sft"}
        assert len(trained.existing(item.id for item in items)) == len(items)
