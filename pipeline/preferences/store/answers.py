"""One person's answers on the page. A new one replaces only an answer that its sender has seen."""

import json
import time
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select

from pipeline.errors import UserError
from pipeline.preferences.store import assignment
from pipeline.preferences.store.records import AnnotationPlan, Item, Judgment, Record, now, person
from pipeline.preferences.store.schema import items, judgments, state
from pipeline.preferences.store.store import Store, merge_page, read_plan
from pipeline.preferences.store.table_rows import to_item, to_judgment

# Every submission runs these, and building one takes longer than running it.
ITEM = select(items).where(items.c.number == bindparam("number"))
JUDGES = select(judgments.c.number, judgments.c.annotator, judgments.c.kind).where(
    judgments.c.item == bindparam("item")
)
ANY_GOLD = select(judgments.c.number).where(judgments.c.kind == "gold").limit(1)


class Status(NamedTuple):
    """What a person's next screen needs from the store."""

    plan: AnnotationPlan
    done: int
    team: assignment.Progress
    has_gold: bool
    history: list[Judgment]


class StaleAnswer(UserError):
    """The person has answered this item since the page last heard, as in another tab."""

    def __init__(self, history: list[Judgment]) -> None:
        super().__init__("You have since answered this item in another tab or on another device.")
        self.history = history


def history(connection: Connection, name: str, item: int) -> list[Judgment]:
    """This person's judgments of an item, oldest first, under any spelling of the name."""
    rows, who = connection.execute(JUDGES, {"item": item}).all(), person(name)
    numbers = [number for number, annotator, kind in rows if kind == "human" and person(annotator) == who]
    if not numbers:
        return []
    theirs = select(judgments).where(judgments.c.number.in_(numbers)).order_by(judgments.c.number)
    return [to_judgment(row) for row in connection.execute(theirs)]


def find_item(connection: Connection, number: int | None) -> Item | None:
    row = connection.execute(ITEM, {"number": number}).first()
    return to_item(row) if row else None


class Answers:
    def __init__(self, store: Store) -> None:
        self.database = store.database

    def item(self, number: int | None) -> Item | None:
        with self.database.connect() as connection:
            return find_item(connection, number)

    def is_annotator(self, name: str) -> bool:
        """Under exactly this spelling."""
        with self.database.connect() as connection:
            return connection.execute(assignment.ANNOTATOR, {"person": name}).first() is not None

    def status(self, name: str, item: Item | None) -> Status:
        with self.database.connect() as connection:
            stored = connection.execute(select(state)).one()
            annotator = connection.execute(assignment.ANNOTATOR, {"person": name}).first()
            return Status(
                plan=AnnotationPlan(**json.loads(stored.plan)),
                done=annotator.done if annotator else 0,
                team=assignment.Progress(stored.needed, stored.collected),
                has_gold=connection.scalar(ANY_GOLD) is not None,
                history=history(connection, name, item.number) if item else [],
            )

    def save(self, item: Item, judgment: Judgment, seen: Collection[str]) -> Item | None:
        """Store a judgment and lease the next item. `seen` holds the keys of the judgments that it may replace."""
        with self.database.write() as connection:
            earlier = history(connection, judgment.annotator, item.number)
            if earlier and earlier[-1].key != judgment.key:
                is_repeat = any(stored.key == judgment.key for stored in earlier)
                if is_repeat or earlier[-1].key not in seen:
                    raise StaleAnswer(earlier)
            merge_page(connection, [Record(item, [judgment])])
            plan = AnnotationPlan(**read_plan(connection))
            return find_item(connection, assignment.lease(connection, judgment.annotator, plan, time.time()))

    def undo_skip(self, name: str, item: Item, key: str) -> None:
        """Bring back the answer that a skip replaced, under a new key. If there was none, reserve the item again."""
        with self.database.write() as connection:
            earlier = history(connection, name, item.number)
            if not earlier or not earlier[-1].skipped:
                return
            if answer := last_ranking(earlier):
                again = replace(answer, annotator=name, at=now(), key=key)
                merge_page(connection, [Record(item, [again])])
            else:
                assignment.hold(connection, name, item.number, AnnotationPlan(**read_plan(connection)), time.time())


def last_ranking(history: list[Judgment]) -> Judgment | None:
    return next((judgment for judgment in reversed(history) if not judgment.skipped), None)
