"""Small tokenizers of the kinds that real models have, under the chat templates that TRL ships."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from pipeline.tokenization.renderer import Chat

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
TEXT = ["user assistant system model Hello there, the answer is yes.\n\nWhat is the question?\n\n\n  so: hello"] * 4
WORDS = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")  # as Llama 3
KINDS = ("bytes", "pieces", "legacy pieces")


class Family(NamedTuple):
    template: str
    special: tuple[str, ...]
    eos: str
    stop: str
    ordinary: tuple[str, ...] = ()  # added tokens that are not marked as special


CHATML = ("<|im_start|>", "<|im_end|>")
FAMILIES = {
    "chatml": Family("smollm2", CHATML, "<|im_end|>", "<|im_end|>"),
    "llama3": Family("llama3", ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"), "</s>", "<|eot_id|>"),
    "gemma": Family("gemma", ("<end_of_turn>",), "</s>", "<end_of_turn>", ("<start_of_turn>",)),
    "phi": Family("phi3", ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"), "</s>", "<|end|>"),
    "qwen3": Family("qwen3", CHATML, "<|im_end|>", "<|im_end|>", ("<think>", "</think>", "<tool_call>")),
}


@cache
def trained(kind: str) -> str:
    """Byte-level BPE, or SentencePiece-style BPE that puts a space before the text (legacy: before every part)."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        steps = [pre_tokenizers.Split(WORDS, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tokenizer.train_from_iterator(TEXT, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
        return tokenizer.to_str()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator(TEXT, trainers.BpeTrainer(show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(map(tuple, model["merges"])), byte_fallback=True))
    if kind == "pieces":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer.to_str()


def base_tokenizer(kind="bytes", special=(), ordinary=(), eos="</s>", rstrip=False) -> PreTrainedTokenizerFast:
    """It pads with EOS and puts BOS before plain text, as many do."""
    backend = Tokenizer.from_str(trained(kind))
    backend.add_special_tokens(["<s>", "</s>", "<unused>"])
    backend.add_special_tokens([AddedToken(token, rstrip=rstrip, normalized=False) for token in special])
    backend.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    names = {"bos_token": "<s>", "eos_token": eos, "pad_token": eos}
    return PreTrainedTokenizerFast(tokenizer_object=backend, add_bos_token=True, **names)


def chat_tokenizer(name="chatml", kind="bytes") -> PreTrainedTokenizerFast:
    family = FAMILIES[name]
    tokenizer = base_tokenizer(kind, family.special, family.ordinary, family.eos, rstrip=name == "phi")
    tokenizer.chat_template = (TEMPLATES / f"{family.template}.jinja").read_text()
    return tokenizer


TAG = re.compile(r"""<\|"\|>|</?[|｜]?[\w▁]+[|｜]?>|\[/?[A-Z_]{4,}\]""")
ORDINARY = ("think>", "tool_call>", "tool_response>", "arg_key>", "arg_value>", "function>", "parameter>")
# What the publishers' generation configs name beside EOS, by a token that only their templates hold.
STOPS = {
    "<|observation|>": ("<|user|>", "<|observation|>"),
    "<|return|>": ("<|return|>", "<|call|>"),
    "<turn|>": ("<turn|>", "<|tool_response>"),
    "<|END_OF_TURN_TOKEN|>": ("<|END_OF_TURN_TOKEN|>",),
    "<|content_model_end_sampling|>": ("<|content_model_end_sampling|>",),
}


def publishers_tokenizer(template: str, kind="bytes") -> tuple[PreTrainedTokenizerFast, list[int]]:
    """A tokenizer with a token for each tag of a template, given by its name in TRL or as text; and its stop tokens."""
    text = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text()
    tags = sorted({*TAG.findall(text)} - {"<s>", "</s>"})
    ordinary = [tag for tag in tags if tag.lstrip("</") in ORDINARY]
    tokenizer = base_tokenizer(kind, [tag for tag in tags if tag not in ordinary], ordinary)
    tokenizer.chat_template = text
    return tokenizer, tokenizer.convert_tokens_to_ids([stop for tag in tags for stop in STOPS.get(tag, ())])


@cache
def publishers_chat(template: str, kind="bytes") -> Chat:
    tokenizer, stops = publishers_tokenizer(template, kind)
    return Chat(tokenizer, stop_tokens=stops)


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def message(answer="", reasoning=None, *calls):
    parts = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": answer} | {name: part for name, part in parts.items() if part}


def tool(name):
    kinds = {"city": "string", "days": "integer"}
    parameters = {
        "type": "object",
        "properties": {key: {"type": kind, "description": key} for key, kind in kinds.items()},
    }
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


TOOLS = [tool("weather"), tool("clock")]
