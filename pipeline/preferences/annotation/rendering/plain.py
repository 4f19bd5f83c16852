"""Text as it was written: escaped, in its own direction, and with its control characters spelt out."""

import re
from collections import Counter
from html import escape
from unicodedata import bidirectional

# A browser shows nothing for these. The overrides among them also reverse the text that follows.
INVISIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")
WORD = re.compile(r"[^\W\d_]+")


def escaped(text: str) -> str:
    safe = escape(text, quote=False)
    return INVISIBLE.sub(lambda found: f'<span class="control">U+{ord(found[0]):04X}</span>', safe)


def direction(text: str) -> str:
    """Right to left if a third of the words are. A browser would go by the first letter, often of a Latin name."""
    if text.isascii():
        return "ltr"
    words = Counter(bidirectional(word[0]) for word in WORD.findall(text))
    return "rtl" if 2 * (words["R"] + words["AL"]) >= max(words["L"], 1) else "ltr"


def as_written(text: str) -> str:
    return f'<pre class="as-written" dir="{direction(text)}">\n{escaped(text)}</pre>'  # HTML drops the first newline
