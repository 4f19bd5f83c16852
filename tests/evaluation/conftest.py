"""Evaluations of the tiny models."""

import json
from unittest.mock import patch

import pytest

import pipeline
from tests import tiny


@pytest.fixture(scope="session")
def evaluate(tmp_path_factory, files, sft, dpo):
    """Runs `align eval`, by default of dpo against sft. Returns report.json, with the samples and the output."""

    def run(**changes):
        settings = {"model": dpo, "baseline": sft, "data": files / "new.jsonl", "max_new_tokens": 6, "device": "cpu"}
        # The page has tests of its own, and drawing it takes longer than all the rest.
        with patch("pipeline.evaluation.report.publishing.page", lambda report: ""):
            output = pipeline.evaluate(**settings | {"out": tmp_path_factory.mktemp("eval")} | changes)
        samples = output.path / "samples.jsonl"
        rows = [json.loads(line) for line in samples.read_text().splitlines()] if samples.exists() else []
        return json.loads((output.path / "report.json").read_text()) | {"samples": rows, "output": output}

    return run


@pytest.fixture(scope="session")
def by_rule(evaluate):
    return evaluate(judge=tiny.says_yes)
