"""A model's chat template, and what rendering small conversations reveals of it. No rule here names a family."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jinja2
from jinja2.meta import find_undeclared_variables

from pipeline import internals
from pipeline.data.group import Message, Unusable, assistant, user
from pipeline.data.stats import TEMPLATE
from pipeline.errors import UserError, first_line

Tools = list[dict[str, Any]] | None
Kwargs = dict[str, Any] | None

# Words that no template holds, so that a probe's parts can be found in what the template makes of it.
MARK, ASKED, WHY, VALUE = "Zq7mark", "Zq7asked", "Zq7why", "Zq7value"
PROBE = [user("a"), assistant(MARK), user(ASKED)]
CALL_ID = "123456789"  # some templates accept only nine characters
SYSTEM = {"role": "system", "content": MARK}
RESULT = {"role": "tool", "name": "f", "tool_call_id": CALL_ID, "content": MARK}

TAG = r"(?:<[^<>\s]+>|\[[^\[\]\s]+\])"
# A conversation in any format whose markers name the roles, as <|im_start|>user and <|user|> do.
ROLE = r"(?:<[^<>\s]*[|\uff5c_][^<>\s]*>(?:{0})\b|<[|\uff5c](?:{0})[|\uff5c]>)"
TEMPLATED = re.compile(
    rf"(?:{TAG}\s*)*?{ROLE.format('system|user')}.*{ROLE.format('assistant|model')}", re.IGNORECASE | re.DOTALL
)


def tool_call(name: str, arguments: dict[str, Any], id: str = CALL_ID) -> dict[str, Any]:
    return {"type": "function", "id": id, "function": {"name": name, "arguments": arguments}}


CALL = assistant("") | {"tool_calls": [tool_call("f", {"x": VALUE})]}


def with_arguments_as_text(message: Message) -> Message:
    def spelt(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": spelt(call["function"])} for call in message.get("tool_calls") or ()]
    return message | {"tool_calls": calls} if calls else message


class ChatTemplate:
    def __init__(self, tokenizer: Any, text: str) -> None:
        self.tokenizer, self.text = tokenizer, text
        self.direct: Callable[..., str] | None = None
        self.arguments_as_text = False
        try:
            self.sample = self.apply([*PROBE, assistant(MARK)])
            self.opening = self.apply(PROBE, generation=True)
        except Unusable as reason:
            raise UserError(f"A plain conversation does not render: {reason}. Try --template plain.") from None
        if ASKED not in self.opening or MARK not in self.sample.rpartition(ASKED)[2]:
            raise UserError("The chat template leaves out the text of messages. Try --template plain.")
        self.cue = self.opening.rpartition(ASKED)[2]  # from the end of a question to the start of generation
        self.direct = self.shortcut()
        # A template that joins a call's arguments to other text fails unless they are JSON text already.
        if not self.after_question(CALL):
            self.arguments_as_text = True
            self.arguments_as_text = bool(self.after_question(CALL))  # unless it fails for another reason

    def shortcut(self) -> Callable[..., str] | None:
        """The compiled template, which is faster than `apply_chat_template`, if the two are sure to agree."""
        if not self.tokenizer.apply_chat_template.__module__.endswith("utils_base"):  # the tokenizer has its own
            return None
        render = partial(internals.compile_chat_template(self.text).render, tools=None, documents=None)
        direct = partial(render, **self.tokenizer.special_tokens_map)
        return direct if direct(messages=PROBE, add_generation_prompt=True) == self.opening else None

    def apply(
        self, messages: Sequence[Message], generation: bool = False, tools: Tools = None, kwargs: Kwargs = None
    ) -> str:
        try:
            if self.direct and not tools and all(len(message) == 2 for message in messages):
                return self.direct(messages=messages, add_generation_prompt=generation, **kwargs or {})
            if self.arguments_as_text:
                messages = [with_arguments_as_text(message) for message in messages]
            rendered = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.text,
                add_generation_prompt=generation,
                tokenize=False,
                **kwargs or {},
            )
        except Exception as error:  # a template is a program, so it can raise any exception
            raise Unusable(f"{TEMPLATE} refuses it: {first_line(error)[:100]}") from None
        return str(rendered)

    def after_question(self, *messages: Message) -> str:
        """What the template writes from the end of a question on. Empty if it refuses the messages."""
        try:
            return self.apply([user(ASKED), *messages]).rpartition(ASKED)[2]
        except Unusable:
            return ""

    def shows_mark(self, messages: list[Message], generation: bool = False, tools: Tools = None) -> bool | None:
        """None if the template refuses the messages."""
        try:
            return MARK in self.apply(messages, generation, tools)
        except Unusable:
            return None

    @cached_property
    def shows_system(self) -> dict[bool, bool]:
        """By whether a prompt is rendered. Mistral-Nemo's system text is only ever at the question that is open."""
        return {
            True: bool(self.shows_mark([SYSTEM, user("a")], generation=True)),
            False: bool(self.shows_mark([SYSTEM, user("a"), assistant("b")])),
        }

    @cached_property
    def dropped(self) -> list[str]:
        """What this template silently leaves out. Where it raises instead, a row is skipped with its own message."""
        schema = {"name": "f", "description": MARK, "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": schema}]
        shown = {
            "later system messages": self.shows_mark([user("a"), assistant("b"), SYSTEM, user("c"), assistant("d")]),
            "tools": self.shows_mark([user("a")], True, tools),
            "tool calls": self.shows_mark([user("a"), assistant("") | {"tool_calls": [tool_call(MARK, {})]}]),
            "tool results": self.shows_mark([user("a"), CALL, RESULT, assistant("b")]),
        }
        return [feature for feature, found in shown.items() if found is False]

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that the template reads from whoever renders it."""
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        # The `generation` block, and some filters and functions, are transformers' additions to Jinja.
        tree = environment.parse(re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", self.text))
        for used in tree.find_all(jinja2.nodes.Filter):
            environment.filters.setdefault(used.name, str)
        called = {getattr(call.node, "name", None) for call in tree.find_all(jinja2.nodes.Call)}
        return frozenset(find_undeclared_variables(tree) - called)

    @cached_property
    def starts(self) -> tuple[str, ...]:
        """How a rendered conversation begins, with BOS or without. The tag that ends a question is no start."""
        if not (cue_tags := re.findall(TAG, self.cue)):
            return ()
        first_tags = re.findall(TAG, self.opening.partition(MARK)[0])[:2]
        return self.opening.lstrip()[:8], *(tag for tag in first_tags if tag != cue_tags[0])

    def is_templated(self, text: str) -> bool:
        """Whether a question is itself a rendered conversation, in this template's format or a common one."""
        text = text.lstrip()
        if text.startswith(self.starts) and "".join(self.cue.split()) in "".join(text.split()):
            return True
        return text.startswith(("<", "[")) and bool(TEMPLATED.match(text))
