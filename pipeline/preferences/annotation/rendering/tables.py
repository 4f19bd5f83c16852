"""Markdown's rule for tables. The library's splits cells inside code and at `||`, and drops those that are too many."""

import re
from itertools import pairwise

from markdown_it.rules_block import StateBlock

from pipeline.preferences.annotation.rendering.formulas import line_at

RULE_CELL = re.compile(r":?-+:?")
# A bar ends a cell, unless it is doubled, escaped or in code. If a row then has too many cells, it may be in a formula.
BORDERS = (
    re.compile(r"\\.|`[^`]*`|\|{2,}|(\|)"),
    re.compile(r"\\\((?:[^\\]|\\[^()])*+\\\)|\\.|`[^`]*`|\$[^$]*\$|\|{2,}|(\|)"),
)


def cells(line: str, borders: re.Pattern[str] = BORDERS[0]) -> list[str]:
    line = line.strip()
    cuts = [-1, *(found.start() for found in borders.finditer(line) if found[1]), len(line)]
    parts = [line[before + 1 : after].strip() for before, after in pairwise(cuts)]
    return parts[1 if cuts[1] == 0 else 0 : -1 if cuts[-2] == len(line) - 1 else None]


def row(line: str, columns: int) -> list[str]:
    found = cells(line)
    return found if len(found) <= columns else cells(line, BORDERS[1])


def table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    def is_row(number: int) -> bool:
        is_inside = number < end and state.sCount[number] >= state.blkIndent
        return is_inside and not state.is_code_block(number) and "|" in line_at(state, number)

    if not is_row(start + 1) or not is_row(start):
        return False
    rule = cells(line_at(state, start + 1))
    if not rule or not all(map(RULE_CELL.fullmatch, rule)):
        return False
    if silent:
        return True
    state.line = next(number for number in range(start + 2, end + 1) if not is_row(number))
    rows = [row(line_at(state, number), len(rule)) for number in (start, *range(start + 2, state.line))]
    is_cut_off = len(rows) > 1 and len(rows[-1]) < len(rule)
    if any(len(cells) != len(rule) for cells in (rows[:-1] if is_cut_off else rows)):
        token = state.push("as_written", "", 0)
        token.content, token.map = state.getLines(start, state.line, state.blkIndent, False), [start, state.line]
        return True
    state.push("table_open", "table", 1).map = [start, state.line]
    for place, contents in enumerate(rows):
        state.push("tr_open", "tr", 1)
        tag = "td" if place else "th"
        for content, dashes in zip(contents, rule, strict=False):
            cell = state.push(f"{tag}_open", tag, 1)
            if dashes.endswith(":"):
                cell.attrSet("class", "centre" if dashes.startswith(":") else "end")
            inline = state.push("inline", "", 0)
            inline.content, inline.children = content, []
            state.push(f"{tag}_close", tag, -1)
        state.push("tr_close", "tr", -1)
    state.push("table_close", "table", -1)
    return True
