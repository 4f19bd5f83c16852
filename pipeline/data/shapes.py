"""The shapes that data sets come in. A shape is the columns that mark it and a function from a row to groups."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from pipeline.data import values
from pipeline.data.assembly import (
    NamedCells,
    alternatives,
    build,
    is_transcript,
    prompt_turns,
    ranking,
    response,
    responses,
)
from pipeline.data.columns import NUMBERED, SYNONYMS, VOTER, labels, plain_name
from pipeline.data.group import Comparison, Group, Malformed, Message, Response, Unusable, from_scores
from pipeline.data.trees import read_tree
from pipeline.data.values import blank, items, numeric, record, show, text

TIES = ("tie", "tied", "draw", "equal", "both", "same")
BAD_TIES = ("tie_bothbad", "tie_both_bad", "both_bad", "all_bad", "neither")


def judged_bad(row: NamedCells) -> bool:
    """In the unpaired preferences of TRL and LLaMA-Factory, a false label marks a response as one to avoid."""
    label = row.get("label", row.get("kto_tag"))
    return str(label).strip().lower() == "false" or values.truth(row.get("all_bad"))


def from_turns(row: NamedCells, turns: list[Message]) -> Group:
    if turns and turns[-1]["role"] == "assistant":
        return build(row, turns[:-1], [Response(turns[-1])], all_bad=judged_bad(row))
    listed = [response(values.unpacked(row["response"]))] if "response" in row else []
    return build(row, turns, listed, all_bad=judged_bad(row))


def read_prompt(row: NamedCells) -> Iterator[Group]:
    turns = prompt_turns(row)
    yield from_turns(row, turns) if turns else build(row, None)


def read_instruction(row: NamedCells) -> Iterator[Group]:
    said = values.unpacked(row["response"])
    if isinstance(said, list) and len(said) > 1 and isinstance(said[0], dict):
        without_response = {name: value for name, value in row.items() if name != "response"}
        yield from_turns(without_response, build(row, None).prompt + values.messages(said))
    else:
        yield build(row, None, [response(said)], all_bad=judged_bad(row))


def read_messages(row: NamedCells) -> Iterator[Group]:
    if blank(row["messages"]) and "prompt" in row:  # a table that joins sets of two shapes
        yield from read_instruction(row) if "response" in row else read_prompt(row)
    else:
        yield from_turns(row, values.messages(row["messages"]))


def read_pair(row: NamedCells) -> Iterator[Group]:
    sides = [row["chosen"], row["rejected"]]
    scores = [numeric(row.get(name)) for name in ("score_chosen", "score_rejected")]
    votes = [Comparison(0, 1, 0.5 if scores[0] is not None and scores[0] == scores[1] else 1.0)]
    plain = not any(values.holds_messages(side) or is_transcript(side) for side in sides)
    if plain and "prompt" not in row and "messages" not in row:
        prompt = common_opening(*map(text, sides))
        endings = [text(side)[len(prompt) :] for side in sides]
        yield build({**row, "prompt": prompt}, None, responses(endings), comparisons=votes)
    else:
        yield build(row, *alternatives(row, sides), comparisons=votes)


def common_opening(first: str, second: str) -> str:
    """The prompt of two plain texts: their common lines, else their common sentences, else their common words."""
    same = commonprefix([first, second])  # noqa: RUF071 (texts, not paths)
    for boundary in (r"\n", r"(?<=[.?!:])\s", r"\s"):
        if ends := [match.start() for match in re.finditer(boundary, same) if match.start()]:
            return first[: ends[-1]]
    return ""


def read_numbered(row: NamedCells) -> Iterator[Group]:
    """One column for each response. A row with a column of winners for each annotator gives a group for each vote."""
    voters = [name for name in row if VOTER.fullmatch(name) and not blank(row[name])]
    if not voters or any(name.startswith(("winner", "rank_", "score_")) for name in row):
        yield numbered_group(row)
        return
    for name in voters:
        # PandaLM, known by its cmp_key, writes a tie as 0. Elsewhere 0 may as well mean the first response.
        tied = "cmp_key" in row and text(row[name]).strip() == "0"
        yield numbered_group({**row, "annotator": name, "winner": "tie" if tied else row[name]})


def numbered_group(row: NamedCells) -> Group:
    """The votes are a winner, or a rank or score column for each response."""
    names = labels(row)
    turns, listed = alternatives(row, [row[f"response_{name}"] for name in names])
    votes: list[Comparison] = []
    verdict = plain_name(text(row.get("winner")).strip().removesuffix(".0"))
    for column in ("winner_model_a", "winner_model_b", "winner_tie"):
        if values.truth(row.get(column)):
            verdict = column.removeprefix("winner_")
    if verdict in TIES + BAD_TIES:
        votes = from_scores([0] * len(names))
    elif verdict:
        best = winner(verdict, names, row.get("winner"))
        votes = [Comparison(best, other, 1.0) for other in range(len(names)) if other != best]
    elif kind := next((kind for kind in ("rank", "score") if f"{kind}_{names[0]}" in row), None):
        votes = ranking([row.get(f"{kind}_{name}") for name in names], len(names), lowest_wins=kind == "rank")
    return build(row, turns, listed, comparisons=votes, all_bad=verdict in BAD_TIES)


def winner(verdict: str, names: list[str], written: Any) -> int:
    """The winner's index. A number must match a column's suffix: with columns `a` and `b`, 1 could mean either."""
    label = re.sub(r"^(response|answer|completion|output|model)_?", "", verdict)
    sides = {"left": 0, "first": 0, "a": 0, "right": 1, "second": 1, "b": 1} if len(names) == 2 else {}
    if str(written).strip().startswith("-") or (label not in names and label not in sides):
        raise Malformed(f"the winner {show(written)} names no response. Write one of {', '.join(names)} or tie")
    return names.index(label) if label in names else sides[label]


def read_group(row: NamedCells) -> Iterator[Group]:
    listed = items(row["responses"])
    parsed = responses(listed)
    given = [name for name in ("ranks", "scores", "comparisons") if not blank(row.get(name))]
    if len(given) > 1:
        raise Malformed(f"the row has both {given[0]} and {given[1]}. Keep one")
    if given == ["comparisons"]:
        votes = [comparison(value, len(listed)) for value in items(row["comparisons"])]
    elif given:
        votes = ranking(items(row[given[0]]), len(listed), lowest_wins=given == ["ranks"])
    else:
        votes = from_scores([embedded_score(value) if isinstance(value, dict) else None for value in listed])
    turns = values.messages(row.get("messages")) or None
    yield build(row, turns, parsed, comparisons=votes, all_bad=values.truth(row.get("all_bad")))


def embedded_score(entry: NamedCells) -> float | None:
    """A score inside a response. UltraFeedback's mean of aspect ratings is more reliable than its overall score."""
    aspects = entry["annotations"].values() if isinstance(entry.get("annotations"), dict) else ()
    ratings = [numeric(aspect.get("Rating")) for aspect in aspects if isinstance(aspect, dict)]
    rated = [rating for rating in ratings if rating is not None]
    mean = sum(rated) / len(rated) if rated else None
    for mark in (entry.get("score"), entry.get("fine-grained_score"), mean, entry.get("overall_score")):
        if (score := numeric(mark)) is not None:
            return score
    rank = numeric(entry.get("rank"))
    return None if rank is None else -rank


def comparison(value: Any, count: int) -> Comparison:
    fields = [value.get(name) for name in Comparison._fields] if isinstance(value, dict) else items(value)
    first, second, share = map(numeric, fields) if len(fields) == 3 else (None, None, None)
    indices = [int(index) for index in (first, second) if index is not None and index in range(count)]
    if len(set(indices)) == 2 and share is not None and 0 <= share <= 1:
        return Comparison(indices[0], indices[1], share)
    raise Malformed(
        f"a comparison needs two different responses, 'first' and 'second' (0 to {count - 1}), "
        f"and a 'share' from 0 to 1; found {show(value)}"
    )


def read_label_studio(row: NamedCells) -> Iterator[Group]:
    """One group for each vote. `data` has been spread into the row's own columns."""
    if len(labels(row)) != 2:
        raise Malformed("the task's data needs two responses. Name them with response_a=COLUMN,response_b=COLUMN")
    votes = [
        {"winner": choice, "annotator": voter(annotation.get("completed_by"))}
        for annotation in map(record, items(row["annotations"]))
        if not annotation.get("was_cancelled")
        for result in map(record, items(annotation.get("result")))
        if result.get("type") == "pairwise" and (choice := record(result.get("value")).get("selected"))
        if choice != "none"  # the annotator took the selection back
    ]
    for vote in votes or [{}]:
        yield numbered_group({**row, **vote})


def voter(value: Any) -> Any:
    return value.get("id") if isinstance(value, dict) else value


@dataclass(frozen=True)
class Shape:
    name: str
    columns: frozenset[str]
    read: Callable[[NamedCells], Iterable[Group | Unusable]]


def shape(name: str, columns: str, read: Callable[[NamedCells], Iterable[Group | Unusable]]) -> Shape:
    return Shape(name, frozenset(columns.split()), read)


TREE = shape("OpenAssistant trees", "message_tree_id prompt", read_tree)
FLAT_TREE = shape("OpenAssistant messages", "message_id parent_id role text", read_tree)
# The first shape whose columns are all present wins. "numbered" stands for two or more response columns.
SHAPES = (
    FLAT_TREE,
    TREE,
    shape("Label Studio pairwise", "annotations data", read_label_studio),
    shape("chosen and rejected", "chosen rejected", read_pair),
    shape("groups", "prompt responses", read_group),
    shape("groups", "messages responses", read_group),
    shape("response columns", "prompt numbered", read_numbered),
    shape("response columns", "messages numbered", read_numbered),
    shape("response columns", "winner numbered", read_numbered),
    shape("conversations", "messages", read_messages),
    shape("instructions", "prompt response", read_instruction),
    shape("prompts", "prompt", read_prompt),
)


@lru_cache(maxsize=256)
def recognise(columns: tuple[str, ...]) -> Shape | None:
    present = {*columns, *(["numbered"] if len(labels(columns)) > 1 else [])}
    return next((candidate for candidate in SHAPES if candidate.columns <= present), None)


def known(name: str) -> bool:
    """Whether some shape reads a column of this name."""
    marks = name != "numbered" and any(name in candidate.columns for candidate in SHAPES)
    return marks or name in SYNONYMS or bool(NUMBERED.fullmatch(name) or VOTER.fullmatch(name))
