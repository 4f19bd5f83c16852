"""The default rate of DPO and KTO yields to a model that it would move too far."""

import pytest
import torch

from pipeline.algorithms import first_update
from pipeline.errors import UserError
from tests import tiny

BRIEF = {"max_steps": 3, "warmup": 0.4, "eval_every": 0, "learning_rate": None}
DEFAULT_RATE = 8e-4


def peak_rate(output):
    return max(row["learning_rate"] for row in output.metrics)


def assert_same_weights(one, other, atol):
    for name, weight in tiny.weights(one.path).items():
        torch.testing.assert_close(weight, tiny.weights(other.path)[name], atol=atol, rtol=0)


@pytest.mark.fp32
@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_a_sensitive_model_trains_as_if_it_had_been_given_the_lower_rate(stage, sft, monkeypatch, capsys, method):
    monkeypatch.setattr(first_update, "LIMIT", 1e-5)
    lowered = stage(method, sft, **BRIEF)
    assert peak_rate(lowered) < DEFAULT_RATE / 2
    assert f"so the peak rate is {peak_rate(lowered):.2g}." in capsys.readouterr().err
    assert_same_weights(lowered, stage(method, sft, **BRIEF | {"learning_rate": peak_rate(lowered)}), atol=5e-6)
    assert peak_rate(stage(method, sft, **BRIEF | {"learning_rate": DEFAULT_RATE})) == DEFAULT_RATE


def test_any_other_model_trains_as_if_nothing_had_been_measured(stage, sft, monkeypatch):
    monkeypatch.setattr(first_update, "LIMIT", 100)
    given = stage("dpo", sft, **BRIEF | {"learning_rate": DEFAULT_RATE})
    assert_same_weights(stage("dpo", sft, **BRIEF), given, atol=0)


@pytest.mark.fp32
def test_a_resumed_run_keeps_the_lower_rate(stage, sft, monkeypatch, tmp_path):
    monkeypatch.setattr(first_update, "LIMIT", 1e-5)
    with pytest.raises(UserError, match="callback"):
        stage("dpo", sft, out=tmp_path / "out", callbacks=[lambda step, metrics: 1 / 0], **BRIEF)
    assert_same_weights(stage("dpo", sft, out=tmp_path / "out", **BRIEF), stage("dpo", sft, **BRIEF), atol=0)
