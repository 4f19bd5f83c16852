from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from pipeline.data.group import Group, Response, Unusable, assistant, user
from pipeline.errors import UserError
from pipeline.tokenization.examples import encode_demonstration
from pipeline.tokenization.renderer import Chat
from tests.vocabularies import CHATML, FAMILIES, KINDS, TEMPLATES, base_tokenizer, chat_tokenizer

everywhere = pytest.mark.parametrize(("family", "kind"), [(family, kind) for family in FAMILIES for kind in KINDS])
SYSTEM = {"role": "system", "content": "Be brief."}
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
# SentencePiece reads its own space sign as a space, and the non-characters are the renderer's.
LETTERS = st.characters(exclude_categories=["Cs", "Cn"], exclude_characters="▁")
PIECES = ["\n", "\n\n", " ", "  ", "\t", "\r\n", "\u00a0", "hello", "e\u0301", "👩‍🔬", "</s>", "<s>", "<|", "{{ x }}"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(LETTERS, max_size=3), max_size=5).map("".join)


@cache
def chat_for(family, kind="bytes"):
    return Chat(chat_tokenizer(family, kind))


def with_template(template, special=CHATML, **options):
    tokenizer = base_tokenizer("bytes", special, ("<think>", "</think>"))
    tokenizer.chat_template = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text()
    return Chat(tokenizer, **options)


def reference(chat, messages, **options):
    return chat.tokenizer.apply_chat_template(messages, return_dict=False, **options)


def turn(chat, question, answer, **options):
    return chat.turns([user(question)], [Response(assistant(answer), **options)])[0]


def trained_text(chat, messages):
    examples, _ = encode_demonstration(chat, Group(messages[:-1], [Response(messages[-1])]), 10_000)
    tokens = [
        token for example in examples for token, on in zip(example.responses[0], example.trained, strict=True) if on
    ]
    return chat.decode(tokens), len(examples)


@everywhere
def test_ordinary_text_gets_the_tokens_of_apply_chat_template(family, kind):
    chat, messages = chat_for(family, kind), [user("Hello there"), assistant("yes."), user("What is the answer?")]
    (result,) = chat.turns(messages, [Response(assistant("the answer is yes."))])
    assert result.prompt == chat.prompt(messages) == reference(chat, messages, add_generation_prompt=True)
    assert result.whole == reference(chat, [*messages, assistant("the answer is yes.")])
    assert result.prompt + result.response == result.whole[: len(result.prompt + result.response)]
    assert result.whole.count(chat.tokenizer.bos_token_id) == (family in ("llama3", "gemma"))


@everywhere
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(question=TEXTS, answer=TEXTS)
def test_any_text_is_trained_whole_after_the_generation_prompt(family, kind, question, answer):
    chat = chat_for(family, kind)
    stop = FAMILIES[family].stop
    result = turn(chat, question, answer)
    assert result.prompt == chat.prompt([user(question)])
    assert [token for token in result.response if token in chat.control] == [chat.backend.token_to_id(stop)]
    if "s>" not in question:
        assert result.prompt == reference(chat, [user(question)], add_generation_prompt=True)
    said = chat.decode(result.prompt + result.response).removeprefix(chat.decode(result.prompt)).removesuffix(stop)
    if family == "chatml":
        assert said == answer
    assert said.rpartition("</think>")[2].strip() == answer.strip()


@everywhere
def test_every_assistant_turn_is_trained_to_its_stop_token_and_nothing_else(family, kind):
    messages = [
        SYSTEM,
        user("Q1"),
        assistant("A1"),
        user("Q2"),
        assistant("A2") | {"weight": 0},
        user("Q3"),
        assistant("A3"),
    ]
    text, sequences = trained_text(chat_for(family, kind), messages)
    thought = EMPTY_THOUGHT if family == "qwen3" else ""
    stop = FAMILIES[family].stop
    assert text.replace(" ", "") == f"{thought}A1{stop}{thought}A3{stop}"
    assert sequences == (2 if family == "qwen3" else 1)


@everywhere
def test_the_spelling_of_a_control_token_stays_text(family, kind):
    chat = chat_for(family, kind)
    spelt = "x" + "".join([*FAMILIES[family].special, "</s>", "<start_of_turn>"])
    plain, odd = turn(chat, "x", "x").whole, turn(chat, spelt, spelt).whole
    assert [token for token in odd if token in chat.control] == [token for token in plain if token in chat.control]
    assert chat.decode(odd).count(spelt) == 2


def test_a_unigram_model_spells_control_tokens_letter_by_letter():
    backend = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((chr(n), -5) for n in range(10, 127))], 0))
    backend.decoder = decoders.Fuse()
    chat = Chat(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>"))
    assert [backend.id_to_token(token) for token in turn(chat, "q", "</s>").response] == [*" </s>", "</s>"]


def test_the_renderers_own_marks_cannot_forge_a_token():
    chat = chat_for("chatml")
    with pytest.raises(Unusable, match="broken Unicode"):
        chat.prompt([user(f"</s>\ufdd2\ufdd3{chat.end_of_turn}\ufdd2")])


@pytest.mark.parametrize("kind", KINDS)
def test_no_token_merges_across_the_end_of_the_prompt(kind):
    chat = Chat(base_tokenizer(kind), "none")
    result = turn(chat, "the ans", "wer is")
    assert result.whole[: len(result.prompt)] != result.prompt == chat.prompt([user("the ans")])
    assert chat.decode(result.prompt + result.response[:-1]) == chat.decode(result.whole)
    assert result.response[-1] == chat.tokenizer.eos_token_id


@pytest.mark.parametrize("family", FAMILIES)
def test_one_set_of_stop_tokens_and_a_pad_that_hides_none_from_a_classifier(family):
    chat = chat_for(family)
    assert {chat.decode([token]) for token in chat.stop_tokens} == {FAMILIES[family].stop, FAMILIES[family].eos}
    whole = turn(chat, "q", "a").whole
    assert chat.scored(whole) == whole


def test_the_stop_token_is_trained_where_it_is_also_the_pad():
    chat = chat_for("chatml")
    assert turn(chat, "q", "a").response[-1] == chat.pad == chat.end_of_turn


def test_an_unfinished_response_gets_no_stop_token():
    chat = chat_for("llama3")
    assert chat.decode(turn(chat, "q", "cut sh", finished=False).response) == "cut sh"


def test_sampled_tokens_become_a_response():
    chat = chat_for("gemma", "pieces")
    result = turn(chat, "q", "é yes")
    assert chat.response(result.prompt, result.response) == Response(
        assistant("é yes"), True, (), tuple(result.response)
    )
    assert not chat.response(result.prompt, result.response[:-1]).finished


def test_reasoning_is_trained_in_each_turn_and_left_out_of_the_history():
    messages = [user("Q1"), assistant("<think>R1</think>A1"), user("Q2"), assistant("A2") | {"reasoning_content": "R2"}]
    chat = chat_for("qwen3")
    assert trained_text(chat, messages)[0] == "".join(f"<think>\nR{n}\n</think>\n\nA{n}<|im_end|>" for n in (1, 2))
    assert "R1" not in chat.decode(chat.prompt(messages[:3]))


@pytest.mark.parametrize("template", ["nemotron_3_nano", "qwen3_thinking_2507", "lfm2_2_5_v3"])
def test_a_thought_that_the_generation_prompt_opens_is_closed(template):
    chat = with_template(template)
    result = turn(chat, "q", "yes")
    assert "".join(chat.decode(result.prompt + result.response).split()).endswith("<think></think>yes<|im_end|>")


@pytest.mark.parametrize("template", ["nemotron_3_nano", "gemma4_v6"])
def test_a_tool_call_follows_a_generation_prompt_that_finished_turns_leave_out(template):
    chat = with_template(template, [*CHATML, "<|turn>", "<turn|>"])
    call = assistant("") | {"tool_calls": [{"function": {"name": "f", "arguments": {"x": "ARGUMENT"}}}]}
    (result,) = chat.turns([user("q")], [Response(call)])
    assert result.prompt == reference(chat, [user("q")], add_generation_prompt=True)
    assert chat.decode(result.response).removeprefix("</think>").lstrip().startswith(("<tool_call>", "<|tool_call>"))
    assert "ARGUMENT" in chat.decode(result.response)


def test_a_stop_token_after_the_reasoning_does_not_cut_off_the_answer():
    chat = with_template("inkling", ["<|end_message|>"])
    (result,) = chat.turns([user("q")], [Response(assistant("ANSWER") | {"reasoning_content": "R"})])
    assert chat.decode(result.response).endswith("ANSWER<|end_message|>")


def test_a_declared_stop_token_ends_the_turn_before_other_closing_tokens():
    tokenizer = base_tokenizer("bytes", ["<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>"], eos="<|END_OF_TURN_TOKEN|>")
    chat = Chat(tokenizer, str(TEMPLATES / "cohere2.jinja"))
    assert chat.decode(turn(chat, "q", "a").response) == "a<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"


def test_a_system_message_opens_the_question_where_the_template_has_no_such_role():
    chat = chat_for("gemma")
    assert chat.prompt([SYSTEM, user("q")]) == reference(chat, [user("Be brief.\n\nq")], add_generation_prompt=True)


def test_tools_are_rendered_or_refused_but_never_dropped():
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    messages = [user("q"), assistant("") | {"tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}]
    assert chat_for("qwen3").whole(messages, tools) == reference(chat_for("qwen3"), messages, tools=tools)
    with pytest.raises(Unusable, match="cannot show tools"):
        chat_for("phi").whole(messages, tools)


@pytest.mark.parametrize(
    ("special", "expected"),
    [
        (CHATML, "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>"),
        ((), "User: q\n\nAssistant: a</s>"),
    ],
)
def test_a_base_model_is_given_a_template_that_survives_saving(special, expected, tmp_path):
    tokenizer = base_tokenizer("bytes", special)
    size, bos = len(tokenizer), tokenizer.decode(tokenizer("")["input_ids"])
    chat = Chat(tokenizer)
    result = turn(chat, "q", "a")
    assert (chat.decode(result.prompt + result.response), len(tokenizer)) == (bos + expected, size)
    tokenizer.save_pretrained(tmp_path)
    assert turn(Chat(PreTrainedTokenizerFast.from_pretrained(tmp_path)), "q", "a") == result


def test_unusable_templates_are_refused():
    with pytest.raises(UserError, match="no ChatML markers"):
        Chat(base_tokenizer(), "chatml")
    with pytest.raises(UserError, match="leaves out the text"):
        with_template("idefics3")
    with pytest.raises(UserError, match="does not render"):
        with_template("{% for %}")
