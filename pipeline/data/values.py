"""Cells as people write them, turned into text, numbers, lists and messages."""

import ast
import json
import math
import re
from typing import Any, Self

from pipeline.data import limits
from pipeline.data.group import Malformed, Message, Unusable

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
}
KEPT_FIELDS = ("reasoning_content", "thinking", "name", "tool_call_id", "weight")
SERIALISED_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
SURROGATE = re.compile("[\ud800-\udfff]")


class Typed(float):
    """A number from a JSON file that remembers its spelling, so that `1.50` stays `1.50` as text."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        value = super().__new__(cls, spelling)
        value.spelling = str(spelling)
        return value


def show(value: object) -> str:
    shown = repr(value)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."


def blank(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def text(value: Any) -> str:
    if isinstance(value, str):
        if SURROGATE.search(value):
            raise Unusable("broken Unicode")
        return value
    if blank(value):
        return ""
    if isinstance(value, Typed):
        return value.spelling
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, list | dict | bytes):
        raise Malformed(f"expected text, found {show(value)}")
    return str(value)


def numeric(value: Any) -> float | None:
    if blank(value) or (isinstance(value, str) and value.strip().upper() in ("N/A", "NA")):
        return None
    try:
        if math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise Malformed(f"expected a number such as 2 or 0.5, found {show(value)}")


def truth(value: Any) -> bool:
    word = text(value).strip().lower()
    if word not in ("true", "yes", "1", "1.0", "false", "no", "0", "0.0", ""):
        raise Malformed(f"expected true or false, found {show(value)}")
    return word in ("true", "yes", "1", "1.0")


def structure(value: Any) -> Any:
    """A list or object, which a spreadsheet holds as JSON text and pandas writes as Python text."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise Malformed(f"expected JSON, found {show(value)}")


def items(value: Any) -> list[Any]:
    parsed = [] if blank(value) else structure(value)
    if not isinstance(parsed, list):
        raise Malformed(f"expected a list, found {show(value)}")
    return parsed


def record(value: Any) -> dict[str, Any]:
    parsed = structure(value)
    if not isinstance(parsed, dict):
        raise Malformed(f"expected an object, found {show(value)}")
    return parsed


def holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(SERIALISED_MESSAGES.match(value))
    return isinstance(value, list | dict) and bool(value)


def messages(value: Any) -> list[Message]:
    """A conversation in OpenAI's or ShareGPT's spelling, in the form that chat templates read."""
    parsed = [] if blank(value) else structure(value)
    turns = [parsed] if isinstance(parsed, dict) else items(parsed)
    if len(turns) > limits.MESSAGES:
        raise Malformed(f"the conversation has {len(turns):,} messages, and the limit is {limits.MESSAGES:,}")
    return [message(turn) for turn in turns]


def message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise Malformed(f"expected a message with a role and content, found {show(turn)}")
    fields = {str(name).strip().lower(): value for name, value in turn.items() if value is not None}
    speaker = text(fields.get("role", fields.get("from"))).strip().lower()
    if speaker not in ROLES:
        raise Malformed(f"a message has the role {show(speaker)}. Use system, user, assistant or tool")
    result: Message = {"role": ROLES[speaker], "content": content(fields.get("content", fields.get("value")))}
    calls = items(fields.get("tool_calls"))
    if "function_call" in fields:
        calls = [fields["function_call"]]
    if speaker == "function_call":
        called, result["content"] = structure(result["content"]), ""
        calls = called if isinstance(called, list) else [called]
    if calls:
        result["tool_calls"] = [tool_call(record(call)) for call in calls]
    return result | {name: fields[name] for name in KEPT_FIELDS if name in fields}


def content(value: Any) -> str:
    if not isinstance(value, list):
        return text(value)
    parts = [{"text": part} if isinstance(part, str) else record(part) for part in value]
    if any(part.get("text") is None for part in parts):
        raise Unusable("content other than text")
    return "".join(text(part["text"]) for part in parts)


def tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = record(call.get("function") or call)
    if blank(function.get("name")):
        raise Malformed(f"a tool call has no name: {show(call)}")
    arguments = record(function.get("arguments") or {})
    result = {"type": "function", "function": {"name": text(function["name"]), "arguments": arguments}}
    return result | ({"id": call["id"]} if call.get("id") else {})


def tools(value: Any) -> list[dict[str, Any]] | None:
    listed = [record(tool) for tool in items(value)]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed] or None
