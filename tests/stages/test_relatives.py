"""DPO's relatives against TRL's trainers, and against values worked by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from pipeline.algorithms import dpo_losses, losses
from pipeline.data.group import Comparison
from tests.stages.test_parity import PAIRS, assert_same, ours, theirs  # noqa: F401 (`ours` is a fixture)

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")


@pytest.mark.parametrize("how", [{"loss": "ipo", "beta": 0.5}, {"loss": "robust", "label_smoothing": 0.2}], ids=str)
@pytest.mark.fp32
def test_three_steps_equal_trls_dpo_trainer(ours, sft, tmp_path, how):  # noqa: F811
    options = {name: value for name, value in how.items() if name != "loss"} | {"loss_type": [how["loss"]]}
    model = AutoPeftModelForCausalLM.from_pretrained(sft.path, is_trainable=True)
    reference = AutoPeftModelForCausalLM.from_pretrained(sft.path).merge_and_unload()
    expected = theirs("DPO", model, sft.path, PAIRS, tmp_path, options, ref_model=reference)
    assert_same(ours("dpo", sft, PAIRS, **how), expected)


def cpo_loss(kind, chosen, rejected, **settings):
    """TRL has SimPO and plain label smoothing in this trainer."""
    from trl.experimental.cpo import CPOTrainer

    trainer = SimpleNamespace(loss_type=kind, alpha=0, accelerator=SimpleNamespace(device="cpu"), **settings)
    return CPOTrainer.cpo_loss(trainer, chosen, rejected)[0].mean()


def answer_logprobs(model, tokenizer, side):
    for pair in PAIRS:
        start = len(tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"])
        tokens = tokenizer.apply_chat_template(pair["prompt"] + pair[side], return_tensors="pt")["input_ids"]
        yield model(tokens).logits[0, start - 1 : -1].log_softmax(-1).gather(1, tokens[0, start:, None])


@pytest.mark.fp32
@torch.no_grad()
def test_simpo_equals_trls_and_needs_no_reference(ours, sft, monkeypatch):  # noqa: F811
    monkeypatch.delattr("pipeline.engine.loading.ModelLoader.reference")
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(sft.path), AutoTokenizer.from_pretrained(sft.path)
    sides = [torch.stack([own.mean() for own in answer_logprobs(model, tokenizer, s)]) for s in ("chosen", "rejected")]
    expected = cpo_loss("simpo", *sides, beta=2, simpo_gamma=0.7, label_smoothing=0.1)
    with torch.enable_grad():
        found, _ = ours("dpo", sft, PAIRS, loss="simpo", margin=0.7, label_smoothing=0.1)
    assert found[0] == pytest.approx(float(expected), rel=1e-4)
    assert found[-1] < found[0]


def test_label_smoothing_equals_trls():
    chosen, rejected = torch.tensor([1.0, -30.0, 0.3]), torch.tensor([-2.0, 4.0, 0.3])
    expected = cpo_loss("sigmoid", chosen, rejected, beta=0.5, label_smoothing=0.2)
    assert losses.bradley_terry(0.5 * (chosen - rejected), 0.2).mean() == pytest.approx(float(expected))


def test_a_split_vote_gives_each_side_its_share_of_the_loss():
    rewards, group = torch.tensor([1.5, 0.5]), [[Comparison(0, 1, 0.75)]]
    ipo = losses.preference_loss(rewards, group, [2], lambda leads: dpo_losses.ipo(leads, beta=0.5))
    assert ipo.item() == pytest.approx(0.75 * 1 + 0.25 * 9)
    simpo = losses.preference_loss(rewards, group, [2], lambda leads: dpo_losses.simpo(leads, 1, 0))
    assert simpo.item() == pytest.approx(0.75 * math.log(2) + 0.25 * math.log(1 + math.e**2))
