"""`align chat`, from a pipe and on a terminal, against PEFT's `generate`."""

import io
import os
import pty
import re
import select
import subprocess
import sys

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from pipeline.cli import main
from pipeline.commands.chat import lines
from pipeline.console import visible
from tests import tiny

GREEDY = ["--temperature", "0", "--max-new-tokens", "6", "--device", "cpu"]


@pytest.fixture
def talk(monkeypatch, capsys):
    def run(models, typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in typed)))
        capsys.readouterr()
        assert main(["chat", "--model", *map(os.fspath, models), *GREEDY, *flags]) == 0
        return capsys.readouterr()

    return run


def conversation(folder, questions, system=None, remembered=100):
    loader = AutoPeftModelForCausalLM if hasattr(folder, "manifest") else AutoModelForCausalLM
    model, tokenizer = loader.from_pretrained(os.fspath(folder)), AutoTokenizer.from_pretrained(os.fspath(folder))
    config = GenerationConfig(max_new_tokens=6, eos_token_id=tokenizer.eos_token_id)
    opening, messages = [{"role": "system", "content": system}] * bool(system), []
    for question in questions:
        messages.append({"role": "user", "content": question})
        shown = opening + messages[-2 * remembered - 1 :]
        inputs = tokenizer.apply_chat_template(shown, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, generation_config=config)[0, inputs["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(tokens).removesuffix("<|im_end|>").strip()})
    return [visible(message["content"]) for message in messages[1::2]]


def test_a_conversation_is_remembered_until_it_starts_anew(talk, base):
    first, second = conversation(base, ["hello", "hello"], "Be brief.")
    assert first != second
    printed = talk([base], ["hello", "", "hello", "/new", "hello"], "--system-prompt", "Be brief.")
    assert printed.out == f"{first}\n{second}\n{first}\n"
    assert "Cut off" in printed.err


def test_two_models_each_keep_their_own_history(talk, base, dpo):
    questions = tiny.questions(2)
    turns = zip(conversation(base, questions), conversation(dpo, questions), strict=True)
    assert talk([base, dpo], questions).out == "".join(f"{base}: {a}\n{dpo.path}: {b}\n" for a, b in turns)


def test_old_turns_make_room_and_a_message_too_long_is_refused(talk, tmp_path):
    short = tiny.save_model(tmp_path, max_position_embeddings=150)
    questions = [f"{number}{'#' * 35}" for number in range(3)]
    printed = talk([short], [questions[0], "#" * 200, *questions[1:]])
    assert printed.out == "".join(f"{text}\n" for text in conversation(short, questions, remembered=1))
    assert "not sent" in printed.err


def test_text_is_streamed_whole_characters_at_a_time_and_cannot_drive_the_terminal(capsys):
    seen = []
    with lines(["m"]) as show:
        for so_far in ("a", "a\ufffd", "aé", "aé\x1b[2J", "aé\x1b[2J\ufffd"):
            show(0, so_far)
            seen.append(capsys.readouterr().out)
    assert [*seen, capsys.readouterr().out] == ["a", "", "é", "\\x1b[2J", "", "\ufffd\n"]


def test_a_reward_model_cannot_chat(reward, capsys):
    assert main(["chat", "--model", str(reward.path)]) == 1
    assert "needs a model that writes text" in capsys.readouterr().err


@pytest.mark.slow
def test_two_models_stand_side_by_side_on_a_terminal(sft, dpo):
    question = next(each for each in tiny.questions(8) if conversation(sft, [each]) == ["no"])
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "pipeline", "chat", "--model", sft.path, dpo.path, *GREEDY]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}

    def until_prompt():
        screen = b""
        while not screen.endswith(b"> "):
            assert select.select([ours], [], [], 300)[0], screen
            screen += os.read(ours, 4096)
        return re.sub(r"\x1b\[[?\d;]*\w", "", screen.decode())

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        try:
            until_prompt()
            os.write(ours, f"{question}\n".encode())
            screen = until_prompt()
            os.write(ours, b"\x04")
            assert process.wait(300) == 0
        finally:
            process.kill()
            os.close(ours)
    assert re.search(r"/sft +┃ .*/dpo", screen)
    assert re.search(r"│ no +│ yes +│", screen)
