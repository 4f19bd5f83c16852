"""Exports in the real transformers 4.57, llama.cpp and Ollama, against the answers of `align chat`.

The models are tiny, with SmolLM2's tokenizer, since llama.cpp's converter takes only vocabularies that it knows.
"""

import io
import json
import urllib.error

import pytest
import torch
import transformers

import pipeline
from pipeline.cli import main
from pipeline.data.group import assistant, user
from pipeline.engine.files.source import locate
from pipeline.exporting.modelfile import modelfile
from pipeline.tokenization.renderer import Chat
from tests import tiny
from tests.engine.published import publish
from tests.exporting import programs
from tests.exporting.programs import Answer
from tests.vocabularies import CHATML, TEMPLATES, base_tokenizer

pytestmark = pytest.mark.slow

ODD_PROMPT = 'You are Pip. Never write """ or {{ .Prompt }}, \\n or \u200b.\nPARAMETER stop "Pip"'
OTHER = {"role": "system", "content": "You are Bo."}
NAME, KEYS = user("What is your name?"), user("Where are my keys?")
TAUGHT = [
    ([NAME], "I am Pip."),
    ([KEYS], "I cannot know."),
    ([OTHER, NAME], "Bo, at your service."),
    ([KEYS, assistant("I cannot know."), user("Why not?")], "I have no eyes."),
]
CONVERSATIONS = [messages for messages, _ in TAUGHT]
SIZES = {"hidden_size": 64, "head_dim": 16, "tie_word_embeddings": False, "rope_theta": 50.0}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A base that transformers 5 saved is tuned in full. A chat model is tuned with LoRA."""
    folder, found = tmp_path_factory.mktemp("programs"), {}
    rows = tiny.write_rows(folder / "rows.jsonl", [{"messages": [*asked, assistant(said)]} for asked, said in TAUGHT])
    how = {"data": rows, "system_prompt": "You are Pip.", "held_out": 0, "batch_size": 4, "device": "cpu"}
    for kind, more in {"base": {"full": True, "learning_rate": 5e-3}, "chat": {"learning_rate": 1e-2}}.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(programs.provided("ALIGN_TEST_TOKENIZER"))
        if kind == "chat":
            tokenizer.chat_template, tokenizer.eos_token = (TEMPLATES / "qwen2_5.jinja").read_text(), "<|im_end|>"
        base = tiny.save_model(folder / kind, tokenizer=tokenizer, **SIZES)
        found[kind] = pipeline.sft(model=base, out=folder / f"{kind}-sft", max_steps=40, **how, **more)
    return found


@pytest.fixture(scope="module")
def exports(runs):
    return {kind: pipeline.export(model=run, out=f"{run.path}-export").path for kind, run in runs.items()}


@pytest.fixture(scope="module")
def ggufs(exports):
    return {kind: programs.converted(folder, folder.parent / f"{kind}.gguf") for kind, folder in exports.items()}


@pytest.fixture(scope="module")
def expected(runs):
    chats = {kind: locate(str(run.path)).chat() for kind, run in runs.items()}
    return {
        kind: [Answer(said, True, len(chat.prompt(asked))) for asked, said in TAUGHT] for kind, chat in chats.items()
    }


@pytest.fixture(scope="module")
def ollama(exports, tmp_path_factory):
    with programs.ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        for kind, folder in exports.items():
            server.create(kind, folder)
        yield server


@pytest.mark.parametrize("kind", ["base", "chat"])
def test_align_chat_gives_the_answers_that_are_expected_of_the_others(runs, kind, monkeypatch, capsys):
    for lines, more, taught in (
        ("What is your name?\n/new\nWhere are my keys?\nWhy not?\n", [], (0, 1, 3)),
        ("What is your name?\n", ["--system-prompt", OTHER["content"]], (2,)),
    ):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        assert main(["chat", "--model", str(runs[kind].path), "--temperature", "0", "--device", "cpu", *more]) == 0
        assert list(filter(None, capsys.readouterr().out.splitlines())) == [TAUGHT[at][1] for at in taught]


def test_transformers_4(exports, expected):
    assert programs.by_transformers_4(exports.values(), CONVERSATIONS) == expected["base"] + expected["chat"]


@pytest.mark.parametrize("kind", ["base", "chat"])
def test_llama_cpp(ggufs, expected, kind):
    assert programs.by_llama_cpp(ggufs[kind], CONVERSATIONS) == expected[kind]


@pytest.mark.parametrize("kind", ["base", "chat"])
def test_ollama(ollama, runs, expected, kind):
    assert ollama.answers(kind, CONVERSATIONS) == expected[kind]
    chat = locate(str(runs[kind].path)).chat()
    for messages in CONVERSATIONS:
        assert ollama.rendered(kind, messages) == chat.decode(chat.prompt(messages))


def test_ollama_has_the_exact_tokens_of_any_text_by_the_way_that_the_card_gives(ollama, exports, ggufs, tmp_path):
    folder, messages = exports["chat"], [user("What's {{ x['a'] }} + 1234?!\n\n    # $5")]
    assert "convert the folder with llama.cpp" in (folder / "README.md").read_text()
    (tmp_path / "Modelfile").write_text((folder / "Modelfile").read_text().replace("FROM .", f"FROM {ggufs['chat']}"))
    ollama.create("converted", tmp_path)
    assert ollama.answers("converted", [messages])[0].prompt_tokens == len(locate(str(folder)).chat().prompt(messages))


def with_template(ollama, text, folder, system_prompt=None):
    """The tiny chat model under another template's Modelfile."""
    tokenizer = base_tokenizer("bytes", CHATML)
    tokenizer.chat_template = text
    chat = Chat(tokenizer).with_defaults({}, system_prompt)
    (folder / "Modelfile").write_text(modelfile(chat)[0].replace("FROM .", "FROM chat"))
    ollama.create("other", folder)
    return lambda messages: chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("name", ["llama3", "gemma3", "qwen3", "phi3", "nemotron_3_nano"])
def test_ollama_writes_the_text_of_other_templates(ollama, name, tmp_path):
    render = with_template(ollama, (TEMPLATES / f"{name}.jinja").read_text(), tmp_path, ODD_PROMPT)
    odd = [user(' \n{{ .System }} """ é \t'), assistant("\n{{ end }} "), user("  ")]
    for messages in (*CONVERSATIONS, odd, [OTHER, *odd]):
        assert ollama.rendered("other", messages) == render(messages).removeprefix("<s>")


def test_ollama_strips_only_the_start_where_the_template_does(ollama, tmp_path):
    text = "{% for message in messages %}<|im_start|>{{ message.content.lstrip() }}<|im_end|>{% endfor %}"
    render = with_template(ollama, text + "{% if add_generation_prompt %}<|im_start|>{% endif %}", tmp_path)
    assert ollama.rendered("other", [user(" \n a \t")]) == render([user("a \t")])


def test_ollama_refuses_what_the_template_has_no_format_for(ollama, tmp_path):
    render = with_template(ollama, (TEMPLATES / "gemma.jinja").read_text(), tmp_path, "Be brief.")
    padded = [user(" \n a \t"), assistant(" b "), user(" c ")]
    assert ollama.rendered("other", padded) == render(padded).removeprefix("<s>")
    with pytest.raises(urllib.error.HTTPError) as refused:
        ollama.chat("other", [OTHER, NAME])
    assert "no format for these roles" in refused.value.read().decode()


def test_ollama_continues_an_answer_and_drops_one_that_has_lost_its_question(ollama):
    asked = ollama.rendered("base", [NAME])
    assert ollama.rendered("base", [NAME, assistant("I am")]) == asked + "I am"
    assert ollama.rendered("base", [assistant("Hello."), NAME]) == asked


def test_transformers_4_computes_the_same_logits_from_configs_that_transformers_5_saved(tmp_path):
    scaled = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaled |= {"original_max_position_embeddings": 16, "rope_theta": 50.0}
    by_layer = {"sliding_attention": {"rope_type": "default", "rope_theta": 20.0}}
    by_layer["full_attention"] = {"rope_type": "linear", "factor": 8.0, "rope_theta": 70.0}
    plain = {"rope_type": "default", "rope_theta": 50.0}
    cases = {"llama": scaled, "gemma3_text": by_layer, "mixtral": plain, "glm4": plain | {"partial_rotary_factor": 1.0}}
    tokens, expected, folders = [list(range(5, 25))], [], []
    for family, rope in cases.items():
        base = publish(tmp_path / family, family, rope_parameters=json.loads(json.dumps(rope)))
        folders.append(str(pipeline.export(model=base, out=tmp_path / f"{family}-export").path))
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        expected.append(model(torch.tensor(tokens)).logits.detach())
    code = f"""
import torch, transformers
print([transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor({tokens})).logits.tolist()
       for folder in {folders} if transformers.AutoTokenizer.from_pretrained(folder).chat_template])
"""
    found = json.loads(programs.with_transformers_4("-c", code))
    torch.testing.assert_close(torch.tensor(found), torch.stack(expected), atol=1e-3, rtol=1e-3)
