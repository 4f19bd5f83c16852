"""What a stage leaves: a folder that stock libraries load, with everything learnt upstream in it."""

import contextlib
import json
import math
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from pipeline.data.conversations import path_of
from pipeline.data.group import Group, assistant, user
from pipeline.distributed.world import World
from pipeline.engine.files.source import locate
from pipeline.engine.loading import ModelLoader
from pipeline.engine.model import Model
from pipeline.settings.parts import Hardware
from pipeline.tokenization.rows import response_rows
from tests import tiny
from tests.engine.families import stock_logprobs
from tests.vocabularies import CHATML, base_tokenizer

EXCHANGE = {"prompt": "Where are my keys?", "responses": ["I can't know."]}  # as on a model card


def card_lines(output):
    (code,) = re.findall(r"```python\n(.*?)```", (output.path / "README.md").read_text(), re.DOTALL)
    with contextlib.chdir(output.path):
        exec(code, names := {})
    return names


def assert_peft_computes_what_we_do(output):
    hardware, (row,) = Hardware(device="cpu"), response_rows(locate(str(output.path)).chat().prompt([user("a")]), [[7]])
    row = row._replace(at=range(1, len(row.tokens)))
    loaded = ModelLoader(hardware, World(hardware)).frozen(locate(str(output.path)))
    stock = AutoPeftModelForCausalLM.from_pretrained(output.path)
    torch.testing.assert_close(loaded.logprobs([row]), stock_logprobs(stock, row), atol=2e-4, rtol=1e-5)


def score(reward, rows, folder, **settings):
    data = tiny.write_rows(folder / "scored.jsonl", rows)
    return [row["scores"] for row in pipeline.score(reward=reward, data=data, device="cpu", **settings)]


def test_dpo_saves_one_adapter_on_the_original_base(base, sft, dpo):
    assert json.loads((dpo.path / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    assert [step["stage"] for step in dpo.manifest["lineage"]] == ["sft", "dpo"]
    before, after = tiny.weights(sft), tiny.weights(dpo)
    assert before.keys() == after.keys()
    assert all((before[name] != after[name]).any() for name in before)
    assert card_lines(dpo)["answer"] in ("yes", "no")
    assert_peft_computes_what_we_do(dpo)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_reward_loaded_by_its_card_scores_as_we_do(stage, tmp_path, full, family):
    model = tiny.save_model(tmp_path / "base", family, tiny.tiny_tokenizer(template=None))
    reward = stage("reward", model, max_steps=3, full=full)
    ((ours,),) = score(reward, [EXCHANGE], tmp_path)
    assert abs(ours) > 1e-3
    assert card_lines(reward)["score"] == pytest.approx(ours, abs=1e-5)


@pytest.mark.fp32
def test_scores_are_centred_and_the_same_alone_and_in_a_batch(reward, tmp_path):
    trained = set(reward.trained_prompts())
    rows = [row for row in tiny.rankings(48) if tuple(path_of(Group([user(row["prompt"])]))) in trained]
    together = score(reward, rows, tmp_path)
    flat = [value for group in together for value in group]
    assert sum(flat) / len(flat) == pytest.approx(0, abs=1e-4)
    assert max(flat) > 0.5
    singly = [{"prompt": row["prompt"], "responses": [text]} for row in rows for text in row["responses"]]
    alone = score(reward, singly, tmp_path, layout="plain", token_budget=1)
    assert [value for (value,) in alone] == pytest.approx(flat, abs=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.fp32
def test_chat_markers_that_the_base_never_learnt_are_trained(stage, tmp_path, tied):
    tokenizer = tiny.tiny_tokenizer(template=None)
    model = tiny.save_model(tmp_path / "base", tokenizer=tokenizer, tie_word_embeddings=tied)
    markers, unused = tokenizer.convert_tokens_to_ids(list(CHATML)), list(range(150, 170))
    weights = load_file(model / "model.safetensors")
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name][markers + unused] = weights[name][0].clone()  # LoRA alone cannot tell these apart
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    sft = stage("sft", model, max_steps=60, learning_rate=2e-2)
    rows = [each for name, each in tiny.weights(sft).items() if "trainable_tokens" in name]
    assert [len(each) for each in rows] == [2] * (2 - tied)
    assert sft.results["stop_rate"] == 1
    brief = tiny.weights(stage("sft", model, max_steps=1, learning_rate=1e-4, samples=0))
    moved = brief["base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"]
    moved -= weights["model.embed_tokens.weight"][markers]
    assert float(moved.abs().max()) == pytest.approx(1e-3, rel=0.01)  # Adam's first step is as large as its rate
    assert_peft_computes_what_we_do(sft)
    assert stage("dpo", sft, max_steps=1).metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    reward = stage("reward", sft, max_steps=2)
    assert card_lines(reward)["score"] == pytest.approx(score(reward, [EXCHANGE], tmp_path)[0][0], abs=1e-5)


def test_markers_that_the_base_has_learnt_are_left_alone(sft):
    assert all("lora_" in name for name in tiny.weights(sft))


def test_a_base_without_template_or_markers_learns_to_stop(stage, tmp_path):
    model = tiny.save_model(tmp_path / "base", "gpt2", base_tokenizer())
    sft = stage("sft", model, max_steps=40, full=True, learning_rate=1e-2)
    assert card_lines(sft)["answer"].strip() in ("yes", "no")
    saved = AutoTokenizer.from_pretrained(sft.path)
    assert len(saved) == len(base_tokenizer())
    assert saved.apply_chat_template([user("a"), assistant("b")], tokenize=False) == "<s>User: a\n\nAssistant: b</s>\n"


def test_an_adapter_made_with_peft_is_continued(stage, base, tmp_path):
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], use_rslora=True, init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / "theirs")
    dpo = stage("dpo", tmp_path / "theirs", max_steps=1, learning_rate=1e-9)
    tokens = torch.tensor([[5, 6, 7]])
    before, after = (
        AutoPeftModelForCausalLM.from_pretrained(path)(tokens).logits for path in (tmp_path / "theirs", dpo.path)
    )
    torch.testing.assert_close(before, after, atol=1e-4, rtol=1e-5)
    assert_peft_computes_what_we_do(dpo)


def test_no_stage_holds_out_what_an_earlier_one_trained_on(stage, sft):
    same, wider = (stage("reward", sft, max_steps=6, held_out=share) for share in (0.2, 0.9))
    assert same.results["held_out"] == wider.results["held_out"] == sft.results["held_out"] / 2 > 0
    assert list(same.trained_prompts()) == list(sft.trained_prompts())
    assert len(sft.trained_prompts()) == 48 - same.results["held_out"]


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["sft", "reward", "dpo", "ppo"])
@pytest.mark.fp32
def test_the_result_depends_on_neither_token_budget_nor_layout(stage, tmp_path, name):
    model = tiny.save_model(tmp_path / "base", "gpt2")  # its configuration asks for dropout
    settings = {"max_steps": 2, "batch_size": 5, "learning_rate": 1e-4, "eval_limit": 0}
    settings |= {"reward": lambda completions: [len(text) for text in completions]} if name == "ppo" else {}
    runs = [stage(name, model, **settings, **how) for how in ({}, {"token_budget": 1}, {"layout": "plain"})]
    for other in runs[1:]:
        for figure in ("loss", "grad_norm"):
            expected = [row[figure] for row in runs[0].metrics]
            assert [row[figure] for row in other.metrics] == pytest.approx(expected, rel=1e-3)


def test_a_bf16_checkpoint_is_trained_in_fp32_on_a_cpu(stage, base, tmp_path):
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(tmp_path)
    tiny.tiny_tokenizer().save_pretrained(tmp_path)
    hardware = Hardware(device="cpu")
    loaded = ModelLoader(hardware, World(hardware)).frozen(locate(str(tmp_path)))
    assert {each.dtype for each in loaded.parameters().values()} == {torch.float32}
    assert {each.dtype for each in tiny.weights(stage("sft", tmp_path, max_steps=1)).values()} == {torch.float32}


def test_another_dpo_run_reuses_the_reference_and_is_the_same_to_the_bit(stage, sft, dpo, tmp_path, monkeypatch):
    monkeypatch.setenv("ALIGN_CACHE", str(tmp_path))
    computed, compute = [], Model.response_logprobs
    monkeypatch.setattr(Model, "response_logprobs", lambda *given: computed.extend(given[1]) or compute(*given))
    first, second = (tiny.weights(stage("dpo", sft, max_steps=2, eval_limit=0)) for _ in range(2))
    assert len(computed) == 16
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert stage("dpo", dpo, max_steps=2, eval_limit=0).metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert len(computed) == 32


@pytest.mark.parametrize(
    ("votes", "imitates"),
    [
        ([{}], True),
        ([{"ranks": [1, 1]}], False),
        ([{"all_bad": True}], False),
        ([{}, {"all_bad": True}], False),
        ([{"responses": [assistant("yes") | {"flags": ["untrue"]}, "no"]}], False),
        ([{"responses": [assistant("yes") | {"finished": False}, "no"]}], False),
    ],
)
def test_dpos_sft_term_imitates_only_a_clear_and_sound_winner(stage, sft, tmp_path, votes, imitates):
    rows = [{"prompt": "What is it?", "responses": ["yes", "no"], "ranks": [1, 2]} | vote for vote in votes]
    dpo = stage("dpo", sft, data=tiny.write_rows(tmp_path / "rows.jsonl", rows), held_out=0, sft_weight=1)
    assert (dpo.metrics[0]["loss"] > math.log(2) + 1e-5) == imitates
