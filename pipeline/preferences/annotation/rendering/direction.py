"""Which way text runs, where Arabic or Hebrew stands beside Latin words, numbers and signs."""

import re
from collections.abc import Iterator

from pipeline.preferences.annotation.rendering.spans import Span, styled

RIGHT_TO_LEFT = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff"
RIGHT_TO_LEFT_LETTER = re.compile(f"[{RIGHT_TO_LEFT}]")
WORD = re.compile(r"[^\W\d_]+")

# A bracket or a quotation mark belongs to a left-to-right run only if its partner does. They may be three deep.
PLAIN = rf'(?:[^][(){{}}"\u00ab\u00bb\u201c\u201d\n{RIGHT_TO_LEFT}]|"[^"\n{RIGHT_TO_LEFT}]*+")'
BRACKETED = rf"[(\[{{](?:{PLAIN}|[(\[{{](?:{PLAIN}|[(\[{{]{PLAIN}*+[)\]}}])*+[)\]}}])*+[)\]}}]"
RUN = re.compile(rf"(?:(?<=[{RIGHT_TO_LEFT}])[-.,:;!?]++)?+(?P<run>(?:{PLAIN}|{BRACKETED})*+)")
ORDERED = re.compile(r'[][\w\ufffc(){}"]|[-+*/<>=!&|:]{2}')  # unlike a lone dash or comma, which is the sentence's
LETTER = re.compile(r"[^\W\d_]|\ufffc")  # the last stands for code or a formula


def direction_of(text: str) -> str:
    """Right to left if a third of the words are. A browser would go by the first letter, often of a Latin name."""
    if not RIGHT_TO_LEFT_LETTER.search(text):
        return "ltr"
    words = WORD.findall(text)
    right_to_left = sum(1 for word in words if RIGHT_TO_LEFT_LETTER.match(word))
    return "rtl" if 3 * right_to_left >= max(len(words), 1) else "ltr"


def left_to_right_runs(text: str, start: int, direction: str) -> Iterator[Span]:
    """For a text that stands at `start`. Beside Arabic, a browser would reverse `2^10 = 1024` and `C++`."""
    if direction == "ltr" and not RIGHT_TO_LEFT_LETTER.search(text):
        return
    for found in RUN.finditer(text):
        words = [word for word in re.finditer(r"\S+", found["run"]) if ORDERED.search(word[0])]
        if words:
            first = start + found.start("run") + words[0].start()
            run = found["run"][words[0].start() : words[-1].end()]
            run = run.rstrip(".,:;?" if run[-2:-1].isdigit() else ".,:;?!")  # `5!` is a factorial
            yield styled(first, first + len(run), "ltr-words" if LETTER.search(run) else "ltr-numbers")
