"""The passes that one PPO step makes over its responses."""

from collections import Counter

import pytest
import torch

from pipeline.algorithms.advantages import policy_loss, truncation
from pipeline.algorithms.ppo import Ppo
from pipeline.engine.model import Model
from pipeline.sampling.tokens import pick


def brevity(completions):
    return [-len(text) for text in completions]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("settings", "policy", "reference", "critic"),
    [
        ({"advantages": "gae", "precision": "fp32"}, (0, 2), (1, 0), (0.5, 2)),
        ({"advantages": "gae", "precision": "fp32", "minibatches": 1}, (0, 2), (1, 0), (0, 2)),
        ({"advantages": "rloo", "precision": "bf16"}, (1, 1), (1, 0), (0, 0)),
        ({"advantages": "rloo", "precision": "bf16", "sampler_logprobs": True}, (0, 1), (1, 0), (0, 0)),
    ],
)
def test_passes_without_and_with_gradients(stage, base, monkeypatch, settings, policy, reference, critic):
    rows, found, step = Counter(), [], Ppo.step

    def counted(method):
        def call(model, given, *more, **options):
            rows[model, torch.is_grad_enabled()] += len(given)
            return method(model, given, *more, **options)

        return call

    def one_step(ppo, given):
        rows.clear()
        metrics = step(ppo, given)
        models = ppo.policy, ppo.reference.model, ppo.critic and ppo.critic.model
        found.append([(rows[model, False] / 16, rows[model, True] / 16) for model in models])
        return metrics

    monkeypatch.setattr(Model, "logprobs", counted(Model.logprobs))
    monkeypatch.setattr(Model, "scores", counted(Model.scores))
    monkeypatch.setattr(Ppo, "step", one_step)
    stage("ppo", base, reward=brevity, max_steps=1, batch_size=4, responses=4, held_out=0, **settings)
    assert found == [[policy, reference, critic]]


def test_a_ratio_to_the_samplers_probability_weighs_a_gradient_at_most_twice():
    logprobs, sampled = torch.tensor([0.5, 1.1, 1.5, 30]).log().requires_grad_(), torch.zeros(4)
    loss = policy_loss(logprobs, sampled, -torch.ones(4), clip=0.6) * truncation(logprobs, sampled)
    assert torch.autograd.grad(loss.sum(), logprobs)[0].tolist() == pytest.approx([0.5, 1.1, 1.5, 2])


@pytest.mark.parametrize("trusted", [False, True])
def test_a_sampler_that_is_off_shows_in_16_bits(stage, base, monkeypatch, trusted):
    def off(*given):
        tokens, logprobs = pick(*given)
        return tokens, logprobs - 0.5

    monkeypatch.setattr("pipeline.sampling.batching.pick", off)
    run = stage("ppo", base, reward=brevity, max_steps=1, held_out=0, precision="bf16", sampler_logprobs=trusted)
    assert run.metrics[0]["sampler_gap"] == pytest.approx(0.5, abs=0.02)
