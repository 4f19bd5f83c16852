"""Sources become a stream of groups, each with its place in a file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from pipeline.data import shapes, values
from pipeline.data.assembly import Row
from pipeline.data.columns import name_columns, plain_name
from pipeline.data.files import Record, malformed
from pipeline.data.group import Group, Malformed, Unusable
from pipeline.data.sources import Part, Source, parts
from pipeline.data.trees import FLAT_COLUMNS, grow_trees
from pipeline.errors import UserError, suggest

PATIENCE = 100  # opening rows that may lack columns before the whole file is taken to have no known shape


@dataclass(frozen=True, slots=True)
class Entry:
    """A group, or the reason why a row gave none."""

    file: str
    line: int
    shape: str
    content: Group | Unusable


def read(sources: Sequence[Source]) -> Iterator[Entry]:
    for source in sources:
        entries = islice(chain.from_iterable(read_part(source, part) for part in parts(source)), source.limit)
        if (first := next(entries, None)) is None:
            raise UserError(f"{source.path} holds no rows. Give a file with data.")
        yield first
        yield from entries


def read_part(source: Source, part: Part) -> Iterator[Entry]:
    mapping = tuple(source.columns.items())
    shape: shapes.Shape | None = None
    flat: list[Record] = []
    doubts: list[tuple[int, UserError]] = []
    for line, record in part.records():
        if all(map(values.blank, record.values())):
            continue
        if isinstance(record.get("data"), dict) and "annotations" in record:
            record = record | record["data"]
        names = name_columns(tuple(record), mapping)
        row = {ours: record[theirs] for ours, theirs in names.items()}
        own = shapes.recognise(tuple(names))
        if shape is None and (fault := unreadable(source, part.name, line, record, own)):
            doubts.append((line, fault))
            if len(doubts) > PATIENCE:
                raise doubts[0][1]
            continue
        if shape is None and (shape := own):
            yield from (Entry(part.name, early, shape.name, Unusable("missing columns")) for early, _ in doubts)
        assert shape
        if own is shapes.FLAT_TREE:
            flat.append((line, {name: row.get(name) for name in FLAT_COLUMNS}))
        elif own is None:
            yield Entry(part.name, line, shape.name, Unusable("missing columns"))
        else:
            yield from convert(part.name, line, own, row, {} if own is shapes.TREE else record)
    if shape is None and doubts:
        raise doubts[0][1]
    for line, root in grow_trees(part.name, flat):
        if values.blank(root["parent_id"]):
            yield from convert(part.name, line, shapes.FLAT_TREE, {"prompt": root}, {})
        else:
            yield Entry(part.name, line, shapes.FLAT_TREE.name, Unusable("the parent message is missing"))


def unreadable(source: Source, file: str, line: int, record: Row, own: shapes.Shape | None) -> UserError | None:
    present = {plain_name(name) for name in record}
    for theirs in source.columns.values():
        if theirs and plain_name(theirs) not in present:
            return malformed(file, line, f"there is no column '{theirs}'. {suggest(theirs, record)}")
    if own is None:
        found = ", ".join(values.show(name) for name in list(record)[:12])
        remedy = f"{source.path},prompt=COLUMN,response=COLUMN (or chosen= and rejected=)"
        return malformed(file, line, f"the columns {found} match no known shape. Say what they hold, as in {remedy}")
    return None


def convert(file: str, line: int, shape: shapes.Shape, row: Row, columns: dict[str, Any]) -> Iterator[Entry]:
    try:
        for group in shape.read(row):
            yield Entry(file, line, shape.name, replace(group, columns=columns) if isinstance(group, Group) else group)
    except Unusable as reason:
        yield Entry(file, line, shape.name, reason)
    except Malformed as cause:
        raise malformed(file, line, cause) from None
