"""What is styled within a line: code, formulas, links' addresses and emphasis."""

import re

from pipeline.preferences.annotation.rendering.direction import left_to_right_runs
from pipeline.preferences.annotation.rendering.formulas import FORMULA, formula
from pipeline.preferences.annotation.rendering.spans import Span, styled

LITERAL = re.compile(
    r"(?P<escape>\\[\\$`])"
    r"|(?P<code>(?<!`)(?P<ticks>`{1,3}+)(?!`).+?(?<!`)(?P=ticks)(?!`))"
    r"|(?P<address>(?<=\])\(https?://[^\s()]++\))"
    rf"|{FORMULA}"
)
# Asterisks that follow an operand, as in `2*3*4` and `x**2`, open nothing.
EMPHASIS = {
    "strong": re.compile(r"(?<![A-Za-z0-9*)\]/])(\*{2,3})(?![\s*])(?:[^*\n]|\*(?!\*))++(?<![\s(])(\*{2,3})"),
    "em": re.compile(r"(?<![\w*)\]/\\])(\*|\*{3})(?=[\w\ufffc\"'(])[^*\n]++(?<![\s(/\\])(\*)(?!\w)"),
}


def literals(text: str) -> tuple[list[Span], str]:
    """Code, formulas and addresses, and the text with them masked, so that no other rule looks inside."""
    spans, mask, position = [], list(text), 0
    while found := LITERAL.search(text, position):
        first, position = found.span()
        if found["escape"]:
            continue
        if found["code"]:
            ticks = len(found["ticks"])
            spans.append(Span(first, position, "code", 'dir="ltr"'))
            spans += [styled(first, first + ticks, "syntax"), styled(position - ticks, position, "syntax")]
        elif found["address"]:
            spans.append(Span(first, position, "span", 'class="address" dir="ltr"'))
        elif span := formula(found):
            spans.append(span)
        else:
            position = first + 1  # the closing mark may open a real formula
            continue
        mask[first:position] = "\ufffc" * (position - first)
    return spans, "".join(mask)


def prose(mask: str, start: int, end: int, direction: str) -> list[Span]:
    """Emphasis, and the runs that go left to right."""
    words, emphasis = list(mask[start:end]), []
    for tag, pattern in EMPHASIS.items():
        for found in pattern.finditer(mask, start, end):
            emphasis.append(Span(*found.span(), tag))
            for first, last in (found.span(1), found.span(2)):
                emphasis.append(styled(first, last, "syntax"))
                words[first - start : last - start] = " " * (last - first)  # or a run would take one of a pair along
    return [*left_to_right_runs("".join(words), start, direction), *emphasis]
