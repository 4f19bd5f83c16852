"""The store: items and an append-only log of judgments, in a SQLite file or in PostgreSQL."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any, NamedTuple, Self, TypeVar

from sqlalchemy import ColumnElement, Connection, Row, func, insert, select, update

from pipeline.data.group import Comparison, Group, Response
from pipeline.data.values import show
from pipeline.errors import UserError
from pipeline.preferences.store import assignment
from pipeline.preferences.store.database import Database, Mode
from pipeline.preferences.store.records import AnnotationPlan, Item, Judgment, Kind, Record, fingerprint, spellings
from pipeline.preferences.store.schema import annotators, items, judgments, queue, state

T = TypeVar("T")

PAGE = 500  # rows in one query. A long read is many short ones, so that it never keeps a file's writers waiting.


class Added(NamedTuple):
    items: int
    judgments: int


class IdTaken(UserError):
    """One id for two different items."""


class Store:
    """`read` changes nothing, `write` needs a store that exists, and `create` makes one if there is none."""

    def __init__(self, address: str | os.PathLike[str], mode: Mode = "read") -> None:
        self.database = Database(os.fspath(address), mode)
        self.name = self.database.name  # without the password

    def __repr__(self) -> str:
        return f"Store({self.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.engine.dispose()

    def add(self, new: Iterable[Item]) -> int:
        """Add the items that are not here yet, all or none, and return how many that was."""
        return self.merge(map(Record, new)).items

    def submit(self, item: Item, judgment: Judgment) -> bool:
        """Returns once the judgment is stored: True, or False if its key was stored before."""
        return bool(self.merge([Record(item, [judgment])]).judgments)

    def merge(self, records: Iterable[Record], plan: dict[str, Any] | None = None) -> Added:
        """Add the items and judgments that are new, all or none. `plan` fills in what the lead has not set."""
        with self.database.write() as connection:
            counts = [merge_page(connection, page) for page in pages(records)]
            if plan:
                write_plan(connection, plan | read_plan(connection))
            if len(counts) > 1 and not self.database.is_file:
                connection.exec_driver_sql(
                    "ANALYZE items, judgments, queue"
                )  # else queries are planned for empty tables
        return Added(sum(count.items for count in counts), sum(count.judgments for count in counts))

    def latest(self) -> int:
        """The number of the last item or judgment. Reading with it as `until` always gives the same records."""
        with self.database.connect() as connection:
            return int(connection.execute(select(state.c.latest)).scalar_one())

    def existing(self, ids: Iterable[str]) -> set[str]:
        """Those of the ids that name an item here."""
        found: set[str] = set()
        for page in pages(ids):
            with self.database.connect() as connection:
                found.update(connection.scalars(select(items.c.id).where(items.c.id.in_(page))))
        return found

    def records(self, collection: str | None = None, until: int | None = None) -> Iterator[Record]:
        """Items with their judgments, oldest first. None is every collection, and "" the items for training."""
        last = self.latest() if until is None else until
        chosen = [] if collection is None else [items.c.collection == collection]
        after = 0
        while page := self.page(last, items.c.number > after, *chosen):
            yield from page
            after = page[-1].item.number

    def record(self, number: int) -> Record:
        return self.page(self.latest(), items.c.number == number)[0]

    def page(self, until: int, *conditions: ColumnElement[bool]) -> list[Record]:
        with self.database.connect() as connection:
            items_query = select(items).where(items.c.number <= until, *conditions).order_by(items.c.number).limit(PAGE)
            rows = connection.execute(items_query).all()
            votes_query = select(judgments).where(judgments.c.item.in_([row.number for row in rows]))
            votes = connection.execute(votes_query).all()
        given = defaultdict(list)
        for vote in sorted(votes, key=lambda vote: vote.number):
            if vote.number <= until:
                given[vote.item].append(to_judgment(vote))
        return [Record(to_item(row), given[row.number]) for row in rows]

    def unjudged(self, judge: str) -> Iterator[Item]:
        """Items of two or more responses that this judge has not judged. It is safe to submit while iterating."""
        for record in self.records(""):
            judged = any(judgment.voter == ("model", judge) for judgment in record.judgments)
            if len(record.item.group.responses) > 1 and not judged:
                yield record.item

    def judges(self) -> list[tuple[Kind, str]]:
        """Every person and model with a judgment here."""
        with self.database.connect() as connection:
            rows = connection.execute(select(judgments.c.kind, judgments.c.annotator).distinct())
            return sorted((kind, name) for kind, name in rows if name and kind != "gold")

    def chosen_plan(self) -> dict[str, Any]:
        """The parts of the plan that the lead has set."""
        with self.database.connect() as connection:
            return read_plan(connection)

    def plan(self) -> AnnotationPlan:
        return AnnotationPlan(**self.chosen_plan())

    def configure(self, **changes: Any) -> None:
        with self.database.write() as connection:
            write_plan(connection, read_plan(connection) | changes)

    def progress(self) -> assignment.Progress:
        with self.database.connect() as connection:
            return assignment.Progress(*connection.execute(select(state.c.needed, state.c.collected)).one())

    def lease(self, annotator: str, now: float | None = None, answered: Record | None = None) -> Item | None:
        """The item that this person should rank now. It stays theirs until they answer or the lease runs out.

        `answered` is stored first, in the same transaction, since waiting for the disk is most of the cost.
        """
        with self.database.write() as connection:
            if answered:
                merge_page(connection, [answered])
            plan = AnnotationPlan(**read_plan(connection))
            number = assignment.lease(connection, annotator, plan, time.time() if now is None else now)
            row = connection.execute(select(items).where(items.c.number == number)).first()
        return None if row is None else to_item(row)

    def renew(self, annotator: str, now: float | None = None) -> None:
        with self.database.write() as connection:
            assignment.renew(
                connection, annotator, AnnotationPlan(**read_plan(connection)), time.time() if now is None else now
            )

    def done(self) -> dict[str, int]:
        """How many items each person has ranked."""
        with self.database.connect() as connection:
            return {row.name: row.done for row in connection.execute(select(annotators))}

    def trail(self, annotator: str) -> list[int]:
        """The numbers of the items that this person answered on the page, in the order in which they first came."""
        answered_on_page = (
            judgments.c.kind == "human",
            judgments.c.annotator == annotator,
            judgments.c.shown.is_not(None),
        )
        query = select(judgments.c.item).where(*answered_on_page).group_by(judgments.c.item)
        with self.database.connect() as connection:
            return list(connection.scalars(query.order_by(func.min(judgments.c.number))))


def pages(values: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(values)
    while page := list(islice(rest, PAGE)):
        yield page


def read_plan(connection: Connection) -> dict[str, Any]:
    return dict(json.loads(connection.execute(select(state.c.plan)).scalar_one()))


def write_plan(connection: Connection, chosen: dict[str, Any]) -> None:
    progress = assignment.progress(connection, AnnotationPlan(**chosen))
    connection.execute(update(state).values(plan=json.dumps(chosen, sort_keys=True), **asdict(progress)))
    assignment.reopen(connection)


def merge_page(connection: Connection, records: Sequence[Record]) -> Added:
    start = connection.execute(select(state)).one()
    latest = start.latest
    stored = select(items).where(items.c.id.in_({record.item.id for record in records}))
    known = {row.id: to_item(row) for row in connection.execute(stored)}
    offered = [judgment.key for record in records for judgment in record.judgments]
    keys = {
        key
        for page in pages(offered)
        for key in connection.scalars(select(judgments.c.key).where(judgments.c.key.in_(page)))
    }
    new_items: list[Item] = []
    new_judgments: list[tuple[int, Judgment]] = []
    for record in records:
        if record.item.id not in known:
            latest += 1
            known[record.item.id] = replace(record.item, number=latest)
            new_items.append(known[record.item.id])
        item = known[record.item.id]
        index = positions(record.item, item)
        for judgment in record.judgments:
            judgment.check(len(index))
            if judgment.key not in keys:
                keys.add(judgment.key)
                latest += 1
                new_judgments.append((item.number, replace(judgment.renumbered(index), number=latest)))
    if latest == start.latest:
        return Added(0, 0)
    plan, touched = AnnotationPlan(**json.loads(start.plan)), queue.c.item.in_([item.number for item in known.values()])
    before = assignment.progress(connection, plan, touched)
    if new_items:
        connection.execute(insert(items), [item_row(item) for item in new_items])
        assignment.enqueue(connection, new_items)
    if new_judgments:
        assignment.count(connection, new_judgments)
        connection.execute(insert(judgments), [judgment_row(item, judgment) for item, judgment in new_judgments])
    after = assignment.progress(connection, plan, touched)
    needed, collected = after.needed - before.needed, after.collected - before.collected
    connection.execute(
        update(state).values(latest=latest, needed=start.needed + needed, collected=start.collected + collected)
    )
    return Added(len(new_items), len(new_judgments))


def positions(offered: Item, stored: Item) -> list[int]:
    """Where each response of an offered item stands in the stored item of that id."""
    if offered.group is stored.group:
        return list(range(len(stored.group.responses)))
    if fingerprint(offered.group) != fingerprint(stored.group) or offered.collection != stored.collection:
        raise IdTaken(f"The id {show(offered.id)} already names another item. Give each item an id of its own.")
    free = defaultdict(list)
    for index, spelling in enumerate(spellings(stored.group)):
        free[spelling].append(index)
    return [free[spelling].pop(0) for spelling in spellings(offered.group)]


def item_row(item: Item) -> dict[str, Any]:
    group = item.group
    responses = [{"message": response.message, "finished": response.finished} for response in group.responses]
    content = {"prompt": group.prompt, "responses": responses, "tools": group.tools, "columns": group.columns}
    return {
        "number": item.number,
        "id": item.id,
        "collection": item.collection,
        "content": json.dumps(content | {"conversational": group.conversational}),
        "origins": json.dumps(item.origins),
    }


def to_item(row: Row[Any]) -> Item:
    content = json.loads(row.content)
    group = Group(**content | {"responses": [Response(**response) for response in content["responses"]]})
    return Item(row.id, group, tuple(json.loads(row.origins)), row.collection, row.number)


def judgment_row(item: int, judgment: Judgment) -> dict[str, Any]:
    answer = {name: getattr(judgment, name) for name in ("comparisons", "all_bad", "flags", "written", "comment")}
    plain = {name: getattr(judgment, name) for name in ("number", "key", "kind", "annotator", "at", "seconds")}
    shown = json.dumps(judgment.shown) if judgment.shown else None
    return plain | {"item": item, "skipped": judgment.skipped, "shown": shown, "answer": json.dumps(answer)}


def to_judgment(row: Row[Any]) -> Judgment:
    answer = json.loads(row.answer)
    answer["comparisons"] = [Comparison(*comparison) for comparison in answer["comparisons"]]
    answer["flags"] = [tuple(flag) for flag in answer["flags"]]
    plain = {name: getattr(row, name) for name in ("number", "key", "kind", "annotator", "at", "seconds", "skipped")}
    return Judgment(**answer, **plain, shown=json.loads(row.shown or "[]"))
