"""Chat models as judges, here and behind a server on the loopback, and people through a store."""

import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from uuid import uuid4

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from pipeline import UserError
from pipeline.data.group import Comparison
from pipeline.errors import Waiting
from pipeline.judges import chat_models
from pipeline.preferences.annotation.session import AnnotationSession
from pipeline.preferences.store.records import Judgment
from pipeline.preferences.store.store import Store
from tests import tiny


def replies(question):
    return [json.loads(text) for text in re.findall(r"^Reply [AB]: (.*)$", question, re.MULTILINE)]


def prefers_yes(question):
    first, second = tiny.says_yes(replies(question))
    return "A" if first > second else "B" if second > first else "Tie"


def shares(report):
    return [row["shares"]["dpo"] for row in report["samples"]]


@pytest.fixture(scope="module")
def by_rule(evaluate):
    return evaluate(judge=tiny.says_yes)


@pytest.fixture
def server(monkeypatch):
    """`answer` turns a question into the judge's text, or into a status and a body."""
    state = SimpleNamespace(answer=prefers_yes, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append(request | {"path": self.path, "key": self.headers["Authorization"]})
            said = state.answer(request["messages"][0]["content"])
            status, body = said if isinstance(said, tuple) else (200, {"choices": [{"message": {"content": said}}]})
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(chat_models, "WAITS", (0, 0))
    monkeypatch.setenv("ALIGN_JUDGE_KEY", "sk-private")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        state.settings = {"endpoint": f"http://127.0.0.1:{listening.server_port}/v1/", "chat_judge": uuid4().hex}
        yield state
        listening.shutdown()


def test_an_endpoint_is_asked_in_both_orders(evaluate, server, by_rule):
    report = evaluate(**server.settings)
    assert shares(report) == shares(by_rule)
    shown = sorted(replies(request["messages"][0]["content"]) for request in server.requests)
    assert shown == sorted(pair[::-1] for pair in shown)
    assert len(shown) == 2 * (40 - report["models"][0]["identical"])
    sent = {(each["path"], each["key"], each["model"], each["temperature"]) for each in server.requests}
    assert sent == {("/v1/chat/completions", "Bearer sk-private", server.settings["chat_judge"], 0)}
    assert not any("sk-private" in path.read_text() for path in report["output"].path.iterdir())


def test_a_liking_for_one_place_wins_nothing(evaluate, server):
    server.answer = lambda _: "A"
    (model,) = evaluate(**server.settings)["models"]
    assert (model["ties"], model["verdict"]) == (40, "not distinguishable")
    assert "changed sides with the order" in model["cautions"][-1]


def test_how_a_judge_may_word_its_answer(server):
    ask = chat_models.remote(server.settings["endpoint"], "m", SimpleNamespace(once=lambda work: work()))
    wordings = {
        **dict.fromkeys(["A", " a.", "**A**", "Reply A", "Answer: A", "A. It is kinder.", "Reply A is better."], 1),
        **dict.fromkeys(["<think>\nA\n</think>\nB", "A is rude.\n\nThe better reply is B.", "B\nIt is true."], 0),
        **dict.fromkeys(["", "A good reply is short.", "A or B", "Both", "<think>\nA\nor maybe"], None),
        "Tie": 0.5,
    }
    server.answer = lambda question: question
    assert dict(zip(wordings, ask(list(wordings)), strict=True)) == wordings


def test_a_failing_endpoint_is_retried_and_the_command_resumes(evaluate, server, by_rule):
    server.answer = lambda question: (503, "busy") if len(server.requests) > 12 else prefers_yes(question)
    with pytest.raises(UserError, match=r"HTTP 503.*busy"):
        evaluate(**server.settings, checkpoint_every=4)
    server.requests.clear()
    statuses = iter([429])
    server.answer = lambda question: (429, "wait") if next(statuses, None) else prefers_yes(question)
    report = evaluate(**server.settings, checkpoint_every=4)
    assert shares(report) == shares(by_rule)
    assert len(server.requests) == 2 * (40 - report["models"][0]["identical"] - 4) + 1


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ((401, {"error": "sk-private is no key"}), r"HTTP 401.*\*\*\* is no key"),
        ((200, {"hello": 1}), "OpenAI-compatible"),
        ("I would rather not say.", "no usable answer"),
    ],
)
def test_a_useless_endpoint_is_named_and_not_remembered(evaluate, server, by_rule, said, message):
    server.answer = lambda _: said
    with pytest.raises(UserError, match=message):
        evaluate(**server.settings)
    server.answer = prefers_yes
    assert shares(evaluate(**server.settings)) == shares(by_rule)


def test_a_pair_too_long_for_the_endpoint_goes_unjudged(evaluate, server, by_rule):
    server.answer = lambda asked: (400, "maximum context length") if " so so" in asked else prefers_yes(asked)
    report = evaluate(**server.settings)
    for row, ruled in zip(report["samples"], shares(by_rule), strict=True):
        if len(set(row["responses"].values())) == 2:
            assert row["shares"]["dpo"] == (None if " so so" in row["prompt"][0]["content"] else ruled)
    assert report["models"][0]["unjudged"] > 0


@torch.no_grad()
def test_a_local_judge_answers_with_its_likelier_letter(evaluate, base, by_rule, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)

    def state(prompt, *two):
        conversation, first, second = (json.dumps(part, ensure_ascii=False) for part in (prompt, *two))
        question = chat_models.QUESTION.format(conversation=conversation, first=first, second=second)
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return model.model(**inputs).last_hidden_state[0, -1]

    rows = [(row["prompt"], row["responses"]["dpo"], row["responses"]["sft"]) for row in by_rule["samples"]]
    states = torch.stack([torch.stack([state(prompt, a, b), state(prompt, b, a)]) for prompt, a, b in rows])
    # A random model always says the same letter. This one's two letters split the questions.
    usual, lead = states.mean((0, 1)), (states[:, 0] - states[:, 1]).mean(0)
    lead -= lead @ usual / (usual @ usual) * usual
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(["A", "B"])] = torch.stack([lead, -lead]) / lead.norm()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    says_a = (states @ lead > 0).float()
    expected = ((says_a[:, 0] + 1 - says_a[:, 1]) / 2).tolist()
    assert shares(evaluate(chat_judge=tmp_path)) == expected
    assert len(set(expected)) > 1


def vote(address, name, count=None, kind="human", contrary=False):
    with Store(address, "write") as store:
        for record in list(store.records())[:count]:
            first, second = tiny.says_yes([response.text for response in record.item.group.responses])
            lead = second - first if contrary else first - second
            store.submit(record.item, Judgment(name, [Comparison(1, 0, (1 - lead) / 2)], kind))


def test_people_judge_through_a_store(evaluate, by_rule, tmp_path):
    settings = {"store": tmp_path / "votes.db", "out": tmp_path / "eval"}
    different = 40 - by_rule["models"][0]["identical"]
    with pytest.raises(Waiting, match=f"{different} blind pairs .* annotate --store"):
        evaluate(**settings)
    vote(settings["store"], "a reward", kind="model")
    with pytest.raises(Waiting):
        evaluate(**settings)

    vote(settings["store"], "first", count=6)
    early = evaluate(**settings)
    (model,) = early["models"]
    assert (model["win_rate"]["count"], model["identical"]) == (
        round(40 * 6 / different),
        round(40 * 6 / different) - 6,
    )
    assert "Collect votes" in str(early["output"])

    vote(settings["store"], "first")
    assert shares(evaluate(**settings)) == shares(by_rule)
    vote(settings["store"], "second")
    vote(settings["store"], "third", contrary=True)
    assert shares(evaluate(**settings)) == pytest.approx([(1 + share) / 3 for share in shares(by_rule)])
    with Store(settings["store"]) as store:
        assert len(list(store.records())) == different
    with pytest.raises(UserError, match="holds no"):
        pipeline.convert_data(data=settings["store"], to="pairs")  # these votes are never trained on


def test_the_pairs_of_all_models_are_offered_at_once_and_blind(evaluate, base, dpo, tmp_path):
    with pytest.raises(Waiting):
        evaluate(model=[dpo, base], store=tmp_path / "votes.db", max_prompts=12)
    with Store(tmp_path / "votes.db", "write") as store:
        assert {record.item.origins[0]["model"] for record in store.records()} == {"dpo", base.name}
        desk = AnnotationSession(store)
        screen = desk.handle({"action": "next", "name": "first"})
        while item := screen["item"]:
            assert not re.search(f"dpo|sft|{base.name}", json.dumps(item))
            ranks = [1 if re.search(r'"yes', json.dumps(response)) else 2 for response in item["responses"]]
            answer = {"key": "once", "seconds": 1, "ranks": ranks}
            screen = desk.handle({"action": "submit", "name": "first", "item": item["ticket"], "answer": answer})
        assert {tuple(record.judgments[0].shown) for record in store.records()} == {(0, 1), (1, 0)}
    voted, ruled = (
        evaluate(model=[dpo, base], max_prompts=12, **judge)["samples"]
        for judge in ({"store": tmp_path / "votes.db"}, {"judge": tiny.says_yes})
    )
    assert [row["shares"] for row in voted] == [row["shares"] for row in ruled]


def test_a_key_in_the_endpoint_is_sent_and_never_shown(evaluate, server, capfd):
    settings = server.settings | {"endpoint": server.settings["endpoint"] + "?api-key=hunter2"}
    server.answer = lambda _: (401, {"error": "hunter2 is no key"})
    with pytest.raises(UserError, match=r"api-key=\*\*\* failed.*\*\*\* is no key"):
        evaluate(**settings)
    server.answer = prefers_yes
    written = evaluate(**settings)["output"].path.iterdir()
    assert {request["path"] for request in server.requests} == {"/v1/chat/completions?api-key=hunter2"}
    assert "hunter2" not in "".join([*capfd.readouterr(), *(path.read_text() for path in written)])


def test_a_veto_loses(evaluate, by_rule):
    report = evaluate(judge=lambda completions: [0 if good else -math.inf for good in tiny.says_yes(completions)])
    assert shares(report) == shares(by_rule)
