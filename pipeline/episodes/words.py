"""Runs of words, also in scripts that put no space between them."""

from collections.abc import Iterator, Sequence

import regex

IDEOGRAPHS = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc"  # about two make a word
LETTERS = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"  # about four make a word
PIECE = regex.compile(rf"(?P<half>[{IDEOGRAPHS}])|(?P<quarter>[{LETTERS}])|[^\s{IDEOGRAPHS}{LETTERS}]+")
LONGEST_WORD = 100  # anything longer, such as "hahaha...", is read letter by letter

Piece = tuple[str, float]  # a word or a character, and how much of a word it is
Run = tuple[str, ...]


def pieces(text: str) -> list[Piece]:
    found: list[Piece] = []
    for match in PIECE.finditer(text):
        if len(match[0]) > LONGEST_WORD:
            found += [(letter, 0.25) for letter in match[0]]
        else:
            found.append((match[0], 0.5 if match["half"] else 0.25 if match["quarter"] else 1))
    return found


def runs(text: Sequence[Piece], words: int) -> Iterator[Run]:
    """The run of so many words that starts at each piece, as far as there is one."""
    spellings, end, size = [spelling for spelling, _ in text], 0, 0.0
    for start, (_, first_size) in enumerate(text):
        while size < words and end < len(text):
            size, end = size + text[end][1], end + 1
        if size < words:
            return
        yield tuple(spellings[start:end])
        size -= first_size


def spelt(run: Run) -> str:
    return regex.sub(rf"(?<=[{IDEOGRAPHS}{LETTERS}]) (?=[{IDEOGRAPHS}{LETTERS}])", "", " ".join(run))
