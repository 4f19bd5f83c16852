"""Sources become a stream of groups, each with its place in a file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from pipeline.data import shapes, values
from pipeline.data.assembly import NamedCells
from pipeline.data.columns import name_columns, plain_name
from pipeline.data.files import NumberedRow, malformed
from pipeline.data.group import Group, Malformed, Unusable
from pipeline.data.sources import Part, Source, parts
from pipeline.data.trees import FLAT_COLUMNS, grow_trees
from pipeline.errors import UserError, suggest

MAX_UNREADABLE_ROWS = 100  # opening rows that may lack columns before the whole file is taken to have no known shape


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
    file_shape: shapes.Shape | None = None
    flat: list[NumberedRow] = []
    early_faults: list[tuple[int, UserError]] = []
    for line, record in part.records():
        if all(map(values.blank, record.values())):
            continue
        if isinstance(record.get("data"), dict) and "annotations" in record:
            record = record | record["data"]
        names = name_columns(tuple(record), mapping)
        row = {standard_name: record[column_name] for standard_name, column_name in names.items()}
        row_shape = shapes.recognise(tuple(names))
        if file_shape is None and (fault := unreadable(source, part.name, line, record, row_shape)):
            early_faults.append((line, fault))
            if len(early_faults) > MAX_UNREADABLE_ROWS:
                raise early_faults[0][1]
            continue
        if file_shape is None and (file_shape := row_shape):
            yield from (
                Entry(part.name, early, file_shape.name, Unusable("missing columns")) for early, _ in early_faults
            )
        assert file_shape
        if row_shape is shapes.FLAT_TREE:
            flat.append((line, {name: row.get(name) for name in FLAT_COLUMNS}))
        elif row_shape is None:
            yield Entry(part.name, line, file_shape.name, Unusable("missing columns"))
        else:
            yield from convert(part.name, line, row_shape, row, {} if row_shape is shapes.TREE else record)
    if file_shape is None and early_faults:
        raise early_faults[0][1]
    for line, root in grow_trees(part.name, flat):
        if values.blank(root["parent_id"]):
            yield from convert(part.name, line, shapes.FLAT_TREE, {"prompt": root}, {})
        else:
            yield Entry(part.name, line, shapes.FLAT_TREE.name, Unusable("the parent message is missing"))


def unreadable(
    source: Source, file: str, line: int, record: NamedCells, shape: shapes.Shape | None
) -> UserError | None:
    present = {plain_name(name) for name in record}
    for column_name in source.columns.values():
        if column_name and plain_name(column_name) not in present:
            return malformed(file, line, f"there is no column '{column_name}'. {suggest(column_name, record)}")
    if shape is None:
        found = ", ".join(values.show(name) for name in list(record)[:12])
        remedy = f"{source.path},prompt=COLUMN,response=COLUMN (or chosen= and rejected=)"
        return malformed(file, line, f"the columns {found} match no known shape. Say what they hold, as in {remedy}")
    return None


def convert(file: str, line: int, shape: shapes.Shape, row: NamedCells, columns: dict[str, Any]) -> Iterator[Entry]:
    try:
        for group in shape.read(row):
            yield Entry(file, line, shape.name, replace(group, columns=columns) if isinstance(group, Group) else group)
    except Unusable as reason:
        yield Entry(file, line, shape.name, reason)
    except Malformed as cause:
        raise malformed(file, line, cause) from None
