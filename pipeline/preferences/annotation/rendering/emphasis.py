"""Markdown's rules for telling emphasis from products, powers, pointers and file patterns.

CommonMark takes `2*3*4` and `__init__` for emphasis, and refuses it beside Chinese or Japanese punctuation. Here only
asterisks emphasise, and only around whole words.
"""

import re
import unicodedata

from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.rules_inline.state_inline import Delimiter
from markdown_it.token import Token

STARS = re.compile(r"\*+")
BRACKETS = re.compile(r"[][(){}]")


def is_unspaced(character: str) -> bool:
    """Whether its script puts no space around an emphasised word, as Chinese, Japanese, Korean and Thai do not."""
    return unicodedata.east_asian_width(character) in "WF" or "\u0e00" <= character <= "\u0eff"


def is_wide_punctuation(character: str) -> bool:
    return not character.isascii() and unicodedata.category(character)[0] == "P"


def can_open(before: str, after: str, length: int) -> bool:
    starts_word = after.isalnum() or after in "\"'([`$\\" or (not after.isascii() and not after.isspace())
    if length == 1:
        return starts_word and after != "\\" and (before.isspace() or before in "([\"'" or is_wide_punctuation(before))
    is_apart = before.isspace() or before in "([\"'-:" or is_wide_punctuation(before) or is_unspaced(before)
    return (starts_word or after in "<#@+-~_") and is_apart


def can_close(before: str, after: str, length: int) -> bool:
    is_apart = after.isspace() or after in ".,;:!?)]\"'" or is_wide_punctuation(after)
    if before.isspace() or before in "\\/([{,=":
        return length > 1 and before == "," and is_apart
    if length == 1:
        return is_apart
    return is_apart or after in "-<" or is_unspaced(after) or before in ":\uff1a" or is_unspaced(before)


def stars(state: StateInline, silent: bool) -> bool:
    """Offers a run of asterisks to the library's pairing, which leaves as text those that find no partner."""
    if silent or not (run := STARS.match(state.src, state.pos, state.posMax)):
        return False
    length, before = len(run[0]), state.src[state.pos - 1] if state.pos else " "
    after = state.src[run.end()] if run.end() < state.posMax else " "
    opens, closes = can_open(before, after, length), can_close(before, after, length)
    state.pos = run.end()
    if length > 3 or not (opens or closes):
        state.push("text", "", 0).content = run[0]
        return True
    for _ in range(length):
        state.push("text", "", 0).content = "*"
        state.delimiters.append(Delimiter(ord("*"), length, len(state.tokens) - 1, -1, opens, closes))
    return True


def undo_doubtful(state: StateCore) -> None:
    """Single asterisks on two lines, or in different brackets as in `(*p).x = (char*)y`, were never a pair."""
    for block in state.tokens:
        opened: list[tuple[Token, int, int]] = []  # each with the depth of brackets and the line at which it stands
        depth = line = 0
        for token in block.children or ():
            if token.type == "em_open":
                opened.append((token, depth, line))
            elif token.type == "em_close":
                opening, *place = opened.pop()
                if place != [depth, line] or opening.meta:
                    for mark in (opening, token):
                        mark.type, mark.content = "text", "*"
            elif token.type == "text":
                line += token.content.count("\n")
                for bracket in BRACKETS.findall(token.content):
                    depth += 1 if bracket in "([{" else -1
                    if opened and depth < opened[-1][1]:
                        opened[-1][0].meta["left_its_brackets"] = True
