"""The names that columns go by."""

import re
from collections.abc import Iterable
from functools import lru_cache

# Our name for a column, then the names it goes by. Where a row has several, the earlier one is taken.
SYNONYMS = {
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "input": ("input", "context"),
    "response": ("response", "completion", "output", "answer", "solution"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected"),
    "responses": ("responses", "completions", "answers"),
    "ranks": ("ranks",),
    "scores": ("scores", "ratings"),
    "comparisons": ("comparisons",),
    "winner": ("winner", "preference", "preferred", "better_response_id"),
    "annotator": ("annotator",),
    "history": ("history",),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
# A person's edit of the response. A log may have several such columns, of which the first is read.
EDITS = ("edit", "edited_response", "edited_answer", "edited", "correction", "corrected_response", "corrected_answer")
VAGUE_EDITS = ("edit", "edited", "correction")  # these may as well say whether or when there was one
NUMBERED = re.compile(r"(response|answer|completion|output|conversation|rank|score)_?([a-z](?<=_.)|\d{1,3})")
VOTER = re.compile(r"(annotator|rater)_?\d{1,3}")  # a column of one person's winners
# Where a row has several of these, each may hold a part of what was asked.
PROMPT_PARTS = ("instruction", "question", "query", "problem", "context")


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


@lru_cache(maxsize=256)
def name_columns(
    header: tuple[str, ...], mapping: tuple[tuple[str, str], ...] = (), ignored: frozenset[str] = frozenset()
) -> dict[str, str]:
    """Our name for each column of a header, mapped to its name in the file."""
    mapped = dict(mapping)  # an empty name in it means that the column is not to be read
    free = {plain_name(name): name for name in header if plain_name(name) not in ignored}
    named = {
        standard_name: free.pop(plain_name(column_name))
        for standard_name, column_name in mapping
        if column_name and plain_name(column_name) in free
    }
    for standard_name, synonyms in (SYNONYMS | {"edit": EDITS}).items():
        if standard_name not in mapped and (found := next((name for name in synonyms if name in free), None)):
            named[standard_name] = free.pop(found)
    for name, original in free.items():
        if name in mapped or ("prompt" in mapped and name in PROMPT_PARTS):
            continue
        if match := NUMBERED.fullmatch(name):
            name = f"{match[1] if match[1] in ('rank', 'score') else 'response'}_{match[2]}"
        named.setdefault(name, original)
    return named


def suffixes(columns: Iterable[str]) -> list[str]:
    """The suffixes of the numbered response columns, in order: a, b or 1, 2, 3."""
    found = [name[9:] for name in columns if name.startswith("response_") and NUMBERED.fullmatch(name)]
    return sorted(found, key=lambda label: (len(label), label))
