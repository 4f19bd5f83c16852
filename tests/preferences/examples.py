"""Small items and votes, spelt briefly."""

import json

from pipeline.data.group import Group, Response, assistant, from_scores, user
from pipeline.preferences.store.records import Item, Judgment

ESSAYS = [f"{letter}: " + "\n\n".join([f"{letter}word " * 80] * 10) for letter in "wxyz"]  # 800 words each


def item(prompt, responses=("a", "b"), **about):
    group = Group([user(prompt)], [Response(assistant(text)) for text in responses], conversational=False)
    return Item.of(group, **{"id": prompt} | about)


def vote(name, *ranks, **more):
    return Judgment(name, from_scores([-rank for rank in ranks]), **more)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
