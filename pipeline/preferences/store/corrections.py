"""Changes to a stored item. Each is appended under a number, so the store can still be read as it was before."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, Row, select

from pipeline.data.columns import plain_name
from pipeline.preferences.store.records import Item
from pipeline.preferences.store.schema import corrections, items
from pipeline.preferences.store.table_rows import append_numbered, to_item


def as_text(columns: dict[str, Any]) -> dict[str, str]:
    """Equal for columns that have only been through a CSV file."""
    return {name: str(value) for name, value in columns.items() if value not in (None, "")}


def with_new_columns(offered: Iterable[tuple[Item, dict[str, Any]]]) -> Iterator[Item]:
    """The items that these values change, with them. A column keeps the first spelling of its name."""
    for item, values in offered:
        old = item.group.columns
        spelling = {plain_name(name): name for name in old}
        new = old | {spelling.get(plain_name(name), name): value for name, value in values.items()}
        if as_text(new) != as_text(old):
            yield replace(item, group=replace(item.group, columns=new))


def unseen(connection: Connection, changed: Sequence[Item]) -> list[Item]:
    """Those whose columns are not as they once were."""
    numbers = [item.number for item in changed]
    first = connection.execute(select(items).where(items.c.number.in_(numbers)))
    past = {row.number: [as_text(to_item(row).group.columns)] for row in first}
    for row in connection.execute(select(corrections).where(corrections.c.item.in_(numbers))):
        past[row.item].append(as_text(json.loads(row.content)))
    return [item for item in changed if as_text(item.group.columns) not in past[item.number]]


def append(connection: Connection, changed: Sequence[Item]) -> None:
    def row(item: Item) -> dict[str, Any]:
        return {"item": item.number, "content": json.dumps(item.group.columns), "retired": item.retired}

    append_numbered(connection, corrections, list(map(row, changed)))


def latest(connection: Connection, numbers: Sequence[int], until: int) -> dict[int, Row[Any]]:
    """By item."""
    query = select(corrections).where(corrections.c.item.in_(numbers), corrections.c.number <= until)
    return {row.item: row for row in connection.execute(query.order_by(corrections.c.number))}
