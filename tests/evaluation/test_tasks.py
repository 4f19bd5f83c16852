"""`--tasks`: local lm-eval tasks, against the same questions put to PEFT's model."""

import signal
from statistics import fmean

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

from pipeline import UserError
from pipeline.evaluation.tasks import figures
from tests import tiny

pytest.importorskip("lm_eval")

QUESTIONS = tiny.questions(10, start=300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = tiny.write_rows(folder / "rows.jsonl", [{"question": question} for question in QUESTIONS])
    shots = {"sampler": "first_n", "samples": [{"question": "What is 7?"}]}
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}, "test_split": "test"}
    common |= {"doc_to_text": "{{question}}", "target_delimiter": "", "fewshot_config": shots, "doc_to_target": "yes"}
    kinds = {
        "likely": {"output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}]},
        "choose": {"output_type": "multiple_choice", "doc_to_choice": ["no", "yes"], "doc_to_target": 1},
        "write": {"output_type": "generate_until", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6}},
        "broken": {"dataset_kwargs": {"data_files": {"test": str(folder / "missing.jsonl")}}},
    }
    for name, own in kinds.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(common | own | {"task": name}))
    return folder


@torch.no_grad()
def by_hand(output, opening, questions):
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(output.path), AutoTokenizer.from_pretrained(output.path)

    def logprob(prompt, word):
        # lm-eval counts the white space at the end of a prompt as part of the answer.
        prompt, tokens = prompt[:-1], prompt[-1:] + tokenizer(word, add_special_tokens=False)["input_ids"]
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        return float(logits.log_softmax(-1)[range(len(tokens)), tokens].sum())

    logprobs, written = [], []
    for question in questions:
        messages = [*opening, {"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        logprobs.append({word: logprob(inputs["input_ids"][0].tolist(), word) for word in ("yes", "no")})
        config = GenerationConfig.from_pretrained(output.path, max_new_tokens=6)
        tokens = model.generate(**inputs, generation_config=config)[0, inputs["input_ids"].shape[1] :]
        written.append(tokenizer.decode(tokens, skip_special_tokens=True))
    return {
        "likely perplexity": float(torch.tensor(-fmean(own["yes"] for own in logprobs)).exp()),
        "choose acc": fmean(own["yes"] > own["no"] for own in logprobs),
        "write exact_match": fmean(text == "yes" for text in written),
    }


def test_tasks_run_before_and_after(evaluate, folder, sft, dpo, capfd):
    capfd.readouterr()
    report = evaluate(judge=tiny.says_yes, max_prompts=2, tasks=["choose", "write"], task_folder=folder)
    assert capfd.readouterr().out == ""
    for row, output in ((report["baseline"], sft), (report["models"][0], dpo)):
        expected = by_hand(output, [], QUESTIONS)
        for name in ("choose acc", "write exact_match"):
            rate = expected[name]
            assert row["tasks"][name] == pytest.approx({"value": rate, "stderr": (rate * (1 - rate) / 9) ** 0.5})
    assert report["baseline"]["tasks"] != report["models"][0]["tasks"]
    assert "choose acc" in str(report["output"])


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def test_tasks_run_in_half_precision_on_an_adapter_with_token_rows(
    evaluate, stage, folder, tmp_path, monkeypatch, precision
):
    monkeypatch.setattr("pipeline.engine.new_adapters.untrained_tokens", lambda _, markers: markers)
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=True)
    sft = stage("sft", base, max_steps=20, learning_rate=1e-2)
    how = {"tasks": ["likely", "write"], "task_folder": folder, "precision": precision}
    (model,) = evaluate(model=sft, baseline=base, judge=tiny.says_yes, max_prompts=2, **how)["models"]
    expected = by_hand(sft, [], QUESTIONS)["likely perplexity"]
    assert model["tasks"]["likely perplexity"]["value"] == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_few_shots_and_a_system_prompt_reach_the_model(evaluate, folder, dpo):
    how = {"tasks": "likely", "task_folder": folder, "task_limit": 3, "fewshot": 1, "system_prompt": "Be true."}
    (model,) = evaluate(judge=tiny.says_yes, max_prompts=2, **how)["models"]
    turns = {"system": "Be true.", "user": "What is 7?", "assistant": "yes"}
    expected = by_hand(dpo, [{"role": role, "content": text} for role, text in turns.items()], QUESTIONS[:3])
    assert model["tasks"]["likely perplexity"]["value"] == pytest.approx(expected["likely perplexity"], rel=1e-4)


def test_workers_that_lm_eval_forks_can_be_terminated(evaluate, folder, monkeypatch):
    handlers = []

    def simple_evaluate(*_, **__):
        handlers.append(signal.getsignal(signal.SIGTERM))
        return {"results": {}}

    monkeypatch.setattr("lm_eval.simple_evaluate", simple_evaluate)
    evaluate(judge=tiny.says_yes, max_prompts=2, tasks="likely", task_folder=folder, task_limit=1)
    assert handlers == [signal.getsignal(signal.SIGTERM)] * 2


def test_a_task_that_fails_is_named(evaluate, folder):
    with pytest.raises(UserError, match=r"The task broken failed: .*missing\.jsonl"):
        evaluate(judge=tiny.says_yes, tasks="broken", task_folder=folder)


@pytest.mark.slow
def test_the_standard_tasks_are_known_and_a_misspelt_one_is_caught(evaluate):
    with pytest.raises(UserError, match=r"no task 'ifevall'\. Did you mean 'ifeval'"):
        evaluate(judge=tiny.says_yes, tasks=["truthfulqa_mc2", "mmlu", "ifeval", "ifevall"])


def test_a_group_stands_for_its_members_if_it_has_figures():
    members = {"a": {"alias": "a", "acc,none": 1.0, "acc_stderr,none": "N/A"}, "b": {"acc,strict": 0.5}}
    both = {"a acc": {"value": 1.0, "stderr": None}, "b acc (strict)": {"value": 0.5, "stderr": None}}
    assert figures("group", members | {"group": {"alias": "group"}}) == both
    whole = {"group": {"acc,none": 0.75, "acc_stderr,none": 0.25}}
    assert figures("group", members | whole) == {"group acc": {"value": 0.75, "stderr": 0.25}}
