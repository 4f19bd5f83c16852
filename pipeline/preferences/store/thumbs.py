"""A log's thumbs as a store holds them: each on an item of its own, whose one response is the answer judged."""

from collections.abc import Iterator
from dataclasses import replace

from pipeline.data.group import Group, Malformed, Response
from pipeline.preferences.store.records import UpOrDown


def thumbs_by_turn(group: Group) -> dict[int, UpOrDown]:
    """As `align kto` reads them from the file: where two labels of one answer disagree, it is down."""
    if doubt := next(filter(None, (thumb.doubt for thumb in group.thumbs)), None):
        raise Malformed(doubt)
    if group.doubt:
        return {}
    return {
        turn: "up" if is_up else "down" for turn, is_up, _ in sorted(group.thumbs, key=lambda thumb: not thumb.is_up)
    }


def unmarked(response: Response) -> Response:
    """The reader gives a disliked turn the weight 0. In a store its vote says that, and may change."""
    return replace(response, message={name: value for name, value in response.message.items() if name != "weight"})


def earlier_answers(group: Group) -> Iterator[tuple[int, Group]]:
    """Each of the assistant's turns in the prompt, as the response to the conversation before it."""
    opening = [message["role"] for message in group.prompt].index("user")
    for turn, message in enumerate(group.prompt):
        if turn > opening and message["role"] == "assistant":
            answer = unmarked(Response(message))
            yield turn, replace(group, prompt=group.prompt[:turn], responses=[answer], comparisons=(), all_bad=False)
