"""`align export`: what plain transformers loads from the result, against PEFT on the stage's own folder."""

import contextlib
import json
import os
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import pipeline
from pipeline import UserError
from pipeline.engine.files.source import locate
from tests import tiny

MESSAGES = [{"role": "user", "content": "What is 5 so?"}, {"role": "assistant", "content": "yes"}]


def run_card(output):
    """The variables that the model card's loading lines leave."""
    (lines,) = re.findall(r"```python\n(.*?)```", (output.path / "README.md").read_text(), re.DOTALL)
    with contextlib.chdir(output.path):
        exec(lines, variables := {})
    return variables


@torch.no_grad()
def logits(model, folder):
    return model(
        **AutoTokenizer.from_pretrained(os.fspath(folder)).apply_chat_template(MESSAGES, return_tensors="pt")
    ).logits


def assert_same_model(exported, trained, model, tolerance=1e-4):
    card = run_card(exported)
    assert type(card["model"]).__module__.startswith("transformers")
    assert not list(exported.path.glob("adapter*"))
    torch.testing.assert_close(logits(card["model"], exported), logits(model, trained), atol=tolerance, rtol=0)
    return card


def test_a_lora_policy(dpo, base, tmp_path):
    exported = pipeline.export(model=dpo, out=tmp_path)
    card = assert_same_model(exported, dpo, AutoPeftModelForCausalLM.from_pretrained(dpo.path))
    assert (logits(card["model"], dpo) - logits(AutoModelForCausalLM.from_pretrained(base), dpo)).abs().max() > 1
    assert card["answer"] == run_card(dpo)["answer"]
    assert card["tokenizer"].chat_template == tiny.TEMPLATE
    assert "vLLM" not in (dpo.path / "README.md").read_text()
    assert list(exported.trained_prompts()) == list(dpo.trained_prompts())
    assert [step["stage"] for step in exported.manifest["lineage"]] == ["sft", "dpo"]


@pytest.mark.heavy
@pytest.mark.parametrize("tied", [True, False])
def test_trained_token_rows_and_a_stop_token_that_is_not_eos(stage, tmp_path, tied):
    tokenizer = tiny.tiny_tokenizer(template=None)
    base = tiny.save_model(tmp_path / "base", tokenizer=tokenizer, tie_word_embeddings=tied)
    start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    model = AutoModelForCausalLM.from_pretrained(base)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[end] = layer.weight.data[start]  # as pre-training leaves tokens that it never saw
    model.save_pretrained(base)
    sft = stage("sft", base, max_steps=25, learning_rate=1e-2)
    assert sum("trainable_tokens" in name for name in tiny.weights(sft)) == (1 if tied else 2)
    assert "vLLM rejects this adapter, since it holds trained token rows" in (sft.path / "README.md").read_text()
    exported = pipeline.export(model=sft, out=tmp_path / "out")
    merged = assert_same_model(exported, sft, AutoPeftModelForCausalLM.from_pretrained(sft.path))["model"]
    assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == tied
    assert not torch.allclose(merged.lm_head.weight[end], model.lm_head.weight[end], atol=1e-2)
    inputs = AutoTokenizer.from_pretrained(exported.path).apply_chat_template(
        MESSAGES[:1], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = merged.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :].tolist()
    assert tokens.index(end) == len(tokens) - 1
    assert end != tokenizer.eos_token_id


def test_a_model_of_transposed_layers(stage, tmp_path):
    sft = stage("sft", tiny.save_model(tmp_path / "base", "gpt2"), max_steps=3)
    exported = pipeline.export(model=sft, out=tmp_path / "out")
    assert_same_model(exported, sft, AutoPeftModelForCausalLM.from_pretrained(sft.path))


@pytest.mark.parametrize("bits", ["4bit", pytest.param("8bit", marks=pytest.mark.slow)])
def test_a_quantised_run(stage, tmp_path, bits):
    base = tiny.save_model(tmp_path / "base", hidden_size=64, head_dim=16)
    sft = stage("sft", base, max_steps=3, quantize=bits)
    exported = pipeline.export(model=sft, out=tmp_path / "out", device="cpu")
    assert "quantization_config" not in json.loads((exported.path / "config.json").read_text())
    assert {each.dtype for each in tiny.weights(exported).values()} == {torch.float32}
    assert locate(str(exported.path)).quantization("auto") == "none"
    how = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "llm_int8_threshold": 0.0}
    config = BitsAndBytesConfig(**{f"load_in_{bits}": True}, **how)
    rounded = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    for layer in rounded.modules():
        layer.support_avx512bf16_for_cpu = False  # on some CPUs it would compute in bf16
    # bitsandbytes' own 8-bit layers would round their inputs too, which training does not.
    trained = PeftModel.from_pretrained(rounded.dequantize() if bits == "8bit" else rounded, sft.path)
    card = assert_same_model(exported, sft, trained, tolerance=1e-3)
    unrounded = AutoPeftModelForCausalLM.from_pretrained(sft.path)
    assert (logits(card["model"], sft) - logits(unrounded, sft)).abs().max() > 0.05


@pytest.mark.parametrize("full", [False, True])
def test_a_reward_model(stage, sft, reward, tmp_path, full):
    trained = stage("reward", sft, max_steps=3, full=True) if full else reward
    exported = pipeline.export(model=trained, out=tmp_path / "out")
    card = run_card(exported)
    assert type(card["model"]).__name__ == "LlamaForSequenceClassification"
    assert card["score"] == pytest.approx(run_card(trained)["score"], abs=1e-4)
    asked, said = (message["content"] for message in card["messages"])
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": asked, "responses": [said, "yes"]}])
    (before,), (after,) = (pipeline.score(reward=each, data=data) for each in (trained, exported))
    assert after["scores"] == pytest.approx(before["scores"], abs=1e-4)
    assert card["score"] == pytest.approx(before["scores"][0], abs=1e-4)


def test_a_full_run(stage, sft, tmp_path):
    dpo = stage("dpo", sft, max_steps=2, full=True, learning_rate=1e-4)
    assert_same_model(pipeline.export(model=dpo, out=tmp_path), dpo, AutoModelForCausalLM.from_pretrained(dpo.path))


def test_an_adapter_from_elsewhere(base, tmp_path):
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(r=2, task_type="CAUSAL_LM"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    model.save_pretrained(tmp_path / "adapter")
    assert_same_model(pipeline.export(model=tmp_path / "adapter", out=tmp_path / "out"), base, model)


@pytest.mark.parametrize(("dtype", "kind"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_sixteen_bits_are_the_merged_weights_rounded_once(dpo, tmp_path, dtype, kind):
    whole, half = (pipeline.export(model=dpo, out=tmp_path / each, dtype=each) for each in ("fp32", dtype))
    rounded = {name: each.to(kind) for name, each in tiny.weights(whole).items()}
    torch.testing.assert_close(tiny.weights(half), rounded, atol=0, rtol=0)
    assert whole.results["error"] < 1e-5 < half.results["error"]


def test_a_wrong_merge_is_not_kept(dpo, tmp_path, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *_: None)
    with pytest.raises(UserError, match="not kept"):
        pipeline.export(model=dpo, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_input_is_never_overwritten(dpo, base):
    for folder in (dpo, base):
        with pytest.raises(UserError, match="also an input"):
            pipeline.export(model=dpo, out=folder, overwrite=True)
