"""Tables. Their bars and their row of dashes are in the HTML too, and the style sheet draws lines in their place."""

import re
from collections.abc import Iterator
from itertools import pairwise

from pipeline.preferences.annotation.rendering.inline import prose
from pipeline.preferences.annotation.rendering.spans import Span, styled

ROW = r"[^|\n]*+\|.*+\n?"
# A header, a row such as `|:--|--:|`, and every line after it that has a bar.
TABLE = rf"{ROW}(?=.*\|) *+\|?+(?: *+:?-++:? *+(?:\||(?=\r?$)))++[ \r]*+$\n?(?:{ROW})*+"
LINE = re.compile(r".+\n?")
BAR = re.compile(r"(?<![\\|])\|(?!\|)")  # neither escaped nor doubled


def cells(mask: str, start: int, end: int) -> list[tuple[int, int]]:
    """Where the cells of a row lie, between its bars."""
    bars = [found.start() for found in BAR.finditer(mask, start, end)]
    between = [(before + 1, after) for before, after in pairwise([start - 1, *bars, end])]
    return [cell for place, cell in enumerate(between) if 0 < place < len(bars) or mask[slice(*cell)].strip()]


def table(mask: str, start: int, end: int, direction: str) -> Iterator[Span]:
    yield Span(start, end, "table", f'dir="{direction}"')
    header, rule, *rows = [line.span() for line in LINE.finditer(mask, start, end)]
    columns = [mask[first:last].strip() for first, last in cells(mask, *rule)]
    yield from (Span(*rule, "tr", "hidden"), Span(*rule, "td"), styled(*rule, "table-rule"))
    for row in (header, *rows):
        yield Span(*row, "tr")
        contents = cells(mask, *row)
        if len(contents) != len(columns):  # nothing tells which of its bars are borders, so all are shown
            yield from (Span(*row, "td", f'colspan="{len(columns)}"'), *prose(mask, *row, direction))
            continue
        borders = [row[0], *(first for first, _ in contents[1:]), row[1]]
        for (left, right), (first, last), dashes in zip(pairwise(borders), contents, columns, strict=True):
            alignment = "start" if not dashes.endswith(":") else "centre" if dashes.startswith(":") else "end"
            yield Span(left, right, "th" if row == header else "td", f'class="{alignment}"')
            yield from (styled(left, first, "table-rule"), styled(last, right, "table-rule"))
            yield from prose(mask, first, last, direction)
