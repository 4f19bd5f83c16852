"""The files beside a model's weights: its base's own, changed only where training changed the model.

transformers 5 would write them anew in a form that transformers 4, llama.cpp and Ollama misread.
"""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from pipeline import internals
from pipeline.engine import structure
from pipeline.engine.files.source import Files, ModelSource
from pipeline.tokenization.renderer import Chat
from pipeline.tokenization.system_prompt import split_system_prompt
from pipeline.tokenization.template_kwargs import literal, split_defaults

Json = dict[str, Any]

# Files are copied by name, since a local folder may also hold logs and training data.
LICENCE_FILES = (
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "LICENCE", "LICENSE-MODEL", "MODEL_LICENSE"),
    *("NOTICE", "NOTICE.txt", "NOTICE.md", "USE_POLICY.md", "USAGE_POLICY"),
)
VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "added_tokens.json"),
)
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
LOCAL_SETTING = re.compile(r"_?name_or_path|.*_file|is_local|local_files_only|cache_dir|token|use_auth_token")
# Families in which transformers 4 has a rotation for each kind of layer, and its name for the sliding layers' base.
SLIDING_BASE = {"gemma3_text": "rope_local_base_freq", "gemma3n_text": "rope_local_base_freq", "olmo3": "rope_theta"}


def read_settings(files: Files, name: str) -> Json:
    """Without what transformers notes of the machine that saved them."""

    def portable(settings: Json) -> Json:
        return {name: value for name, value in settings.items() if not LOCAL_SETTING.fullmatch(name)}

    path = files.find(name)
    return json.loads(path.read_bytes(), object_hook=portable) if path else {}


def write_settings(path: Path, settings: Json) -> None:
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def copy_licence(files: Files, folder: Path) -> None:
    """Loading a model fetches none of these files, and the Hub may be out of reach. That must not lose a result."""
    for name in LICENCE_FILES:
        if path := files.find_if_reachable(name):
            shutil.copyfile(path, folder / name)


def copy_code(files: Files, settings: Json, folder: Path) -> None:
    """The modules that a model with code of its own names, and those that they import."""
    pending = re.findall(r'"(\w+)\.\w+"', json.dumps(settings.get("auto_map", {})))
    while pending:
        name = f"{pending.pop()}.py"
        if not (folder / name).exists() and (path := files.find(name)):
            shutil.copyfile(path, folder / name)
            pending += internals.relative_imports(path)


def sections(config: Json) -> Iterator[Json]:
    """A config, and those of the model's parts."""
    yield config
    for name, value in list(config.items()):
        if name.endswith("_config") and isinstance(value, dict):
            yield from sections(value)


def former_rope_settings(section: Json) -> Json:
    """transformers 4 passes over `rope_parameters`, and would silently rotate by its defaults."""
    rope, family = dict(section.get("rope_parameters") or {}), section.get("model_type", "")
    former = {}
    if family in SLIDING_BASE and "sliding_attention" in rope:
        former[SLIDING_BASE[family]] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope["full_attention"])
    if "rope_theta" not in rope:
        return {}
    base, share = ("rotary_emb_base", "rotary_pct") if family == "gpt_neox" else ("rope_theta", "partial_rotary_factor")
    former[base] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        former[share] = rope["partial_rotary_factor"]  # it stays, since transformers 5.17 prefers `rope_scaling`
    if rope.keys() - {"rope_type", "partial_rotary_factor"} or rope.get("rope_type", "default") != "default":
        former["rope_scaling"] = rope
    return former


def write_config(source: ModelSource, chat: Chat, model: Any, dtype: torch.dtype, folder: Path) -> None:
    """`model` gives the class, and says whether the output head is still the embedding."""
    config = read_settings(source.base, "config.json")
    text, name = config.get("text_config") or config, str(dtype).removeprefix("torch.")
    is_untied = not getattr(model.config, "tie_word_embeddings", True)
    for section in sections(config):
        section.pop("quantization_config", None)
        section |= former_rope_settings(section) | section
        section |= {key: name for key in ("dtype", "torch_dtype") if key in section}
    config.setdefault("torch_dtype", name)
    if is_untied and getattr(source.config, "tie_word_embeddings", False):
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    if (kind := type(model).__name__.removeprefix("FSDP")).endswith("ForSequenceClassification"):
        config |= {"architectures": [kind], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        config.pop("num_labels", None)
        text["pad_token_id"] = chat.pad
    elif source.form == "decoder":
        for section in (config, text):
            stops = section.get("eos_token_id", chat.end_of_turn)
            if chat.end_of_turn not in (stops if isinstance(stops, list) else [stops]):
                section["eos_token_id"] = chat.end_of_turn
    write_settings(folder / "config.json", config)
    copy_code(source.base, config, folder)


def write_generation_config(source: ModelSource, chat: Chat, folder: Path) -> None:
    """With none of the base's sampling settings, since the model was trained and judged without them."""
    stops = [chat.end_of_turn, *(token for token in chat.stop_tokens if token != chat.end_of_turn)]
    start = source.generation_start()
    transformers.GenerationConfig(eos_token_id=stops, pad_token_id=chat.pad, **start).save_pretrained(folder)


def tokenizer_files(source: ModelSource, chat: Chat) -> Files:
    """The base's, unless an adapter from elsewhere has a tokenizer of its own."""
    if not source.has_adapter or not source.own.find("tokenizer_config.json"):
        return source.base
    if not source.output or not any(map(source.base.find, VOCABULARY_FILES)):
        return source.own
    same = source.load(transformers.AutoTokenizer, source.base).get_vocab() == chat.tokenizer.get_vocab()
    return source.base if same else source.own


def keeping_eos(chat: Chat) -> str:
    """The chat template, such that it writes the same text once another token is the tokenizer's EOS."""
    if "eos_token" not in chat.jinja.variables:
        return chat.template
    body = split_defaults(split_system_prompt(chat.template)[1])[1]
    return f"{chat.template.removesuffix(body)}{{% set eos_token = {literal(chat.tokenizer.eos_token)} %}}\n{body}"


def bos_settings(chat: Chat) -> dict[str, bool]:
    """llama.cpp and Ollama put BOS before every prompt if this says so. It must agree with the template."""
    tokenizer = chat.tokenizer
    if chat.has_two_parts or tokenizer("a")["input_ids"][0] != tokenizer.bos_token_id:
        return {}
    return {"add_bos_token": chat.jinja.opening.startswith(tokenizer.bos_token)}


def write_tokenizer(source: ModelSource, chat: Chat, folder: Path, for_serving: bool) -> None:
    """`for_serving` makes EOS the token that ends a turn, which is the only one that many servers stop at."""
    files = tokenizer_files(source, chat)
    tokenizer, template = chat.tokenizer, chat.template
    for name in (*VOCABULARY_FILES, *map(str, tokenizer.vocab_files_names.values())):
        if path := files.find(name):
            shutil.copyfile(path, folder / name)
    if not (folder / "tokenizer.json").exists():
        (folder / "tokenizer.json").write_text(chat.backend.to_str(), encoding="utf-8")
    tokens = {"eos_token": tokenizer.eos_token, "pad_token": tokenizer.pad_token}
    if for_serving and chat.end_of_turn != tokenizer.eos_token_id:
        tokens["eos_token"], template = chat.backend.id_to_token(chat.end_of_turn), keeping_eos(chat)
    config = read_settings(files, "tokenizer_config.json") | tokens | {"chat_template": template}
    if for_serving:
        config |= bos_settings(chat)
    # transformers 4 fails on these two spellings of transformers 5, which reads the former ones too.
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    write_settings(folder / "tokenizer_config.json", config)
    if special := read_settings(files, "special_tokens_map.json"):
        write_settings(folder / "special_tokens_map.json", special | tokens)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    copy_code(files, config, folder)


def copy_processor(source: ModelSource, folder: Path) -> None:
    """What prepares images and sound for a tower. Loading it would need libraries that text does not."""
    for name in PROCESSOR_FILES if structure.has_tower(source.config) else ():
        for files in (source.own, source.base):
            if settings := read_settings(files, name):
                settings.pop("chat_template", None)  # it would win over the one that was trained with
                write_settings(folder / name, settings)
                copy_code(files, settings, folder)
                break
