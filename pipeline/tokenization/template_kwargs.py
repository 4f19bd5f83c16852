"""`chat_template_kwargs`: a row's own, and a run's, which are written into the template as its defaults."""

import json
import math
import re
from difflib import get_close_matches
from typing import Any

from pipeline.data.group import Unusable
from pipeline.data.stats import TEMPLATE
from pipeline.errors import UserError, suggest
from pipeline.tokenization.chat_template import ChatTemplate

# One line each, at the top of the template. Jinja drops the line break after a block.
DEFAULT = "{{% if {name} is not defined %}}{{% set {name} = {value} %}}{{% endif %}}{{# chat_template_kwargs #}}\n"
DEFAULT_LINE = re.compile(r"\{% if (\w+) is not defined %\}[^\n]*\{# chat_template_kwargs #\}\n")
RENDERERS_OWN = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize")


def settable(template: ChatTemplate) -> list[str]:
    special_tokens = template.tokenizer.SPECIAL_TOKENS_ATTRIBUTES
    return sorted(template.variables - {*RENDERERS_OWN, *special_tokens})


def for_row(template: ChatTemplate, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that the template reads. The rest may be meant for another model, as one file serves many."""
    known = settable(template)
    for name in kwargs:
        if name not in known and (meant := get_close_matches(name, known, n=1, cutoff=0.9)):
            raise Unusable(f"{TEMPLATE} reads '{meant[0]}', and the row's chat_template_kwargs have '{name}'")
    return {name: value for name, value in kwargs.items() if name in known and value is not None}


def literal(value: Any) -> str:
    """A JSON value in Jinja's spelling."""
    if value is None:
        return "none"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value, ensure_ascii=False)
    raise UserError(f"--chat-template-kwargs holds {value!r}, which is not a JSON value. Write it in quotes.")


def split_defaults(text: str) -> tuple[dict[str, str], str]:
    """The lines that set defaults, by name, and the template as it was without them."""
    lines = {}
    while line := DEFAULT_LINE.match(text):
        lines[line[1]], text = line[0], text[line.end() :]
    return lines, text


def with_defaults(template: ChatTemplate, kwargs: dict[str, Any]) -> str:
    """The template's text with these defaults. Those of an earlier stage stay, unless they are given anew."""
    known = [name for name in settable(template) if name != "documents"]  # transformers always passes that one
    for name in kwargs:
        if name not in known:
            remedy = suggest(name, known) if known else "It reads none, so leave --chat-template-kwargs out."
            raise UserError(f"The chat template takes no '{name}' from --chat-template-kwargs. {remedy}")
    lines, text = split_defaults(template.text)
    lines |= {name: DEFAULT.format(name=name, value=literal(value)) for name, value in kwargs.items()}
    return "".join(lines[name] for name in sorted(lines)) + text
