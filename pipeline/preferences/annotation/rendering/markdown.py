"""The part of Markdown that loses nothing.

Only these marks give way to formatting: a heading's `#`, a quotation's `>`, asterisks around bold words, the marks
around code and formulas, a table's bars and a rule's dashes. List markers, backslashes, underscores, links and HTML
stay.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from pipeline.preferences.annotation.rendering import emphasis, formulas, tables
from pipeline.preferences.annotation.rendering.code import CODE_CHARACTERS, coloured
from pipeline.preferences.annotation.rendering.mathml import typeset
from pipeline.preferences.annotation.rendering.plain import as_written, direction, escaped

BlockRule = Callable[[StateBlock, int, int, bool], bool]

MARKDOWN_CHARACTERS = 100_000  # longer text is shown as written, to keep the page quick
STAR = '<span class="star">*</span>'
FORMATTING = re.compile(r"[\s#>*`~|:-]+")
HEADING = re.compile(r"(?!.*\s#+\s*\Z)#{1,6} +\S")  # the library would drop closing marks
RULE = re.compile(r"(-{3,}|\*{3})\s*\Z")
QUOTATION = re.compile(r"(> ?){1,2}\Z|(> ){1,3}\s*[^\s\d>=]")  # not `>= 3`, `> 5` or `>>> print()`
LITERAL = re.compile(r"\\[\\$`]|(?P<address>\]\(https?://[^\s()]{1,2000}\))")


def only_where(pattern: re.Pattern[str], rule: BlockRule) -> BlockRule:
    def narrower(state: StateBlock, start: int, end: int, silent: bool) -> bool:
        return bool(pattern.match(formulas.line_at(state, start))) and rule(state, start, end, silent)

    return narrower


def quotation(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """It ends with its last `>`. The library would look through all later lines for more of it, each time."""

    def is_quoted(line: int) -> bool:
        return line < end and state.sCount[line] >= state.blkIndent and formulas.line_at(state, line).startswith(">")

    after = end if silent else next(line for line in range(start + 1, end + 1) if not is_quoted(line))
    return rules_block.blockquote(state, start, after, silent)


def literal(state: StateInline, silent: bool) -> bool:
    """A link's address, and a mark that a backslash disarms. The backslash stays, since it may be part of a path."""
    if len(state.pending) > 1000:  # the library copies this text for each character that it adds
        state.pushPending()
    if not (found := LITERAL.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("address" if found["address"] else "text", "", 0).content = found[0]
    state.pos = found.end()
    return True


def parser() -> MarkdownIt:
    markdown = MarkdownIt("zero", {"maxNesting": 20})
    markdown.enable(["code", "fence", "blockquote", "hr", "list", "heading", "table", "backticks", "emphasis"])
    markdown.disable(["normalize", "text_join", "fragments_join"])
    blocks, inline = markdown.block.ruler, markdown.inline.ruler
    interrupts = ["paragraph", "blockquote"]
    blocks.at("heading", only_where(HEADING, rules_block.heading), {"alt": interrupts})
    blocks.at("hr", only_where(RULE, rules_block.hr), {"alt": [*interrupts, "list"]})
    blocks.at("blockquote", only_where(QUOTATION, quotation), {"alt": [*interrupts, "list"]})
    blocks.at("table", tables.table, {"alt": ["paragraph"]})
    blocks.before("paragraph", "formula", formulas.formula_block, {"alt": ["paragraph"]})
    inline.at("emphasis", emphasis.stars)
    inline.before("backticks", "literal", literal)
    inline.before("backticks", "formula", formulas.formula)
    markdown.core.ruler.push("doubtful_emphasis", emphasis.undo_doubtful)
    return markdown


MARKDOWN = parser()


def to_html(text: str) -> str:
    if len(text) > MARKDOWN_CHARACTERS:
        return as_written(text)
    lines = re.split(r"\r\n?|\n", text)
    blocks = list(top_blocks(MARKDOWN.parse("\n".join(lines))))
    starts = [block[0].map[0] for block in blocks if block[0].map]
    writer, parts = HtmlWriter(), []
    for block, start, end in zip(blocks, starts, [*starts[1:], len(lines)], strict=False):
        source = "\n".join(lines[start:end]).rstrip()
        if block[0].type == "paragraph_open" and source.startswith((" ", "\t")):  # it may be code without a fence
            indent = Token("text", "", 0, content=source[: len(source) - len(source.lstrip())])
            block[1].children = [indent, *(block[1].children or ())]
        parts.append(writer.block(block) if is_whole(block, source) else as_written(source))
    return "".join(parts)


def top_blocks(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    start = 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting < 1:
            yield tokens[start:end]
            start = end


def is_whole(block: Sequence[Token], source: str) -> bool:
    """The last check: the library drops what is nested too deeply, and takes any `>` in a quotation for its mark."""
    if block[0].type == "blockquote_open" and re.search(r"^[ >]*>(?: *[=\d]|[^\s>])", source, re.MULTILINE):
        return False
    kept = (marker(token) if token.type == "list_item_open" else token.info + token.content for token in block)
    is_shallow = all(token.level < MARKDOWN.options["maxNesting"] - 1 for token in block)
    return is_shallow and FORMATTING.sub("", "".join(kept)) == FORMATTING.sub("", source)


def marker(item: Token) -> str:
    return item.info + item.markup


def prose(tokens: Sequence[Token]) -> str:
    """Without code and formulas, which run left to right in any language."""
    return " ".join(child.content for token in tokens for child in token.children or () if child.type == "text")


class HtmlWriter:
    """For one text."""

    def __init__(self) -> None:
        self.colours_left = CODE_CHARACTERS

    def block(self, tokens: Sequence[Token]) -> str:
        if tokens[0].nesting:
            tokens[0].attrSet("dir", direction(prose(tokens)))
        return "".join(map(self.token, tokens))

    def token(self, token: Token) -> str:
        match token.type:
            case "inline":
                return "".join(map(self.token, token.children or ()))
            case "text":
                return escaped(token.content)
            case "as_written":
                return as_written(token.content)
            case "address":
                return f']<span class="address" dir="ltr">{escaped(token.content[1:])}</span>'
            case "em_open":  # nothing tells `is *not*` from `ls *foo*`, so italics keep their asterisks
                return f"{STAR}<em>"
            case "em_close":
                return f"</em>{STAR}"
            case "code_inline":
                return f'<code dir="ltr">{escaped(token.content)}</code>'
            case "fence" | "code_block":
                return self.code(token.content, token.info.strip())
            case "formula":
                return typeset(**token.meta) or f'<span class="latex" dir="ltr">{escaped(token.content)}</span>'
            case "list_item_open":  # the marker is text, since a wrong number or a minus sign must show
                return f'<li><span class="marker">{marker(token)}</span><div>'
            case "list_item_close":
                return "</div></li>"
        attributes = "".join(f' {name}="{value}"' for name, value in token.attrs.items() if name in ("dir", "class"))
        return f"</{token.tag}>" if token.nesting < 0 else f"<{token.tag}{attributes}>"

    def code(self, code: str, label: str) -> str:
        language = label.lower() if len(code) <= self.colours_left else ""
        self.colours_left -= len(code) if language else 0
        caption = f'<span class="language">{escaped(label)}</span>' if label else ""
        return f'<pre dir="ltr">{caption}<code>{coloured(code, language)}</code></pre>'
