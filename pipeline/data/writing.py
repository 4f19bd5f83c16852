"""Groups as JSON, in the three shapes that the pipeline writes."""

from collections.abc import Callable

from pipeline.console import Json
from pipeline.data.group import JUDGE_VERSION, Group, Response, Unusable, assistant, from_scores, standings
from pipeline.data.uses import Use, without_doubt


def response_json(response: Response) -> str | Json:
    if response.message == assistant(response.text) and response.finished and not response.flags:
        return response.text
    return response.message | {"finished": response.finished, "flags": list(response.flags)}


def group_json(group: Group) -> Json:
    """Comparisons are written as ranks wherever ranks say exactly the same."""
    is_plain = not group.conversational and len(group.prompt) == 1
    row: Json = {"prompt": group.prompt[0]["content"] if is_plain else group.prompt}
    row["responses"] = [response_json(response) for response in group.responses]
    if group.comparisons:
        shares = standings(len(group.responses), group.comparisons)
        in_order = [(i, j, share) if i < j else (j, i, 1 - share) for i, j, share in group.comparisons]
        if None not in shares and sorted(in_order) == from_scores(shares):
            row["ranks"] = [1 + sum((other or 0) > (share or 0) for other in shares) for share in shares]
        else:
            row["comparisons"] = [comparison._asdict() for comparison in group.comparisons]
    extras = {"all_bad": group.all_bad, "annotator": group.annotator}
    return row | rendering_json(group) | {name: value for name, value in extras.items() if value}


def rendering_json(group: Group) -> Json:
    """What the chat template needs beside the messages."""
    extras = {"tools": group.tools, "chat_template_kwargs": group.chat_template_kwargs}
    return {name: value for name, value in extras.items() if value}


def to_messages(group: Group) -> list[Json]:
    answer = group.responses[0].message
    if group.prompt[-1]["role"] == "assistant":  # only a prompt and a completion can say that this start is given
        return [{"prompt": group.prompt, "completion": [answer]} | rendering_json(group)]
    return [{"messages": [*group.prompt, answer]} | rendering_json(group)]


def to_pairs(group: Group) -> list[Json]:
    """A pair cannot hold a tie, or say that a response was cut off, so those comparisons give no row."""
    rows = []
    for first, second, share in group.comparisons:
        chosen, rejected = (group.responses[index] for index in ((first, second) if share > 0.5 else (second, first)))
        if share != 0.5 and chosen.finished and rejected.finished:
            pair = {"prompt": group.prompt, "chosen": [chosen.message], "rejected": [rejected.message]}
            rows.append(pair | rendering_json(group))
    if not rows:
        raise Unusable("only ties or unfinished responses")
    return rows


def to_groups(group: Group) -> list[Json]:
    needs_mark = group.model_labelled and not JUDGE_VERSION.search(group.annotator or "")  # else the name says it
    return [group_json(without_doubt(group)) | ({"labelled_by": "model"} if needs_mark else {})]


WRITERS: dict[str, tuple[Use, Callable[[Group], list[Json]]]] = {
    "messages": ("demonstrations", to_messages),
    "pairs": ("preferences", to_pairs),
    "groups": ("groups", to_groups),
}
