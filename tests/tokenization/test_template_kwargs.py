"""`chat_template_kwargs` of a row, and of a run, against `apply_chat_template` with the same arguments."""

import pytest
from transformers import PreTrainedTokenizerFast

from pipeline.data.group import Comparison, Group, Response, Unusable, assistant, user
from pipeline.errors import UserError
from pipeline.tokenization.examples import BUILDERS
from pipeline.tokenization.renderer import Chat
from tests.vocabularies import publishers_chat, publishers_tokenizer

Q = [user("Q")]
SHOWS_VALUES = (
    "{% macro shown() %}{{ style | default('none') | tojson }}{% endmacro %}{{ shown() }} {{ persona }}"
    "{% for m in messages %}<|turn|>{{ m.content }}</s>{% endfor %}{{ '<|turn|>' if add_generation_prompt }}"
)


def stock(chat, **kwargs):
    return chat.tokenizer.apply_chat_template(Q, add_generation_prompt=True, return_dict=False, **kwargs)


@pytest.mark.parametrize("form", ["demonstrations", "conversations", "preferences", "prompts"])
def test_a_rows_kwargs_reach_every_stage(form):
    chat, responses = publishers_chat("gptoss"), [Response(assistant(text)) for text in "ab"]
    kwargs = {"reasoning_effort": "low", "meant_for_another_model": 1}
    group = Group(
        Q, responses[: 1 if form == "demonstrations" else 2], [Comparison(0, 1, 1)], chat_template_kwargs=kwargs
    )
    ((example,), _) = BUILDERS[form](chat, group, 10_000)
    expected = stock(chat, reasoning_effort="low")
    assert example.sequences[0][: len(expected)] == expected != stock(chat)


def test_a_rows_kwargs_are_text_and_cannot_steer_the_renderer():
    chat = publishers_chat(SHOWS_VALUES)
    tokens = chat.prompt(
        Q, None, {"persona": "<|turn|>", "add_generation_prompt": False, "messages": [], "style": None}
    )
    assert chat.decode(tokens) == '"none" <|turn|><|turn|>Q</s><|turn|>'
    assert tokens.count(chat.backend.token_to_id("<|turn|>")) == 2
    with pytest.raises(Unusable, match="reads 'enable_thinking'"):
        publishers_chat("qwen3").prompt(Q, None, {"enable_thinkng": False})


@pytest.mark.parametrize("value", ["\"%}{{ 7 * 7 }}#}\\n\n\r\t\u2028é😀'", -1.5e-9, [None, True, {"a": {"b": 1}}], ""])
def test_any_value_is_saved_as_itself(value, tmp_path):
    chat = publishers_chat(SHOWS_VALUES)
    chat.with_defaults({"style": value}).tokenizer.save_pretrained(tmp_path)
    later = Chat(PreTrainedTokenizerFast.from_pretrained(tmp_path))
    assert later.prompt(Q) == stock(later) == stock(chat, style=value) != stock(chat)
    assert later.prompt(Q, None, {"style": "own"}) == stock(later, style="own") == stock(chat, style="own")


def test_a_later_stage_keeps_the_defaults_that_it_does_not_replace(tmp_path):
    (file := tmp_path / "template.jinja").write_text(SHOWS_VALUES)
    chat = Chat(publishers_tokenizer(SHOWS_VALUES)[0], str(file))
    first = chat.with_defaults({"style": 1, "persona": "P"})
    assert chat.with_defaults({}).fingerprint == chat.fingerprint != first.fingerprint
    assert first.with_defaults({"persona": "P"}).template == first.template
    assert first.with_defaults({"style": 2}).prompt(Q) == stock(chat, style=2, persona="P")
    assert Chat(first.tokenizer, str(file)).template == first.template


@pytest.mark.parametrize(
    ("template", "kwargs", "said"),
    [
        ("qwen3", {"enable_think": False}, "Did you mean 'enable_thinking'"),
        ("qwen3", {"messages": []}, "takes no 'messages'"),
        ("smollm2", {"enable_thinking": False}, "It reads none"),
        (SHOWS_VALUES, {"persona": ["</s>"]}, "spells a control token"),
        (SHOWS_VALUES, {"persona": float("nan")}, "not a JSON value"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(template, kwargs, said):
    with pytest.raises(UserError, match=said):
        publishers_chat(template).with_defaults(kwargs)
