"""Writes HTML by putting tags into a text. A rule can only say where tags go, so no rule can lose a character."""

import re
from collections import defaultdict
from collections.abc import Iterable
from html import escape
from itertools import pairwise
from typing import NamedTuple

# A browser shows nothing for these. The overrides among them also reverse the text that follows.
INVISIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")
LONE_RETURN = re.compile(r"\r(?!\n)")


class Span(NamedTuple):
    """An element around `text[start:end]`."""

    start: int
    end: int
    tag: str
    attributes: str = ""


def styled(start: int, end: int, style: str) -> Span:
    return Span(start, end, "span", f'class="{style}"')


def escaped(text: str) -> str:
    safe = escape(text, quote=False).replace("\r", "&#13;")  # HTML would read it as a newline
    return INVISIBLE.sub(lambda found: f'<span class="control">U+{ord(found[0]):04X}</span>', safe)


def tagged(text: str, spans: Iterable[Span]) -> str:
    """Where spans overlap, the earlier is outside, and the later is cut in two if it must be."""
    returns = [styled(*found.span(), "control return") for found in LONE_RETURN.finditer(text)]
    elements = [span for span in (*spans, *returns) if span.start < span.end]
    starting = defaultdict(list)
    for index, span in enumerate(elements):
        starting[span.start].append(index)
    cuts = sorted({0, len(text), *starting, *(span.end for span in elements)})
    html: list[str] = []
    opened: list[int] = []
    for start, end in pairwise([*cuts, len(text)]):  # the last piece is empty, and closes everything
        wanted = sorted(index for index in opened + starting[start] if elements[index].end > start)
        while opened != wanted[: len(opened)]:
            html.append(f"</{elements[opened.pop()].tag}>")
        html += [f"<{elements[index].tag} {elements[index].attributes}>" for index in wanted[len(opened) :]]
        html.append(escaped(text[start:end]))
        opened = wanted
    return "".join(html)
