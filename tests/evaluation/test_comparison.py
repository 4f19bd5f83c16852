"""`align eval` with a baseline: which prompts it uses, and each figure against PEFT and plain counting."""

import json
import math
import shutil
from itertools import compress
from statistics import fmean

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import pipeline
from pipeline import UserError
from pipeline.cli import main
from pipeline.data.group import Group, Response, assistant, user
from pipeline.episodes.rolling_out import roll_out
from pipeline.evaluation.contest import Pairs, contest
from pipeline.evaluation.evidence import PairState
from pipeline.judges.verdicts import Verdict
from pipeline.settings.inference import ChatSettings
from pipeline.statistics.estimates import Shares
from tests import tiny
from tests.tiny import says_yes

NEW = tiny.questions(8, start=500)


def asked(report):
    return [row["prompt"][0]["content"] for row in report["samples"]]


def answers(report, name):
    return [row["responses"][name] for row in report["samples"]]


def whole(report, name):
    return [row["endings"][name] == "whole" for row in report["samples"]]


def replies_yes(completions):
    return says_yes(messages[-1]["content"] for messages in completions)


def prompt_file(path, prompts):
    return tiny.write_rows(path, [{"prompt": prompt} for prompt in prompts])


@torch.no_grad()
def logprob(model, before, tokens, temperature=1):
    logits = model(torch.tensor([before + tokens])).logits[0, len(before) - 1 : -1] / temperature
    return float(logits.log_softmax(-1)[range(len(tokens)), tokens].sum())


def test_trained_prompts_are_left_out_however_they_are_spelt(evaluate, stage, base, tmp_path):
    old, new = tiny.questions(12), tiny.questions(5, start=200)
    first = stage("sft", base, data=tiny.write_rows(tmp_path / "a.jsonl", tiny.demonstrations(4)), held_out=0)
    later = tiny.write_rows(tmp_path / "b.jsonl", tiny.rankings(4, start=4))
    second = stage("dpo", first, data=later, held_out=0)
    other = stage("dpo", base, data=tiny.write_rows(tmp_path / "c.jsonl", tiny.rankings(4, start=8)), held_out=0)
    data = prompt_file(tmp_path / "all.jsonl", [f" {prompt.upper()}" for prompt in old] + new + [new[0].lower()])
    report = evaluate(model=second, baseline=other, data=data, judge=says_yes)
    assert sorted(map(str.capitalize, asked(report))) == new
    assert (report["prompts"], report["trained_on"]) == (5, 12)
    with pytest.raises(UserError, match="trained on 4 of 4"):
        evaluate(model=second, baseline=base, data=later, judge=says_yes)
    with pytest.raises(UserError, match="no text that the models were not trained on"):
        evaluate(model=second, baseline=base, text=later, judge=says_yes)


def test_every_figure(evaluate, sft, dpo, tmp_path):
    texts = ["hello there", "yes, and no"]
    text = f"{tiny.write_rows(tmp_path / 'text.jsonl', [{'text': each} for each in texts])},prompt=text"

    def characters(final_answers):
        return [len(text) for text in final_answers]

    drawn = []

    def judge(final_answers, completion_ids):
        drawn.append(completion_ids)
        return says_yes(final_answers)

    report = evaluate(judge=judge, measure=characters, temperature=3, max_new_tokens=9, text=text)
    tokenizer = AutoTokenizer.from_pretrained(sft.path)
    reference, policy = (AutoPeftModelForCausalLM.from_pretrained(each.path) for each in (sft, dpo))
    prompts = [
        tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        for row in report["samples"]
    ]
    for row, model, tokens in zip([report["baseline"], *report["models"]], (reference, policy), drawn, strict=True):
        said = answers(report, row["name"])
        right = [text.startswith("yes") and ended for text, ended in zip(said, whole(report, row["name"]), strict=True)]
        assert row["reward"] == fmean(right) == pytest.approx(row["pass_at"]["1"])
        assert row["measures"] == {"characters": fmean(map(len, said))}
        assert row["length"] == fmean(map(len, tokens))
        assert 0 < row["stop_rate"] == fmean(own[-1] == tokenizer.eos_token_id for own in tokens) < 1
        ratios = [logprob(model, *two, 3) - logprob(reference, *two, 3) for two in zip(prompts, tokens, strict=True)]
        assert row["kl"] == pytest.approx(fmean(ratios), abs=1e-4)
        plain = [tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts]
        total = sum(logprob(model, [tokenizer.bos_token_id], own) for own in plain)
        assert row["perplexity"] == pytest.approx(math.exp(-total / sum(map(len, plain))), rel=1e-4)
    (model,) = report["models"]
    leads = [a - b for a, b in zip(says_yes(answers(report, "dpo")), says_yes(answers(report, "sft")), strict=True)]
    both = list(map(min, whole(report, "dpo"), whole(report, "sft")))
    shares = [(lead + 1) / 2 if counts else None for lead, counts in zip(leads, both, strict=True)]
    assert [model["wins"], model["ties"], model["losses"]] == [shares.count(share) for share in (1, 0.5, 0)]
    assert model["win_rate"]["value"] == pytest.approx(fmean(compress(shares, both)))
    assert [row["shares"]["dpo"] for row in report["samples"]] == shares
    assert model["kl"] > 0.1
    changes = {change["name"]: change for change in model["changes"]}
    changes.pop("broken", None)
    assert list(changes) == ["reward", "characters", "stop_rate", "repetition", "length", "kl", "perplexity"]
    for name, change in changes.items():
        before, after = ((row | row["measures"])[name] for row in (report["baseline"], model))
        assert (change["baseline"], change["value"]) == pytest.approx((before, after))
        found = change["difference"]
        assert found["value"] == pytest.approx(after - before)
        assert name == "perplexity" or found["low"] <= found["value"] <= found["high"]
    assert (changes["perplexity"]["direction"], changes["perplexity"]["outcome"]) == (-1, "too few to tell")


@torch.no_grad()
def test_answers_are_drawn_as_chat_draws_them_and_the_kl_is_that_of_those_distributions(evaluate, sft, dpo, tmp_path):
    data = prompt_file(tmp_path / "many.jsonl", tiny.questions(300, start=1000))
    report = evaluate(judge=says_yes, data=data, max_new_tokens=1)
    temperature = ChatSettings(model="any").temperature
    assert report["sampling"]["temperature"] == temperature != 1
    tokenizer = AutoTokenizer.from_pretrained(sft.path, padding_side="left")
    how = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template([row["prompt"] for row in report["samples"]], **how)
    logits = [AutoPeftModelForCausalLM.from_pretrained(each.path)(**inputs).logits[:, -1] for each in (dpo, sft)]
    policy, reference = ((each / temperature).log_softmax(-1) for each in logits)
    exact = float((policy.exp() * (policy - reference)).sum(-1).mean())
    (kl,) = (change["difference"] for change in report["models"][0]["changes"] if change["name"] == "kl")
    assert kl["low"] < exact < kl["high"] < 1.4 * exact


def test_better_worse_and_neither(evaluate, sft, dpo):
    better, itself = evaluate(model=[dpo, sft], judge=says_yes)["models"]
    (worse,) = evaluate(model=sft, baseline=dpo, judge=says_yes)["models"]
    assert [each["verdict"] for each in (better, worse, itself)] == ["better", "worse", "not distinguishable"]
    assert worse["win_rate"]["value"] == pytest.approx(1 - better["win_rate"]["value"])
    assert (itself["identical"], itself["kl"], itself["regressions"]) == (40, 0, [])
    assert itself["headline"].endswith("their answers are identical on every prompt.")
    assert [says_yes(own["text"] for own in pair["responses"]) for pair in better["best"]] == [[1, 0]] * 5
    assert [says_yes(own["text"] for own in pair["responses"]) for pair in worse["worst"]] == [[0, 1]] * 5


def test_the_verdict_knows_the_reward_that_was_trained_against(evaluate, stage, sft, dpo, reward, tmp_path):
    ppo = stage("ppo", sft, reward=reward, max_steps=2)
    exported = pipeline.export(model=reward, out=tmp_path / "exported")
    for judge, flags in ((says_yes, [False, False]), (exported, [False, True]), (reward, [False, True])):
        report = evaluate(model=[dpo, ppo], judge=judge, max_prompts=8)
        assert ["trained against" in " ".join(row["cautions"]) for row in report["models"]] == flags
    assert [(step["stage"], len(step["curves"])) for step in report["lineage"]] == [
        ("sft", 60),
        ("dpo", 15),
        ("reward", 20),
        ("ppo", 2),
    ]
    assert [row["loss"] for row in report["lineage"][1]["curves"]] == [row["loss"] for row in dpo.metrics]
    groups = [{"prompt": row["prompt"], "responses": list(row["responses"].values())} for row in report["samples"]]
    scores = [
        row["scores"] for row in pipeline.score(reward=reward, data=tiny.write_rows(tmp_path / "g.jsonl", groups))
    ]
    assert [list(row["scores"].values()) for row in report["samples"]] == [
        pytest.approx(own, abs=1e-4) for own in scores
    ]


def test_a_function_is_still_the_trained_reward_after_its_file_grows(evaluate, stage, sft, tmp_path):
    file = tmp_path / "rules.py"
    file.write_text("def brief(completions):\n    return [-len(text) for text in completions]\n")
    ppo = stage("ppo", sft, reward=f"{file}:brief", max_steps=1)
    file.write_text(file.read_text() + "def other(completions):\n    return [0] * len(completions)\n")
    for name, flag in (("brief", True), ("other", False)):
        assert evaluate(model=ppo, judge=f"{file}:{name}", max_prompts=2)["models"][0]["trained_against_judge"] == flag


def test_curves_follow_runs_that_were_moved_together(evaluate, stage, base, tmp_path):
    first = stage("sft", base, max_steps=3, out=tmp_path / "here" / "sft")
    stage("dpo", first, max_steps=2, out=tmp_path / "here" / "dpo")
    shutil.move(tmp_path / "here", tmp_path / "there")
    report = evaluate(model=tmp_path / "there" / "dpo", baseline=base, judge=says_yes, max_prompts=2)
    assert [len(step["curves"]) for step in report["lineage"]] == [3, 2]
    assert report["unlisted"] == [base.name]


def test_no_kl_where_it_cannot_be_estimated(evaluate, tmp_path):
    stranger = tiny.save_model(tmp_path / "stranger", tokenizer=tiny.tiny_tokenizer(kind="pieces"))
    for change in ({"temperature": 0}, {"top_p": 0.5}, {"baseline": stranger}):
        assert evaluate(judge=says_yes, max_prompts=3, **change)["models"][0]["kl"] is None


def test_unscored_prompts_are_not_counted(evaluate):
    def short_prompts_only(prompts, completions):
        return [None if "so" in prompt else score for prompt, score in zip(prompts, says_yes(completions), strict=True)]

    (model,) = evaluate(judge=short_prompts_only)["models"]
    assert (model["win_rate"]["count"], model["unjudged"]) == (10, 30)
    with pytest.raises(UserError, match="no usable answer"):
        evaluate(judge=lambda completions: [None] * len(completions))


def test_padded_answers_please_a_judge_of_length_and_win_nothing_once_it_is_controlled():
    random = np.random.default_rng(0)
    words = random.integers(10, 60, (400, 2))
    filler = random.integers(0, 40, 400)
    pairs = [
        Group(
            [user("Well?")],
            [Response(assistant("word " * ours + "blah " * more)), Response(assistant("word " * theirs))],
        )
        for (ours, theirs), more in zip(words, filler, strict=True)
    ]
    margins = [
        len(ours.text) - len(theirs.text) + random.normal(0, 50) for ours, theirs in (p.responses for p in pairs)
    ]
    verdicts = {row: (PairState.JUDGED, Verdict(float(margin > 0))) for row, margin in enumerate(margins)}
    figures = contest(pairs, Pairs(pairs, [True] * 400, range(400)).judgments(verdicts), margins)
    assert figures.win_rate.low > 0.65
    assert 0.4 < figures.length_controlled.low < 0.5 < figures.length_controlled.high < 0.6
    assert figures.longer == (words[:, 0] + filler > words[:, 1]).sum()


def test_the_controlled_win_rate_allows_that_every_cut_off_pair_was_lost():
    pairs = [Group([user("Well?")], [Response(assistant("yes")), Response(assistant("not"))])] * 400
    verdicts = {row: (PairState.JUDGED, Verdict(float(row % 5 < 3))) for row in range(300)}

    def controlled(count):
        whole = [row < 300 for row in range(count)]
        judgments = Pairs(pairs[:count], whole, range(count)).judgments(verdicts)
        return contest(pairs[:count], judgments, [0] * count).length_controlled

    all_whole, with_gaps = controlled(300), controlled(400)
    assert all_whole.low > 0.5 and with_gaps.low < 180 / 400
    assert (with_gaps.value, with_gaps.high) == (all_whole.value, all_whole.high)


def test_plain_text_is_continued_and_judged_by_a_classifier(evaluate, tmp_path):
    tokenizer = tiny.tiny_tokenizer(template=None)
    old, new = (tiny.save_model(tmp_path / name, "gpt2", tokenizer, seed=len(name)) for name in ("older", "new"))
    judge = tiny.save_model(tmp_path / "judge", "gpt2", tokenizer, AutoModelForSequenceClassification)
    report = evaluate(model=new, baseline=old, judge=judge, template="none", max_prompts=4)
    classifier = AutoModelForSequenceClassification.from_pretrained(judge).requires_grad_(False)
    for prompt, text, row in zip(asked(report), answers(report, "new"), report["samples"], strict=True):
        logits = classifier(**tokenizer(prompt + text, split_special_tokens=True, return_tensors="pt")).logits
        assert row["scores"]["new"] == pytest.approx(float(logits.softmax(-1)[0, 1]), abs=1e-5)
    assert report["models"][0]["stop_rate"] == 1


def test_answers_depend_on_the_seed_and_not_on_the_chunks(evaluate):
    whole, chunked, reseeded = (evaluate(judge=says_yes, **own) for own in ({}, {"checkpoint_every": 7}, {"seed": 1}))
    assert whole["samples"] == chunked["samples"] != reseeded["samples"]


def test_the_command(sft, dpo, files, tmp_path, capsys):
    command = ["eval", "--model", dpo.path, "--baseline", sft.path, "--data", files / "new.jsonl", "--out", tmp_path]
    command = [*map(str, command), "--judge", "tests.tiny:says_yes", "--max-new-tokens", "6", "--device", "cpu"]
    capsys.readouterr()
    assert main(command) == 0
    assert capsys.readouterr().out.startswith("dpo is better than sft")
    (model,) = json.loads((tmp_path / "report.json").read_text())["models"]
    assert f"{model['win_rate']['value']:.1%}" in (tmp_path / "report.html").read_text()
    assert main([*command, "--json"]) == 0
    again = capsys.readouterr()
    assert "finished already" in again.err
    assert json.loads(again.out)["models"][0]["win_rate"] == model["win_rate"]
    assert main([*command, "--seed", "1"]) == 1
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "Give one judge"),
        ({"judge": says_yes, "chat_judge": "m"}, "Give one judge"),
        ({"chat_judge": "m", "baseline": None}, "Give --baseline"),
        ({"judge": says_yes, "baseline": None, "require": "better"}, "Give --baseline"),
        ({"judge": says_yes, "store": "votes.db"}, "add --review"),
        ({"judge": says_yes, "responses": 2, "temperature": 0}, "only one answer"),
        ({"baseline": None}, "writes text"),
        ({"baseline": None, "tasks": "mmlu"}, "part of a comparison"),
        ({"baseline": None, "must_not_rise": says_yes}, "--must-not-rise is part of a comparison"),
        ({"must_not_rise": says_yes, "require": "better"}, "Give one judge"),
        ({"judge": says_yes, "rubric": "rubric.txt"}, "--chat-judge"),
        ({"judge": says_yes, "by": "promt"}, "no column 'promt'. Did you mean 'prompt'"),
        ({"must_not_rise": "tests.tiny:says_yes,gap=prompt"}, "No two compared prompts"),
        ({"must_not_rise": "tests.tiny:says_yes,input=answer"}, "given the prompt too"),
        ({"must_not_rise": lambda completions: [None] * len(completions)}, "cannot show a loss"),
        ({"judge": says_yes, "fewshot": 1}, "--tasks"),
        ({"chat_judge": "m", "endpoint": "file:///judge"}, "http or https"),
        ({"chat_judge": "m", "endpoint": "http://me:secret@127.0.0.1/v1"}, "no user or password"),
    ],
)
def test_mistakes_are_named(evaluate, change, message):
    with pytest.raises(UserError, match=message):
        evaluate(**change)


def test_conversations_that_open_alike_are_split_and_evaluated_one_by_one(evaluate, stage, base, tmp_path):
    rows = [{"messages": [user("hello"), assistant("yes"), user(q), assistant("no")]} for q in tiny.questions(40)]
    data = tiny.write_rows(tmp_path / "chats.jsonl", rows)
    trained = stage("sft", base, data=data, held_out=0.3, samples=0)
    held_out = trained.results["held_out"]
    report = evaluate(model=trained, baseline=base, data=data, judge=lambda completions: [0] * len(completions))
    assert 5 < held_out < 20
    assert (report["prompts"], report["trained_on"]) == (held_out, 40 - held_out + 1)  # with the greeting


@pytest.mark.parametrize("is_trained_with_it", [True, False])
def test_a_conversation_is_known_with_or_without_its_system_message(
    evaluate, stage, base, tmp_path, is_trained_with_it
):
    def chats(count, with_system):
        opening = [{"role": "system", "content": "Be true."}] * with_system + [user("Hi"), assistant("hello")]
        rows = [{"messages": [*opening, user(question), assistant("no")]} for question in tiny.questions(count)]
        return tiny.write_rows(tmp_path / f"{count}.jsonl", rows)

    trained = stage("sft", base, data=chats(40, is_trained_with_it), held_out=0, samples=0, max_steps=3, batch_size=16)
    report = evaluate(model=trained, baseline=base, data=chats(45, not is_trained_with_it), judge=replies_yes)
    assert {row["prompt"][-1]["content"] for row in report["samples"]} - {"Hi"} == set(tiny.questions(5, start=40))


@pytest.mark.parametrize("row_for_each_turn", [False, True])
def test_every_answered_turn_is_evaluated_and_a_conversation_counts_once(evaluate, tmp_path, row_for_each_turn):
    talks = [
        [user(each), assistant("yes"), user("So?"), assistant("no"), user("Why?"), assistant("no")] for each in NEW
    ]
    ends = (2, 4, 6) if row_for_each_turn else (6,)
    data = tiny.write_rows(tmp_path / "log.jsonl", [{"messages": talk[:end]} for talk in talks for end in ends])
    report = evaluate(judge=replies_yes, data=data)
    assert (report["prompts"], report["conversations"]) == (24, 8)
    assert sorted(len(row["prompt"]) for row in report["samples"]) == [1] * 8 + [3] * 8 + [5] * 8
    worst = Shares([row["shares"]["dpo"] or 0 for row in report["samples"]], list(map(NEW.index, asked(report))))
    assert report["models"][0]["win_rate"]["low"] == pytest.approx(worst.estimate().low)
    assert len(set(asked(evaluate(judge=replies_yes, data=data, max_prompts=8)))) == 8
    assert pipeline.check_data(data, stage="ppo").stats.kept == 24


def test_one_model_is_scored_alone_with_pass_at_k(evaluate, sft, dpo, tmp_path):
    rows = [{"prompt": prompt, "kind": place % 2} for place, prompt in enumerate(tiny.questions(20, start=100))]
    how = {"judge": says_yes, "responses": 4, "data": tiny.write_rows(tmp_path / "kinds.jsonl", rows), "by": "kind"}
    report = evaluate(model=sft, baseline=None, **how)
    (model,) = report["models"]
    right = np.reshape([row["scores"]["sft"] or 0 for row in report["samples"]], (20, 4))
    assert (report["kind"], report["prompts"], len(set(asked(report)[:4]))) == ("scores", 20, 1)
    assert 0 < right.mean() < right.any(1).mean()
    assert [model["pass_at"][k] for k in "14"] == pytest.approx([right.mean(), right.any(1).mean()])
    assert model["score"]["low"] < right.mean() < model["score"]["high"]
    assert fmean(part["pass_at"]["4"] for part in model["slices"]) == pytest.approx(model["pass_at"]["4"])
    assert evaluate(**how)["baseline"]["pass_at"] == model["pass_at"]
    exported = pipeline.export(model=sft, evaluation=report["output"], out=tmp_path / "merged")
    assert f"**{right.mean():.1%}** of its answers are right" in (exported.path / "README.md").read_text()


def test_a_model_answers_under_its_own_limits_and_system_prompt(evaluate, stage, sft, monkeypatch):
    old = stage("dpo", sft, max_steps=1, system_prompt="Say yes.", max_new_tokens=400)
    new = stage("dpo", old, max_steps=1, system_prompt="", max_new_tokens=None)
    prompts = {}

    def spy(actor, tasks, reference):
        prompts[actor.chat.system_prompt] = {task.group.prompt[0]["role"] for task in tasks}
        return roll_out(actor, tasks, reference)

    monkeypatch.setattr("pipeline.evaluation.answers.roll_out", spy)
    report = evaluate(model=new, baseline=old, judge=says_yes, max_new_tokens=None, max_prompts=2)
    assert prompts == {"Say yes.": {"user"}, "": {"user"}}
    assert (report["same_system_prompt"], report["models"][0]["max_new_tokens"]) == (False, 400)
