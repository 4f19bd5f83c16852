"""The tables of the lead's rulings. Each is appended under a number, so the store can still be read as it was."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    Boolean,
    Column,
    ColumnElement,
    Connection,
    ForeignKey,
    Index,
    Row,
    Table,
    Text,
    insert,
    select,
    update,
)

from pipeline.preferences.store.names import Voter, person
from pipeline.preferences.store.records import Ruling, RulingKind, excluded_by
from pipeline.preferences.store.schema import Number, metadata, state

rulings = Table(
    "rulings",
    metadata,
    Column("number", Number, primary_key=True, autoincrement=False),
    Column("kind", Text, nullable=False),
    Column("item", Number, ForeignKey("items.number")),  # null in an exclusion
    Column("person", Text, nullable=False),  # `names.person` of the name in an exclusion, else empty
    Column("undone", Boolean, nullable=False),
    Column("content", Text, nullable=False),
    Index("rulings_by_item", "item", "kind"),
)

# One row for each time that someone was forgotten. It says nothing of who.
erasures = Table(
    "erasures",
    metadata,
    Column("number", Number, primary_key=True, autoincrement=False),
    Column("finished", Boolean, nullable=False),  # no copy is left in free space or in the cache
)


class Standing(NamedTuple):
    by_item: dict[int, tuple[Ruling, ...]]  # the latest of each kind
    excluded: frozenset[Voter]


NONE = Standing({}, frozenset())


def append(connection: Connection, new: Sequence[tuple[int | None, Ruling]]) -> None:
    """Each comes with its item's number."""
    start = connection.execute(select(state.c.latest)).scalar_one()
    rows = [
        {"number": number, "kind": ruling.kind, "item": item, "person": person(ruling.name), "undone": ruling.undone}
        | {"content": json.dumps({field: getattr(ruling, field) for field in ("name", "ranks", "all_bad", "at")})}
        for number, (item, ruling) in enumerate(new, start + 1)
    ]
    connection.execute(insert(rulings), rows)
    connection.execute(update(state).values(latest=start + len(rows)))


def to_ruling(row: Row[Any]) -> Ruling:
    content = json.loads(row.content)
    return Ruling(row.kind, row.undone, **content | {"ranks": tuple(content["ranks"])})


def exclusions(connection: Connection, *conditions: ColumnElement[bool]) -> list[Ruling]:
    """The last ruling on each person who has had one."""
    query = select(rulings).where(rulings.c.item.is_(None), *conditions).order_by(rulings.c.number)
    return [to_ruling(row) for row in {row.person: row for row in connection.execute(query)}.values()]


def is_excluded(connection: Connection, name: str) -> bool:
    return bool(connection.scalar(select(excludes(person(name)))))


def as_of(connection: Connection, numbers: Sequence[int], until: int) -> Standing:
    so_far = rulings.c.number <= until
    last: defaultdict[int, dict[str, Ruling]] = defaultdict(dict)
    for row in connection.execute(
        select(rulings).where(rulings.c.item.in_(numbers), so_far).order_by(rulings.c.number)
    ):
        last[row.item][row.kind] = to_ruling(row)
    by_item = {item: tuple(by_kind.values()) for item, by_kind in last.items()}
    return Standing(by_item, excluded_by(exclusions(connection, so_far)))


def stands(kind: RulingKind, item: ColumnElement[int]) -> ColumnElement[bool]:
    """Whether the item has such a ruling that has not been undone."""
    return last_stands(rulings.c.item == item, rulings.c.kind == kind)


def excludes(who: str | ColumnElement[str]) -> ColumnElement[bool]:
    """`who` is `names.person` of a name."""
    return last_stands(rulings.c.item.is_(None), rulings.c.person == who)


def last_stands(*matter: ColumnElement[bool]) -> ColumnElement[bool]:
    last = select(rulings.c.undone).where(*matter)
    return last.order_by(rulings.c.number.desc()).limit(1).scalar_subquery().is_(False)
