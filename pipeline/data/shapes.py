"""The shapes that data sets come in. A shape is the columns that mark it and a function from a row to groups."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from pipeline.data import limits, values
from pipeline.data.group import (
    Comparison,
    Group,
    Malformed,
    Message,
    Response,
    Unusable,
    assistant,
    from_scores,
    user,
)
from pipeline.data.values import blank, items, numeric, record, show, text

Row = Mapping[str, Any]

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
    "winner": ("winner", "preference", "preferred"),
    "annotator": ("annotator",),
    "history": ("history",),
}
NUMBERED = re.compile(r"(response|answer|completion|output|rank|score)_?([a-z](?<=_.)|\d{1,3})")
TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
TIES = ("tie", "draw", "equal", "both", "same")
BAD_TIES = ("tie_bothbad", "both_bad", "all_bad", "neither")
LAST_TURN_DIFFERS = "transcripts differ before the last turn"


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


@lru_cache(maxsize=256)
def name_columns(header: tuple[str, ...], mapping: tuple[tuple[str, str], ...] = ()) -> dict[str, str]:
    """Our name for each column of a header, mapped to its name in the file."""
    free = {plain_name(name): name for name in header}
    named = {ours: free.pop(plain_name(theirs)) for ours, theirs in mapping if plain_name(theirs) in free}
    for ours, synonyms in SYNONYMS.items():
        if ours not in named and (found := next((name for name in synonyms if name in free), None)):
            named[ours] = free.pop(found)
    for name, original in free.items():
        if match := NUMBERED.fullmatch(name):
            name = f"{match[1] if match[1] in ('rank', 'score') else 'response'}_{match[2]}"
        named.setdefault(name, original)
    return named


def labels(columns: Iterable[str]) -> list[str]:
    """The suffixes of the numbered response columns, in order: a, b or 1, 2, 3."""
    found = [name[9:] for name in columns if name.startswith("response_") and NUMBERED.fullmatch(name)]
    return sorted(found, key=lambda label: (len(label), label))


def transcript(dialogue: str) -> list[Message]:
    """Split at turns. A marker that repeats the current speaker is part of what that speaker said."""
    turns: list[Message] = []
    markers = list(TURN.finditer(dialogue))
    for marker, end in zip(markers, [*(later.start() for later in markers[1:]), len(dialogue)], strict=True):
        role = values.ROLES[marker[1].lower()]
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += dialogue[marker.start() : end]
        else:
            turns.append({"role": role, "content": dialogue[marker.end() : end]})
    return values.messages(turns)


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def conversation(value: Any) -> list[Message] | None:
    """The turns in a cell, or None if it holds plain text."""
    if isinstance(value, dict) and "messages" in value:
        value = value["messages"]
    if values.holds_messages(value):
        return values.messages(value)
    return transcript(value) if is_transcript(value) else None


def build(row: Row, turns: list[Message] | None, responses: Sequence[Response] = (), **fields: Any) -> Group:
    """A group whose prompt is `turns`, or else whatever the row's prompt columns hold."""
    prompt = row.get("prompt")
    if turns is None and (turns := conversation(prompt)) and turns[-1] == assistant(""):
        turns.pop()  # a transcript that ends on the bare "Assistant:" cue
    conversational = turns is not None
    if turns is None:
        parts = [text(part) for part in (prompt, context(row.get("input"))) if not blank(part)]
        turns = [*history(row.get("history")), user("\n\n".join(parts))]
    if not blank(row.get("system")) and not any(turn["role"] == "system" for turn in turns):
        turns = [{"role": "system", "content": text(row["system"])}, *turns]
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        raise Unusable("no prompt")
    if turns[-1]["role"] == "assistant":
        raise Unusable("the prompt ends with the assistant's turn")
    return Group(
        turns,
        responses,
        tools=values.tools(prompt.get("tools") if isinstance(prompt, dict) else row.get("tools")),
        conversational=conversational or len(turns) > 1,
        annotator=text(row.get("annotator")).strip() or None,
        **fields,
    )


def context(value: Any) -> Any:
    return "\n\n".join(map(text, value)) if isinstance(value, list) else value


def history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges, as [question, answer] pairs."""
    exchanges = items(value)
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
        raise Malformed(f"expected a history of [question, answer] pairs, found {show(value)}")
    return values.messages([turn for asked, said in exchanges for turn in (user(asked), assistant(said))])


def response(value: Any) -> Response:
    if not values.holds_messages(value):
        return Response(assistant(text(value)))
    parsed = values.structure(value)
    if isinstance(parsed, list):
        if len(parsed) > 1:
            raise Unusable("a response of several turns")
        parsed = parsed[0]
    if not isinstance(parsed, dict):
        return Response(assistant(text(parsed)))
    if not parsed.keys() & {"content", "value", "tool_calls", "text", "response"}:
        raise Malformed(f"expected a response as text or with 'content', found {show(parsed)}")
    defaults = {"from": "assistant", "value": parsed.get("text", parsed.get("response"))}
    message = values.message(defaults | parsed)
    if message["role"] != "assistant":
        raise Unusable("a response that is not the assistant's")
    finished = parsed.get("finished") is None or values.truth(parsed["finished"])
    return Response(message, finished, tuple(map(text, items(parsed.get("flags")))))


def responses(listed: Sequence[Any]) -> list[Response]:
    if len(listed) > limits.RESPONSES:
        raise Malformed(f"the row has {len(listed):,} responses, and the limit is {limits.RESPONSES}")
    return [response(value) for value in listed]


def ranking(marks: Sequence[Any], count: int, lowest_wins: bool) -> list[Comparison]:
    if len(marks) != count:
        raise Malformed(f"there are {count} responses but {len(marks)} {'ranks' if lowest_wins else 'scores'}")
    return from_scores([-mark if lowest_wins and mark is not None else mark for mark in map(numeric, marks)])


def read_prompt(row: Row) -> Iterator[Group]:
    turns = conversation(row["prompt"])
    yield from read_messages({**row, "messages": turns}) if turns else [build(row, None)]


def read_instruction(row: Row) -> Iterator[Group]:
    # In TRL's unpaired preferences, a false label marks a completion as one to avoid.
    bad = str(row.get("label")).strip().lower() == "false" or values.truth(row.get("all_bad"))
    if isinstance(row["response"], list) and len(row["response"]) > 1 and isinstance(row["response"][0], dict):
        turns = build(row, None).prompt + values.messages(row["response"])
        yield from (replace(group, all_bad=bad) for group in read_messages({**row, "messages": turns}))
    else:
        yield build(row, None, [response(row["response"])], all_bad=bad)


def read_messages(row: Row) -> Iterator[Group]:
    turns = values.messages(row["messages"])
    last = max((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
    if last is None:
        yield build(row, turns, [response(row["response"])] if "response" in row else [])
    elif "response" in row and last < len(turns) - 1:
        yield build(row, turns, [response(row["response"])])
    else:
        yield build(row, turns[:last], [Response(turns[last])])


def read_pair(row: Row) -> Iterator[Group]:
    sides = [row["chosen"], row["rejected"]]
    scores = [numeric(row.get(name)) for name in ("score_chosen", "score_rejected")]
    votes = [Comparison(0, 1, 0.5 if scores[0] is not None and scores[0] == scores[1] else 1.0)]
    chosen, rejected = (conversation(side) or [] for side in sides)
    if any(turn["role"] == "user" for turn in chosen + rejected):
        if not chosen or not rejected or "user" in (chosen[-1]["role"], rejected[-1]["role"]):
            raise Unusable("no response")
        if chosen[:-1] != rejected[:-1]:
            raise Unusable(LAST_TURN_DIFFERS)
        yield build(row, chosen[:-1], responses([chosen[-1], rejected[-1]]), comparisons=votes)
    elif "prompt" in row or "messages" in row:
        yield build(row, values.messages(row.get("messages")) or None, responses(sides), comparisons=votes)
    else:
        prompt = common_opening(*map(text, sides))
        endings = [text(side)[len(prompt) :] for side in sides]
        yield build({**row, "prompt": prompt}, None, responses(endings), comparisons=votes)


def common_opening(first: str, second: str) -> str:
    """The prompt of two plain texts: their common lines, else their common sentences, else their common words."""
    same = next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
    for boundary in (r"\n", r"(?<=[.?!:])\s", r"\s"):
        if ends := [match.start() for match in re.finditer(boundary, first[:same]) if match.start()]:
            return first[: ends[-1]]
    return ""


def read_numbered(row: Row) -> Iterator[Group]:
    """One column for each response, with a winner or with a rank or score column each."""
    names = labels(row)
    listed = responses([row[f"response_{name}"] for name in names])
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
    turns = values.messages(row.get("messages")) or None
    yield build(row, turns, listed, comparisons=votes, all_bad=verdict in BAD_TIES)


def winner(verdict: str, names: list[str], written: Any) -> int:
    """A number counts only if the columns carry it: beside `a` and `b`, 1 could mean either."""
    label = re.sub(r"^(response|answer|completion|output|model)_?", "", verdict)
    sides = {"left": 0, "first": 0, "a": 0, "right": 1, "second": 1, "b": 1} if len(names) == 2 else {}
    if str(written).strip().startswith("-") or (label not in names and label not in sides):
        raise Malformed(f"the winner {show(written)} names no response. Write one of {', '.join(names)} or tie")
    return names.index(label) if label in names else sides[label]


def read_group(row: Row) -> Iterator[Group]:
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
        votes = from_scores([own_score(value) if isinstance(value, dict) else None for value in listed])
    turns = values.messages(row.get("messages")) or None
    yield build(row, turns, parsed, comparisons=votes, all_bad=values.truth(row.get("all_bad")))


def own_score(entry: Row) -> float | None:
    """A score inside a response. UltraFeedback's mean of aspect ratings is sounder than its overall score."""
    for name in ("score", "fine-grained_score", "overall_score"):
        if (score := numeric(entry.get(name))) is not None:
            return score
    rank = numeric(entry.get("rank"))
    return None if rank is None else -rank


def comparison(value: Any, count: int) -> Comparison:
    fields = [value.get(name) for name in Comparison._fields] if isinstance(value, dict) else items(value)
    first, second, share = map(numeric, fields) if len(fields) == 3 else (None, None, None)
    if first is not None and second is not None and share is not None:
        if first in range(count) and second in range(count) and first != second and 0 <= share <= 1:
            return Comparison(int(first), int(second), share)
    raise Malformed(
        f"a comparison needs two different responses, 'first' and 'second' (0 to {count - 1}), "
        f"and a 'share' from 0 to 1; found {show(value)}"
    )


def read_tree(row: Row) -> Iterator[Group | Unusable]:
    """One group for each answered message of an OpenAssistant tree."""
    pending: list[tuple[list[Message], Row]] = [([], record(row["prompt"]))]
    while pending:
        before, node = pending.pop()
        if node.get("deleted") or node.get("review_result") is False:
            continue
        turn = values.message({"role": node.get("role"), "content": node.get("text")})
        replies = [record(reply) for reply in items(node.get("replies"))]
        replies = [reply for reply in replies if not reply.get("deleted") and reply.get("review_result") is not False]
        if turn["role"] == "assistant":
            turn["weight"] = 0  # it is a response in a group of its own, and may have lost there
        elif replies or not before:
            listed = responses([reply.get("text") for reply in replies])
            votes = ranking([reply.get("rank") for reply in replies], len(replies), lowest_wins=True)
            try:
                yield build({}, values.messages([*before, turn]), listed, comparisons=votes)
            except Unusable as reason:
                yield reason
        pending.extend(([*before, turn], reply) for reply in reversed(replies))


def read_label_studio(row: Row) -> Iterator[Group]:
    """One group for each vote. `data` has been spread into the row's own columns."""
    if len(labels(row)) != 2:
        raise Malformed("the task's data needs two responses. Name them with response_a=COLUMN,response_b=COLUMN")
    votes = [
        {"winner": "tie" if choice == "none" else choice, "annotator": voter(annotation.get("completed_by"))}
        for annotation in map(record, items(row["annotations"]))
        if not annotation.get("was_cancelled")
        for result in map(record, items(annotation.get("result")))
        if result.get("type") == "pairwise" and (choice := record(result.get("value")).get("selected"))
    ]
    for vote in votes or [{}]:
        yield from read_numbered({**row, **vote})


def voter(value: Any) -> Any:
    return value.get("id") if isinstance(value, dict) else value


@dataclass(frozen=True)
class Shape:
    name: str
    columns: frozenset[str]
    read: Callable[[Row], Iterable[Group | Unusable]]


def shape(name: str, columns: str, read: Callable[[Row], Iterable[Group | Unusable]]) -> Shape:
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
    return marks or name in SYNONYMS or bool(NUMBERED.fullmatch(name))
