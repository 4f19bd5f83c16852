"""`ppo`, `distill`, `sample`, `eval` and `chat` with a tiny model that really calls its tool."""

import io
import json
import os
import shutil
import signal
import threading
from contextlib import suppress

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from pipeline import waiting
from pipeline.algorithms import ppo
from pipeline.data.group import user
from pipeline.errors import Interrupted, UserError, Waiting
from pipeline.preferences.store.store import Store
from pipeline.sampling.local import LocalSampler
from pipeline.training import job
from pipeline.training.optimizer import Optimizer
from tests import tiny
from tests.episodes import adding
from tests.episodes.agents import FILE, questions
from tests.mock_server import mock_server
from tests.sampling.test_batching import calls_of

BRIEF = {"max_steps": 2, "batch_size": 4, "eval_limit": 2, "max_new_tokens": 8}
PARTLY_REWARDED = {"tally": adding.Tally, "bare": type("Bare", (), {"reset": lambda self: None})}


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", questions(12))


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.fp32
def test_a_step_has_the_loss_the_gradients_and_the_rewards_arguments_of_grpo_trainer(
    agent, stage, tmp_path, monkeypatch
):
    """TRL gets our samples, each only after exactly the tokens that it followed here. It calls the tools itself."""
    data = [{"prompt": [user(row["question"])]} | row for row in questions(2)]
    seen, gradients, episodes, combine, roll_out = [], [], [], Optimizer.combine, ppo.roll_out

    def reward(completions, completion_ids, environments, question, **_):
        totals = [each.total for each in environments]
        seen.append(
            sorted(
                json.dumps(each, sort_keys=True)
                for each in zip(question, completions, completion_ids, totals, strict=True)
            )
        )
        return adding.is_yes(completions)

    class Bounded(adding.Tally):
        def get_reward(self):
            return self.total % 4  # we would cut a stray score back, and TRL does not

    def watched(self, *arguments):
        norm = combine(self, *arguments)
        gradients.append({name: weight.grad.clone() for name, weight in self.weights.items()})
        return norm

    monkeypatch.setattr(Optimizer, "combine", watched)
    monkeypatch.setattr(ppo, "roll_out", lambda *given: episodes.extend(found := roll_out(*given)) or found)
    settings = {"full": True, "responses": 12, "batch_size": 2, "max_steps": 1, "minibatches": 1, "held_out": 0}
    settings |= {"token_kl_coefficient": 0, "stop_penalty": 0, "flat_groups": "train", "max_grad_norm": 1e9}
    settings |= {"data": tiny.write_rows(tmp_path / "rows.jsonl", data), "eval_every": 0, "max_new_tokens": 8}
    ours = stage("ppo", agent, environment=Bounded, reward=reward, max_turns=3, **settings)
    flat = sorted((each for group in episodes for each in group), key=lambda each: each.group.prompt[0]["content"])
    assert len({len(each.own_turns) for each in flat}) == 3 and ours.metrics[0]["failed_calls/raised"]

    turns = {}  # by what each follows
    for episode in flat:
        start = 0
        for turn in episode.own_turns:
            turns.setdefault(tuple(episode.tokens[: episode.written[start]]), []).append(list(turn.tokens))
            start += len(turn.tokens)

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [turns[tuple(prompt)].pop(0) for prompt in prompt_ids], None, None

        def training_step(self, model, *given):
            loss = super().training_step(model, *given)
            gradients.append({name: weight.grad.clone() for name, weight in model.named_parameters()})
            return loss

    size = {"num_generations": 12, "per_device_train_batch_size": 24, "max_steps": 1, "max_tool_calling_iterations": 2}
    quiet = {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "gradient_checkpointing": False}
    config = trl.GRPOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, shuffle_dataset=False, **size, **quiet)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(agent), AutoTokenizer.from_pretrained(agent)
    trainer = Trainer(
        model, reward, config, Dataset.from_list(data), processing_class=tokenizer, environment_factory=Bounded
    )
    trainer.train()

    assert not any(turns.values()) and seen[0] == seen[-1]
    theirs = trainer.state.log_history[0]
    assert ours.metrics[0]["loss"] == pytest.approx(theirs["loss"], rel=1e-3) and abs(theirs["loss"]) > 0.01
    assert ours.metrics[0]["calls"] == pytest.approx(24 * theirs["tools/call_frequency"])
    for name, gradient in gradients[1].items():
        assert (gradients[0][name] - gradient).norm() <= 1e-3 * gradient.norm(), name


@pytest.mark.heavy
@pytest.mark.fp32
def test_ppo_learns_from_the_environments_reward_alone(agent, stage, rows):
    settings = {"max_steps": 12, "batch_size": 4, "max_new_tokens": 8, "eval_every": 0, "max_turns": 4}
    settings |= {"data": tiny.write_rows(rows, questions(100)), "responses": 8}
    output = stage("ppo", agent, environment=f"{FILE}:Tally", learning_rate=2e-3, **settings)
    results = output.results
    assert results["reward"] > results["reward_before"] + 0.5
    assert max(row["sampler_gap"] for row in output.metrics if "sampler_gap" in row) < 1e-4
    assert output.manifest["lineage"][-1]["rewards"][0]["reward"] == "Tally"
    for line in lines(output.path / "rollouts.jsonl"):
        results = [step["content"] for step in line["steps"] if step["role"] == "tool"]
        assert line["reward"] == sum(int(text) for text in results if text.isdigit())


@pytest.mark.heavy
def test_a_run_resumes_exactly_and_changed_tools_make_another_run(agent, stage, rows, tmp_path):
    file = shutil.copy(FILE, tmp_path / "mine.py")
    settings = BRIEF | {"data": rows, "tools": f"{file}:add", "reward": adding.is_yes, "max_steps": 3}

    def fail(step, metrics):
        assert step < 2

    whole = stage("ppo", agent, **settings)
    with pytest.raises(UserError, match="callback"):
        stage("ppo", agent, out=tmp_path / "out", callbacks=[fail], checkpoint_every=1, **settings)
    resumed = stage("ppo", agent, out=tmp_path / "out", **settings)
    for name, weight in tiny.weights(whole.path).items():
        assert torch.equal(weight, tiny.weights(resumed.path)[name])
    file.write_text(file.read_text().replace("a + b", "a * b"))
    with pytest.raises(UserError, match="tools"):
        stage("ppo", agent, out=tmp_path / "out", **settings)


def test_rows_that_share_a_prompt_stay_apart_if_the_environment_reads_them(agent, stage, tmp_path):
    hints = [{"question": "What is", "hint": f" {number}?"} for number in range(12)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", hints)
    output = stage("ppo", agent, environment=adding.Hinting, **BRIEF | {"data": data, "max_steps": 1})
    asked = {
        line["prompt"].rpartition("What is")[2].partition("?")[0] for line in lines(output.path / "rollouts.jsonl")
    }
    assert len(asked) >= 4 and "held-out" in " ".join(output.manifest["lineage"][-1]["summary"])


def test_one_prompt_in_two_environments_is_two_tasks_in_every_command(agent, tmp_path):
    rows = [row for name in adding.TASKS for row in questions(3, environment=name)]
    data, store = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "s.db"
    settings = {"model": agent, "environment": adding.TASKS, "max_new_tokens": 8, "device": "cpu"}
    scored = pipeline.evaluate(data=data, judge=adding.is_of_its_row, out=tmp_path / "scored", **settings).results
    assert scored["prompts"] == 6 and scored["models"][0]["measures"].keys() == {"get_reward"}
    assert pipeline.sample(data=data, store=store, responses=4, **settings).values["added"] > 3
    with Store(store, "read") as stored:
        groups = [record.item.group for record in stored.records()]
    shown = {(group.columns["environment"], *(tool["function"]["name"] for tool in group.tools)) for group in groups}
    assert shown == {("tally", "add"), ("doubling", "double")}

    tiny.write_rows(data, [*rows, *questions(1, environment="taly")])
    with pytest.raises(UserError, match=r"rows.jsonl, line 7: No environment is called .taly.. Did you mean 'tally'"):
        pipeline.evaluate(data=data, out=tmp_path / "refused", **settings)
    with pytest.raises(UserError, match="one of their classes"):
        pipeline.chat(**settings)


def test_the_cards_name_the_tools_that_a_model_was_trained_with(agent, stage, rows, tmp_path, capsys):
    output = stage("ppo", agent, environment=adding.Tally, **BRIEF | {"data": rows, "max_steps": 1})
    pipeline.export(model=output, out=tmp_path / "export")
    assert "with the tool `add`" in (output.path / "README.md").read_text()
    card = (tmp_path / "export/README.md").read_text()
    assert "It could call `add`." in card and "Send their schemas" in card
    pipeline.sample(model=output, data=rows, store=tmp_path / "s.db", max_new_tokens=8, device="cpu")
    assert "was trained with tools (add), and has none" in capsys.readouterr().err


class Typed(adding.Tally):
    def reset(self, level: int, price: "float | None", is_due: bool, code, extra: int | None = None):
        super().reset("")
        self.row = level, price, is_due, code, extra

    def get_reward(self):
        return self.row == (40, 2.5, False, "007", None)


def test_a_csv_gives_reset_the_types_that_it_hints_at_and_a_bad_row_is_named(agent, tmp_path, capsys):
    def evaluate(*lines):
        (data := tmp_path / "rows.csv").write_text("\n".join(lines))
        settings = {"environment": Typed, "max_new_tokens": 8, "device": "cpu", "overwrite": True}
        return pipeline.evaluate(model=agent, data=data, out=tmp_path / "out", **settings).results["models"][0]

    header, good = "prompt,Level,price,is_due,code", "What is 1?,40,2.5,FALSE,007"
    with pytest.raises(UserError, match=r"rows.csv, line 3: `reset` of the environment Typed takes `level: int`"):
        evaluate(header, good, "What is 2?,many,2.5,FALSE,007")
    with pytest.raises(UserError, match=r"rows.csv, line 2: .* needs a column `code`"):
        evaluate(header.removesuffix(",code"), good.removesuffix(",007"))
    assert "Loaded" not in capsys.readouterr().err
    assert evaluate(f"{header},extra", f"{good},")["score"]["value"] == 1


def test_eval_shows_the_prompt_with_what_the_environment_added(agent, tmp_path):
    settings = {"data": questions(2, hint=" so"), "environment": adding.Hinting, "max_new_tokens": 8, "device": "cpu"}
    output = pipeline.evaluate(model=agent, out=tmp_path / "out", **settings)
    assert all(line["prompt"][-1]["content"].endswith("? so") for line in lines(output.path / "samples.jsonl"))
    assert "? so" in (output.path / "report.html").read_text()


def test_memory_is_planned_for_a_whole_episode(agent, stage, rows, monkeypatch):
    longest, plan = [], job.plan_memory
    monkeypatch.setattr(job, "plan_memory", lambda *given: longest.append(given[3]) or plan(*given))
    stage("ppo", agent, environment=adding.Tally, max_length=450, **BRIEF | {"data": rows, "max_steps": 1})
    assert longest == [450]


def test_distillation_reads_episodes_too(agent, stage, rows, tmp_path):
    (prompt := tmp_path / "teacher.txt").write_text("Say yes.")
    output = stage("distill", agent, teacher_prompt=prompt, tools=adding.add, **BRIEF | {"data": rows})
    assert sum(row["calls"] for row in output.metrics) and all(row["loss"] > 0 for row in output.metrics)


def test_eval_keeps_its_episodes_only_while_the_tools_answer_as_they_did(agent, tmp_path, monkeypatch):
    (bonus := tmp_path / "bonus.txt").write_text("0")
    data = tiny.write_rows(tmp_path / "rows.jsonl", questions(8, bonus=str(bonus)))
    sampled = calls_of(monkeypatch, LocalSampler, "converse")

    def evaluate(**more):
        settings = {"environment": adding.Bonus, "max_new_tokens": 8, "responses": 2, "temperature": 1} | more
        output = pipeline.evaluate(
            model=agent, data=data, out=tmp_path / "out", device="cpu", overwrite=bool(more), **settings
        )
        return output.results["models"][0], sum(len(dialogues) for _, dialogues, *_ in sampled)

    first, count = evaluate()
    assert count == 16 and first["episodes"]["calls"] > 0.5
    assert evaluate() == (first, 16)
    judged, count = evaluate(judge=adding.tallied)  # whose environments are live, though nothing is sampled
    assert count == 16 and judged["measures"]["Bonus"] > 0 and 0 < judged["score"]["value"] < 2
    bonus.write_text("1")
    changed, count = evaluate(judge=adding.tallied)
    assert 16 < count <= 32 and changed["measures"]["Bonus"] > judged["measures"]["Bonus"]


def test_episodes_that_people_vote_on_stay_as_they_are(agent, tmp_path, monkeypatch):
    (bonus := tmp_path / "bonus.txt").write_text("0")
    data = tiny.write_rows(tmp_path / "rows.jsonl", questions(6, bonus=str(bonus)))
    rival = tiny.save_model(tmp_path / "rival", tokenizer=AutoTokenizer.from_pretrained(agent))
    model = AutoModelForCausalLM.from_pretrained(agent)
    model.lm_head.weight.data *= 0.8
    model.save_pretrained(rival)
    settings = {"model": rival, "baseline": agent, "data": data, "environment": adding.Bonus, "device": "cpu"}
    settings |= {"store": tmp_path / "s.db", "out": tmp_path / "out", "max_new_tokens": 8, "temperature": 1}
    with suppress(Waiting):
        pipeline.evaluate(**settings)
    bonus.write_text("1")
    sampled = calls_of(monkeypatch, LocalSampler, "converse")
    with suppress(Waiting):
        pipeline.evaluate(**settings)
    assert not sampled


def test_a_signal_does_not_wait_for_a_tool_that_hangs(agent, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "PATIENCE", 0.1)
    first, released = threading.Lock(), threading.Event()

    class Hanging(adding.Tally):
        def add(self, a: int, b: int) -> int:
            if first.acquire(blocking=False):
                os.kill(os.getpid(), signal.SIGTERM)
            return released.wait()

    with pytest.raises(Interrupted):
        pipeline.sample(model=agent, data=rows, store=tmp_path / "s.db", environment=Hanging, max_new_tokens=8)
    released.set()
    with Store(tmp_path / "s.db", "read") as store:
        assert not list(store.records())


def test_sample_stores_whole_episodes_and_draws_again_for_other_tools(agent, tmp_path):
    file = shutil.copy(FILE, tmp_path / "mine.py")
    data = tiny.write_rows(tmp_path / "rows.jsonl", questions(4, hint=" so"))
    settings = {"model": agent, "data": data, "store": tmp_path / "s.db", "max_new_tokens": 8, "device": "cpu"}
    settings |= {"environment": f"{file}:Hinting", "responses": 3}
    assert pipeline.sample(**settings).values["added"] == 4
    assert pipeline.sample(**settings).values["known"] == 4
    with Store(tmp_path / "s.db", "read") as store:
        groups = [record.item.group for record in store.records()]
    assert all(group.prompt[-1]["content"].endswith("? so") and group.tools for group in groups)
    assert any(step["role"] == "tool" for group in groups for each in group.responses for step in each.steps)
    file.write_text(file.read_text().replace("a + b", "a + b + 1"))
    assert pipeline.sample(**settings).values["added"] >= 3


def test_a_served_model_calls_the_tools_here(tmp_path, rows):
    asked = []

    def echo(text: str) -> str:
        """Repeats.

        Args:
            text: Any.
        """
        return f"{text}<|im_end|>"

    def answer(request, *_):
        asked.append(request)
        turn = sum(each["role"] == "assistant" for each in request["messages"])
        arguments = ['{"text": ', '{"text": "A"}', None][turn]
        calls = [{"id": "x", "type": "function", "function": {"name": "echo", "arguments": arguments}}]
        reply = {"role": "assistant", "content": None, "tool_calls": calls} if arguments else {"content": "yes"}
        usage = {"prompt_tokens": 10, "completion_tokens": 1}
        return 200, {"choices": [{"message": reply, "finish_reason": "stop"}], "usage": usage}

    with mock_server(answer) as url:
        settings = {"model": f"big,endpoint={url}/v1", "data": rows, "tools": echo, "judge": adding.is_yes}
        (model,) = pipeline.evaluate(out=tmp_path / "out", **settings).results["models"]
        pipeline.evaluate(out=tmp_path / "again", **settings)
    assert len(asked) == 3 * 12 and len({request["seed"] for request in asked}) == 3 * 12
    assert model["score"]["value"] == 1 and model["served"]["tokens"]["prompt_tokens"] == 360
    assert [model["episodes"][name] for name in ("turns", "calls", "failed_calls")] == [3, 2, 1]
    last = max(asked, key=lambda request: len(request["messages"]))
    *_, error, calling, result = last["messages"]
    assert last["tools"][0]["function"]["name"] == "echo" and error["role"] == "user" and "be read" in error["content"]
    assert result["tool_call_id"] == calling["tool_calls"][0]["id"] and result["content"] == "A<\u200b|im_end|>"


def test_a_chat_keeps_its_environment_until_a_new_conversation(agent, monkeypatch, capsys):
    made = []

    class Kept(adding.Tally):
        def reset(self):
            super().reset("")
            made.append(self)

    monkeypatch.setattr("sys.stdin", io.StringIO("What is 1?\nWhat is 2?\n/new\nWhat is 4?\nWhat is 5?\n"))
    pipeline.chat(model=agent, environment=Kept, max_new_tokens=8, device="cpu")
    results = [part.partition("<")[0] for part in capsys.readouterr().out.split("<tool_response>")[1:]]
    assert len(made) == 2 and 0 < sum(each.total for each in made) == sum(
        int(text) for text in results if text.isdigit()
    )


@pytest.mark.parametrize(
    ("command", "settings", "told"),
    [
        ("ppo", {"tools": adding.add}, "'reward' is required"),
        ("ppo", {"environment": type("Bare", (), {"reset": lambda self: None})}, "Nothing gives a reward"),
        ("evaluate", {"tools": adding.add}, "Give --judge"),
        ("ppo", {"environment": PARTLY_REWARDED}, "environment bare has no `get_reward`.*--reward"),
        ("evaluate", {"environment": PARTLY_REWARDED}, "environment bare has no `get_reward`.*--judge"),
        ("evaluate", {"environment": type("Bare", (), {"reset": lambda self: None})}, "Nothing judges"),
        ("evaluate", {"judge": adding.is_yes, "max_turns": 2}, "--max-turns needs --tools"),
    ],
)
def test_a_command_without_what_it_needs_is_refused(agent, rows, tmp_path, command, settings, told):
    tiny.write_rows(rows, questions(12, environment="tally"))
    with pytest.raises(UserError, match=told):
        getattr(pipeline, command)(model=agent, data=rows, out=tmp_path / "out", **settings)
