"""Reading tool calls in a template's own format, which is learnt from the template.

Probe calls are rendered with marks for their names, keys and values. The texts between two marks are the format's
punctuation, and a sample is read by finding a way through it from one piece of punctuation to the next.
"""

import heapq
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from pipeline.data import values
from pipeline.data.group import Malformed, Message, Unusable, assistant
from pipeline.tokenization.chat_template import MARK, Tools, tool_call
from pipeline.tokenization.messages import leading_space, trailing_space

# What can stand between punctuation. A mark ends in its call's number. `other` is a value that is not a string.
MARKS = {"answer": MARK, "name": "Zq7name", "id": "Zq7id000", "key": "Zq7key", "string": "Zq7text", "other": "739154"}
ENDINGS = {"answer": "", "key": r"\d[a-e]"}
FIND_MARK = re.compile("|".join(f"(?P<{slot}>{mark}{ENDINGS.get(slot, '[0-9]')})" for slot, mark in MARKS.items()))
WORD = re.compile(r"[\w$@.:/-]+(?: [\w.-]+)*")
LONGEST_WORD = 256
ALL_SPACE = r"(?<!\s)\s*"  # only from its start, so that a long run is not searched again from each character
RAW_TRIES = 8  # bounds the search in a sample that loops
# Each probe lists its calls, and each call the kinds of its arguments.
STRING, OTHER = "string", "other"
ONE_CALL: list[list[list[str]]] = [[[]], [[STRING]], [[OTHER]], [[STRING, OTHER, OTHER, STRING, STRING]]]
SEVERAL_CALLS: list[list[list[str]]] = [[[STRING], [OTHER], [], [STRING]]]


class Gap(NamedTuple):
    """The punctuation that leads to a slot."""

    text: str
    slot: str
    starts_call: bool


class ReadSlot(NamedTuple):
    """One slot as read, and the gap after it."""

    position: int  # where the gap ends
    gap: Gap
    slot: str
    value: Any


def loosely(text: str) -> str:
    """A pattern for the text with any white space between its words and signs, and any number for a number."""
    pieces = re.findall(r"\d+|[^\W\d]+|\S", text)
    return r"\s*".join(r"\d+" if piece.isdigit() else re.escape(piece) for piece in pieces)


def probe(calls: list[list[str]], answer: str) -> Message:
    def call(number: int, kinds: list[str]) -> dict[str, Any]:
        examples = {STRING: f"{MARKS[STRING]}{number}", OTHER: int(f"{MARKS[OTHER]}{number}")}
        arguments = {
            f"{MARKS['key']}{number}{letter}": examples[kind] for letter, kind in zip("abcde", kinds, strict=False)
        }
        return tool_call(f"{MARKS['name']}{number}", arguments, f"{MARKS['id']}{number}")

    return assistant(answer) | {"tool_calls": [call(number, kinds) for number, kinds in enumerate(calls)]}


class CallFormat:
    def __init__(self, write: Callable[[Message], str]) -> None:
        """`write` gives a message as the model would write it, between its reasoning and its stop token."""
        self.gaps: dict[str, dict[Gap, re.Pattern[str]]] = defaultdict(dict)  # by the slot that they follow
        for calls in [*ONE_CALL, *SEVERAL_CALLS]:
            for answer in ("", MARK):
                with suppress(Unusable):
                    self.learn(write(probe(calls, answer)))
        leads = {gap.slot: gap.text for gap in self.gaps["key"]}
        self.typed = leads.get(STRING) != leads.get(OTHER)  # whether "7" and 7 are written differently
        self.quote = leads.get(STRING, "").removeprefix(leads.get(OTHER, "")).strip()
        self.escapes = False
        with suppress(Unusable):
            self.escapes = "Zq\\nZq" in write(assistant("") | {"tool_calls": [tool_call("f", {"x": "Zq\nZq"})]})

    def learn(self, text: str) -> None:
        found = [(str(match.lastgroup), *match.span()) for match in FIND_MARK.finditer(text)]
        current_call = None
        for (slot, _, start), (following, end, mark_end) in pairwise([("start", 0, 0), *found, ("end", len(text), 0)]):
            call = current_call
            if following not in ("answer", "end"):
                call = text[end:mark_end].removeprefix(MARKS[following])[:1]
            gap, current_call = Gap(text[start:end], following, call != current_call), call
            # White space beside a string is the string's own, except for as much as the template writes there.
            before = {STRING: f"(?:{re.escape(leading_space(gap.text))})?", "answer": ""}.get(slot, ALL_SPACE)
            after = f"(?:{re.escape(trailing_space(gap.text))})?" if following == STRING else r"\s*"
            if "answer" in (slot, following) and not gap.text.strip():
                before = after = ""  # an answer keeps its white space, as one that continues a given start must
            if gap.text.strip() or slot == "start" or following == "end":
                ending = r"\Z" if following == "end" else ""
                self.gaps[slot][gap] = re.compile(before + loosely(gap.text) + after + ending)
            elif gap.text and slot != "answer":  # white space alone ends a word, but not an answer
                self.gaps[slot][gap] = re.compile(r"\s+")

    def read(self, text: str, tools: Tools) -> tuple[str, list[dict[str, Any]]] | None:
        """The answer and the calls, if the whole text fits the format."""
        path: list[ReadSlot] = []
        choices, tried = [self.steps(text, "start", 0)], set()
        while choices:  # depth first, since a value may itself hold what looks like punctuation
            del path[len(choices) - 1 :]
            step = next(choices[-1], None)
            if step is None:
                choices.pop()
            elif step.gap.slot == "end":
                return self.assemble([*path, step], tools)
            elif (step.position, step.gap.slot) not in tried:
                tried.add((step.position, step.gap.slot))
                path.append(step)
                choices.append(self.steps(text, step.gap.slot, step.position))
        return None

    def steps(self, text: str, slot: str, position: int) -> Iterator[ReadSlot]:
        """Each way to read a slot that starts at `position`, shortest first."""
        if slot == OTHER and self.quote and text.startswith(self.quote, position):
            return
        last = position + {"start": 0, "answer": len(text), STRING: len(text), OTHER: len(text)}.get(slot, LONGEST_WORD)

        def places(gap: Gap, pattern: re.Pattern[str]) -> Iterator[tuple[int, int, Gap]]:
            at, find = position, pattern.match if slot == "start" else pattern.search
            while at <= min(last, len(text)) and (match := find(text, at)) and match.start() <= last:
                yield match.start(), -match.end(), gap
                at = match.start() + 1

        gaps = {gap: pattern for gap, pattern in self.gaps[slot].items() if self.typed or gap.slot != OTHER}
        ends = groupby(heapq.merge(*(places(*item) for item in gaps.items())), lambda place: place[0])
        # Only text that is written as it is can hold punctuation. Any other value ends where it is first complete.
        tries = RAW_TRIES if slot == "answer" or (slot == STRING and not self.escapes) else 1
        for end, following in ends:
            try:
                value = self.value(slot, text[position:end])
            except (ValueError, SyntaxError, Malformed):
                continue
            yield from (ReadSlot(-negative_end, gap, slot, value) for _, negative_end, gap in following)
            if not (tries := tries - 1):
                return

    def value(self, slot: str, text: str) -> Any:
        """Raises if the text cannot fill the slot."""
        if slot == OTHER:
            return self.structured(text)
        if slot == STRING and self.escapes:
            return json.loads(f'"{text}"', strict=False) if self.quote != "'" else values.structure(f"'{text}'")
        if slot in ("name", "id", "key"):
            if not WORD.fullmatch(text.strip()):
                raise ValueError("not a name")
            return text.strip()
        return text

    def structured(self, text: str) -> Any:
        """A value that is not a string: as JSON or Python write it, or with bare keys and the format's own quotes."""
        try:
            value = values.structure(text)
        except Malformed:
            if len(self.quote) < 2:
                raise
            options = {"string_delims": [[self.quote, self.quote]], "unquoted_keys": True}
            layout = {"start_anchor": MARK, "fields": {"value": {"content": "json", "content_args": options}}}
            value = parse_response(text, layout, prefix="").get("value", text)
        if isinstance(value, str):
            raise ValueError("a string")
        return value

    def assemble(self, path: list[ReadSlot], tools: Tools) -> tuple[str, list[dict[str, Any]]] | None:
        answer, key = "", ""
        calls: list[dict[str, Any]] = []
        for step in path:
            if step.slot == "answer":
                answer += step.value
            elif step.slot == "id":
                calls[-1]["id"] = step.value
            elif step.slot == "name":
                calls[-1]["function"]["name"] = step.value
            elif step.slot == "key":
                key = step.value
            elif step.slot in (STRING, OTHER):
                calls[-1]["function"]["arguments"][key] = step.value
            if step.gap.starts_call:
                calls.append({"type": "function", "function": {"name": "", "arguments": {}}})
        functions = [call["function"] for call in calls]
        for function in [] if self.typed else functions:
            schemas = parameters(tools, function["name"])
            function["arguments"] = {
                name: self.guess_type(text, schemas.get(name)) for name, text in function["arguments"].items()
            }
        return (answer, calls) if calls and all(function["name"] for function in functions) else None

    def guess_type(self, text: str, schema: Any) -> Any:
        """Where strings have no quotes, the tool's schema tells "7" from 7. Without one, the spelling does."""
        declared = schema.get("type") if isinstance(schema, dict) else None
        if declared == "string" or (isinstance(declared, list) and "string" in declared):
            return text
        try:
            value = self.structured(text)
        except (ValueError, Malformed):
            return text
        return value if declared or text in (str(value), json.dumps(value, ensure_ascii=False)) else text


def parameters(tools: Tools, name: str) -> dict[str, Any]:
    """The schema of each of a tool's parameters. A user's schemas may have any shape."""
    for tool in tools or ():
        with suppress(KeyError, TypeError, ValueError):
            if tool["function"]["name"] == name:
                return dict(tool["function"]["parameters"]["properties"])
    return {}
