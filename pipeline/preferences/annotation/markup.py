"""Markdown as safe HTML. A text keeps its formatting, but cannot add HTML tags, working links or images."""

import json
from collections.abc import Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from pipeline.data.group import Message

MARKDOWN_CHARACTERS = 100_000  # longer text is shown plain, and longer code uncoloured, to keep the page quick
CODE_CHARACTERS = 10_000


def coloured(code: str, language: str, _: str) -> str:
    if len(code) > CODE_CHARACTERS:
        return ""
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return ""
    return str(highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="code-")))


def target(token: Token, attribute: str) -> str:
    return escape(" ".join(str(part) for name in (attribute, "title") if (part := token.attrGet(name))))


def link_open(*_: Any) -> str:
    return '<span class="link">'


def link_close(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """The address is spelt out, since where a link leads is part of what is being judged."""
    opening = next(tokens[at] for at in range(index, -1, -1) if tokens[at].type == "link_open")
    return f'</span> <span class="address">({target(opening, "href")})</span>'


def image(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    return f'<span class="address">[image: {escape(tokens[index].content)} {target(tokens[index], "src")}]</span>'


# Reference definitions and entities would vanish or change, so they stay as typed.
MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True, "highlight": coloured})
MARKDOWN.disable(["reference", "entity", "autolink"])
for rule in (link_open, link_close, image):
    MARKDOWN.add_render_rule(rule.__name__, rule)


def to_html(text: str) -> str:
    if len(text) > MARKDOWN_CHARACTERS:
        return f'<pre dir="auto" class="raw">{escape(text)}</pre>'
    tokens = MARKDOWN.parse(text)
    for token in tokens:
        if token.level == 0 and token.nesting == 1:
            token.attrSet("dir", "auto")
    return str(MARKDOWN.renderer.render(tokens, MARKDOWN.options, {}))


def json_view(value: Any) -> dict[str, str]:
    raw = json.dumps(value, indent=2, ensure_ascii=False)
    return {"raw": raw, "html": f"<pre><code>{coloured(raw, 'json', '') or escape(raw)}</code></pre>"}


def message_view(message: Message) -> dict[str, str]:
    """A message rendered and raw, with its reasoning and tool calls."""
    parts = [{"raw": message["content"], "html": to_html(message["content"])}] if message["content"] else []
    if thought := str(message.get("reasoning_content") or ""):
        parts.insert(0, {"raw": thought, "html": f"<blockquote>{to_html(thought)}</blockquote>"})
    parts += [json_view(call["function"]) for call in message.get("tool_calls", ())]
    return {"raw": "\n\n".join(part["raw"] for part in parts), "html": "".join(part["html"] for part in parts)}
