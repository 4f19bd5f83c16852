"""PPO without a critic, with several rewards, and with a language-model loss."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import pipeline
from pipeline.algorithms.experience import group_experience
from pipeline.algorithms.rollouts import Rollout
from pipeline.algorithms.score_scale import Scale
from pipeline.data.group import Response
from pipeline.engine.files.source import locate
from pipeline.episodes.episode import Episode
from pipeline.evaluation.judging import Judge
from pipeline.judges.mixture import Mixture
from pipeline.judges.rewards import find_reward
from pipeline.methods.ppo import PpoSettings
from pipeline.sampling.sampler import Sample
from pipeline.training.optimizer import Optimizer
from tests import tiny

TEXT = "Hello there, the answer is the question."


def brevity(completions):
    return [-len(text) for text in completions]


def only_for_yes(completions):
    return [2.0 if text == "yes" else None for text in completions]


@pytest.mark.parametrize(
    ("kind", "scores", "expected"),
    [
        ("rloo", [7, 3, 5], [1.5 - 0.3, -1.5 + 0.15, 0.15]),  # standardised, they are 2, 0 and 1
        ("grpo", [7, 3, 5], [1 - 0.3, -1 + 0.15, 0.15]),
        ("grpo", [5, 5, 5], [-0.3, 0.15, 0.15]),  # the KL penalty keeps its size
        ("rloo", [7], [0]),
        ("grpo", [7], [0]),
    ],
)
def test_advantages_among_a_prompts_responses(kind, scores, expected):
    def rollout(score, kl):
        prompt = Episode(tokens=[9], reference_logprobs=torch.tensor([-1.0, -1.0]) - kl / 2)
        return Rollout(prompt.answered(Response({}), Sample([4, 1], [-1.0, -1.0])), score)

    settings = PpoSettings(model="m", data="d", out="o", reward="r", advantages=kind)
    found = group_experience(
        [rollout(*each) for each in zip(scores, [3, 0, 0], strict=False)],
        Scale(mean=3, deviation=2),
        0.1,
        settings,
    )
    assert found.advantages.tolist() == pytest.approx([value for value in expected for _ in range(2)], abs=1e-3)


@pytest.mark.parametrize("kind", ["rloo", "grpo"])
def test_it_learns_without_a_critic(stage, sft, kind, monkeypatch):
    monkeypatch.delattr("pipeline.algorithms.ppo.Critic")
    rows = stage("ppo", sft, reward=tiny.says_yes, advantages=kind, max_steps=12, learning_rate=1e-3).metrics
    assert rows[0]["reward"] < 0.7 and rows[-1]["reward"] > 0.9


@pytest.mark.heavy
def test_each_reward_is_logged_alone_and_the_weights_decide_what_is_learnt(stage, sft, reward):
    rewards = {"reward": [tiny.says_yes, brevity, reward], "max_steps": 8, "learning_rate": 1e-3}
    yes, no = (stage("ppo", sft, reward_weights=weights, **rewards) for weights in ([5, 0.1, 0.1], [0.1, 5, 0]))
    for row in yes.metrics:
        assert row["reward"] == pytest.approx(
            5 * row["reward/says_yes"] + 0.1 * (row["reward/brevity"] + row["reward/reward"])
        )
    assert yes.metrics[-1]["reward/says_yes"] > 0.85 and no.metrics[-1]["reward/says_yes"] < 0.15
    assert yes.results["reward/says_yes"] > yes.results["reward/says_yes_before"]
    assert [step["stage"] for step in yes.manifest["lineage"]] == ["sft", "reward", "ppo"]
    assert Judge("reward", "moved", locate(str(reward.path)).identity).trained(locate(str(yes.path)))
    assert not Judge("reward", "another", "hash").trained(locate(str(yes.path)))


def test_a_rule_may_abstain_but_a_model_that_cannot_read_a_response_voids_its_score(reward):
    found = [find_reward(each, False) for each in (str(reward.path), only_for_yes, only_for_yes)]
    mixture = Mixture.of(found, [1, 0.5, 2])
    assert list(mixture.rewards) == ["reward", "only_for_yes", "only_for_yes-2"]
    totals = [mixture.total(dict(zip(mixture.rewards, own, strict=True))) for own in ([3, 2, None], [None, 2, 2])]
    assert totals == [4, None]
    assert Mixture.of(found[1:2], []).total({"only_for_yes": None}) is None


@pytest.mark.fp32
def test_ptx_adds_the_gradient_of_the_stock_language_model_loss(stage, sft, tmp_path, monkeypatch):
    gradients, combine = [], Optimizer.combine

    def watched(self, divisor):
        norm = combine(self, divisor)
        gradients.append({name: each.grad.clone() for name, each in self.weights.items()})
        return norm

    monkeypatch.setattr(Optimizer, "combine", watched)
    (text := tmp_path / "text.txt").write_text(TEXT)
    once = {"reward": tiny.says_yes, "advantages": "rloo", "max_steps": 1, "ppo_epochs": 1, "minibatches": 1}
    once |= {"max_grad_norm": 1e9, "temperature": 0.7, "token_budget": 40}
    stage("ppo", sft, **once)
    mixed = stage("ppo", sft, ptx_data=text, ptx_weight=0.3, **once)
    model, tokenizer = (
        AutoPeftModelForCausalLM.from_pretrained(sft.path, is_trainable=True),
        AutoTokenizer.from_pretrained(sft.path),
    )
    tokens = tokenizer(TEXT, return_tensors="pt")["input_ids"]
    (loss := model(tokens, labels=tokens).loss).backward()
    assert mixed.metrics[0]["ptx_loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, gradient in gradients[1].items():
        expected = 0.3 * model.get_parameter(f"base_model.model.{name.replace('.weight', '.default.weight')}").grad
        assert (gradient - gradients[0][name] - expected).norm() <= 1e-3 * expected.norm(), name
    with pytest.raises(pipeline.UserError, match="no text that the models were not trained on"):
        judging = {"baseline": sft, "judge": tiny.says_yes, "out": tmp_path / "eval"}
        pipeline.evaluate(
            model=mixed, text=text, data=tiny.write_rows(tmp_path / "p.jsonl", tiny.rankings(2, 500)), **judging
        )


@pytest.mark.parametrize(
    ("given", "advantages", "epochs"),
    [
        ({}, "grpo", 1),
        ({"responses": 1}, "gae", 2),
        ({"critic_learning_rate": 1e-4}, "gae", 2),
        ({"advantages": "gae"}, "gae", 2),
        ({"advantages": "gae", "ppo_epochs": 1}, "gae", 1),
    ],
)
def test_a_critic_is_trained_only_where_the_settings_call_for_one(given, advantages, epochs):
    settings = PpoSettings(model="m", data="d", out="o", reward="r", **given)
    assert (settings.advantages, settings.ppo_epochs) == (advantages, epochs)
