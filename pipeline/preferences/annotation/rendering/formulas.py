"""Markdown's rules for telling mathematics from prices, shell variables and regular expressions.

Every search here stops at the next opening mark, so that marks which never close take linear time.
"""

import re

from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

ENVIRONMENTS = r"(?:equation|align|aligned|gather|eqnarray|cases|[pbv]?matrix)\*?"
FORMULA = re.compile(
    r"(?<!\$)\$\$(?P<dollars>(?:[^$\\`]|\\.)++)\$\$(?!\$)"
    r"|(?<![$A-Za-z0-9])\$(?P<dollar>(?:[^$\\`\n]|\\[^$\n]|\\\$(?=\d))++)\$(?![$A-Za-z0-9_{(])"
    r"|(?<![/\\])\\\((?P<round>(?:[^\\`]|\\[^()])++)\\\)"
    r"|(?<![/\\])\\\[(?P<square>(?:[^\\`]|\\[^][])++)\\\]"
    rf"|(?P<environment>\\begin\{{(?P<name>{ENVIRONMENTS})\}}(?:[^\\`]|\\(?!(?:begin|end)\{{(?P=name)\}}).){{1,4000}}+"
    r"\\end\{(?P=name)\})",
    re.DOTALL,
)
OPENING = re.compile(rf"(?<!\\)\\\[|\$\$|\\begin\{{{ENVIRONMENTS}\}}")
TEXT_OR_COMMAND = re.compile(r"\\(?:text\w*|math\w+|operatorname|mbox|begin|end)\{[^{}]*\}|\\[A-Za-z]+|[_^]\{[^{}]*\}")
PROSE = re.compile(r"(?<!\S)(?:[a-z]{3,}|or|to|is|in|of|if)(?!\S)|[\u3001\u3002\uff0c\"]")
UNFINISHED = re.compile(r"(?<![\^_\\])[-+*/=,:;(~.]\Z|\A[/)?!#@]")
SIGNS = re.compile(r"[\\^_=+<>]")
BLOCK_LINES = 80


def is_mathematics(found: re.Match[str]) -> bool:
    kind, before = found.lastgroup, found.string[max(found.start() - 1, 0) : found.start()]
    latex = found[kind or 0]
    has_commands = "\\" in latex.replace("\\$", "")
    if kind == "environment":
        return True
    if kind == "round":  # unlike a group in a regular expression
        return not re.match(r"[A-Za-z0-9^'\"|]", before) and not re.search(r"[.\]][*+]\Z|\A\[[\w^]+-\w", latex)
    if kind == "square":  # unlike a citation
        return latex != latex.strip() or bool(SIGNS.search(latex))
    if not has_commands and PROSE.search(TEXT_OR_COMMAND.sub("", latex)):
        return False
    if kind == "dollars":
        return any(character.isalnum() for character in latex)
    if latex[0].isspace() or latex[-1].isspace():
        return latex[0] == latex[-1] and (has_commands or bool(re.search(r"[\^_=]|\A [A-Za-z] \Z", latex)))
    is_balanced = sum(map(latex.count, "([")) == sum(map(latex.count, ")]"))
    return has_commands or (is_balanced and not UNFINISHED.search(latex))


def formula(state: StateInline, silent: bool) -> bool:
    found = FORMULA.match(state.src, state.pos, state.posMax)
    if not found or not is_mathematics(found):
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.content = found[0]
        token.meta = {"latex": found[found.lastgroup or 0], "display": found.lastgroup not in ("dollar", "round")}
    state.pos = found.end()
    return True


def closing_mark(line: str) -> str | None:
    """The mark that would close a displayed formula which this line leaves open."""
    position = 0
    while opening := OPENING.search(line, position):
        closing = {"$$": "$$", "\\[": "\\]"}.get(opening[0]) or opening[0].replace("begin", "end")
        if (position := line.find(closing, opening.end())) < 0:
            is_at_an_end = not line[: opening.start()].strip() or not line[opening.end() :].strip()
            return closing if is_at_an_end else None
        position += len(closing)
    return None


def formula_block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Keeps a formula's lines in one paragraph, although some may look like a list or a rule."""
    if state.is_code_block(start) or not (closing := closing_mark(line_at(state, start))):
        return False
    for last in range(start + 1, min(end, start + BLOCK_LINES)):
        line = line_at(state, last)
        if line.startswith("```") or (line and state.sCount[last] < state.blkIndent):
            return False
        if closing in line:
            break
    else:
        return False
    content = state.getLines(start, last + 1, state.blkIndent, False).strip()
    if "\n\n" in content and not FORMULA.fullmatch(content):
        return False
    if not silent:
        state.line = last + 1
        state.push("paragraph_open", "p", 1).map = [start, state.line]
        inline = state.push("inline", "", 0)
        inline.content, inline.children = content, []
        state.push("paragraph_close", "p", -1)
    return True


def line_at(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]
