"""The lead's rulings in the database. Each is appended under a number, so the store can still be read as it was."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, select

from pipeline.preferences.store.names import person
from pipeline.preferences.store.records import Ruling, RulingKind
from pipeline.preferences.store.schema import rulings
from pipeline.preferences.store.table_rows import append_numbered


def append(connection: Connection, new: Sequence[tuple[int | None, Ruling]]) -> None:
    """Each comes with its item's number."""
    append_numbered(connection, rulings, [ruling_row(item, ruling) for item, ruling in new])


def ruling_row(item: int | None, ruling: Ruling) -> dict[str, Any]:
    plain = {"kind": ruling.kind, "item": item, "person": person(ruling.name), "undone": ruling.undone}
    content = {field: getattr(ruling, field) for field in ("name", "ranks", "all_bad", "at")}
    return plain | {"content": json.dumps(content)}


def to_ruling(row: Row[Any]) -> Ruling:
    content = json.loads(row.content)
    return Ruling(row.kind, row.undone, **content | {"ranks": tuple(content["ranks"])})


def exclusions(connection: Connection, until: int | None = None) -> list[Ruling]:
    """The last ruling on each person who has had one."""
    so_far = [] if until is None else [rulings.c.number <= until]
    query = select(rulings).where(rulings.c.item.is_(None), *so_far).order_by(rulings.c.number)
    return [to_ruling(row) for row in {row.person: row for row in connection.execute(query)}.values()]


def latest(connection: Connection, numbers: Sequence[int], until: int) -> dict[int, tuple[Ruling, ...]]:
    """By item, its last ruling of each kind."""
    query = select(rulings).where(rulings.c.item.in_(numbers), rulings.c.number <= until)
    last: defaultdict[int, dict[str, Ruling]] = defaultdict(dict)
    for row in connection.execute(query.order_by(rulings.c.number)):
        last[row.item][row.kind] = to_ruling(row)
    return {item: tuple(by_kind.values()) for item, by_kind in last.items()}


def stands(kind: RulingKind, item: ColumnElement[int]) -> ColumnElement[bool]:
    """Whether the item has such a ruling that has not been undone."""
    return last_stands(rulings.c.item == item, rulings.c.kind == kind)


def excludes(who: str | ColumnElement[str]) -> ColumnElement[bool]:
    """`who` is `names.person` of a name."""
    return last_stands(rulings.c.item.is_(None), rulings.c.person == who)


def last_stands(*matter: ColumnElement[bool]) -> ColumnElement[bool]:
    last = select(rulings.c.undone).where(*matter)
    return last.order_by(rulings.c.number.desc()).limit(1).scalar_subquery().is_(False)
