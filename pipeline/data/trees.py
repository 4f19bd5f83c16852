"""OpenAssistant's conversation trees, nested or as flat messages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pipeline.data import limits, values
from pipeline.data.assembly import NamedCells, build, ranking, responses
from pipeline.data.group import Group, Malformed, Message, Unusable
from pipeline.data.text_files import NumberedRow, malformed
from pipeline.data.values import items, record

FLAT_COLUMNS = ("message_id", "parent_id", "role", "text", "rank", "deleted", "review_result")


def withdrawn(node: NamedCells) -> bool:
    return bool(node.get("deleted")) or node.get("review_result") is False


def read_tree(row: NamedCells) -> Iterator[Group | Unusable]:
    """One group for each answered message of a tree."""
    root = record(row["prompt"])
    if withdrawn(root):
        raise Unusable("deleted or rejected in review")
    pending: list[tuple[list[Message], NamedCells]] = [([], root)]
    while pending:
        before, node = pending.pop()
        if len(before) >= limits.MESSAGES:
            raise Malformed(f"the conversation has more messages than the limit of {limits.MESSAGES:,}")
        replies = [reply for reply in map(record, items(node.get("replies"))) if not withdrawn(reply)]
        try:
            turn = values.message({"role": node.get("role"), "content": node.get("text")})
            pending.extend(([*before, turn], reply) for reply in reversed(replies))
            if turn["role"] == "assistant":
                turn["weight"] = 0  # it is a response in a group of its own, and may have lost there
            elif replies or not before:
                listed = responses([reply.get("text") for reply in replies])
                votes = ranking([reply.get("rank") for reply in replies], len(replies), lowest_wins=True)
                yield build({}, [*before, turn], listed, comparisons=votes)
        except Unusable as reason:
            yield reason


def grow_trees(file: str, flat: Sequence[NumberedRow]) -> list[NumberedRow]:
    """Link OpenAssistant's flat messages, which come in any order, and return those with no parent in the file."""
    replies = defaultdict(list)
    seen = set()
    for line, node in flat:
        try:
            name, review = values.text(node["message_id"]), node["review_result"]
            node |= {
                "deleted": values.truth(node["deleted"]),
                "review_result": values.blank(review) or values.truth(review),
            }
            replies[values.text(node["parent_id"])].append(node)
        except (Malformed, Unusable) as cause:
            raise malformed(file, line, cause) from None
        if not name or name in seen:
            raise malformed(file, line, f"the message id {values.show(name)} is empty or used twice")
        seen.add(name)
        node["replies"] = replies[name]
    roots = [(line, node) for line, node in flat if values.text(node["parent_id"]) not in seen]
    reached = [node for _, node in roots]
    for node in reached:
        reached += node["replies"]
    if len(reached) < len(flat):
        linked = set(map(id, reached))
        line = next(line for line, node in flat if id(node) not in linked)
        raise malformed(file, line, "following this message's parent_id leads in a circle")
    return roots
