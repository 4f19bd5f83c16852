"""One person's answers on the page. A new one replaces only an answer that its sender has seen."""

import time
from collections.abc import Collection
from dataclasses import replace

from sqlalchemy import Connection, select

from pipeline.errors import UserError
from pipeline.preferences.store import assignment
from pipeline.preferences.store.records import AnnotationPlan, Item, Judgment, Record, now, person
from pipeline.preferences.store.schema import annotators, items, judgments
from pipeline.preferences.store.store import Store, merge_page, read_plan
from pipeline.preferences.store.table_rows import to_item, to_judgment


class StaleAnswer(UserError):
    """The person has answered this item since the page last heard, as in another tab."""

    def __init__(self, history: list[Judgment]) -> None:
        super().__init__("You have since answered this item in another tab or on another device.")
        self.history = history


def history(connection: Connection, name: str, item: int) -> list[Judgment]:
    """This person's judgments of an item, oldest first, under any spelling of the name."""
    on_item = select(judgments.c.number, judgments.c.annotator, judgments.c.kind).where(judgments.c.item == item)
    rows, who = connection.execute(on_item), person(name)
    numbers = [number for number, annotator, kind in rows if kind == "human" and person(annotator) == who]
    if not numbers:
        return []
    theirs = select(judgments).where(judgments.c.number.in_(numbers)).order_by(judgments.c.number)
    return [to_judgment(row) for row in connection.execute(theirs)]


def find_item(connection: Connection, number: int | None) -> Item | None:
    row = connection.execute(select(items).where(items.c.number == number)).first()
    return to_item(row) if row else None


class Answers:
    def __init__(self, store: Store) -> None:
        self.database = store.database

    def item(self, number: int | None) -> Item | None:
        with self.database.connect() as connection:
            return find_item(connection, number)

    def history(self, name: str, item: Item) -> list[Judgment]:
        with self.database.connect() as connection:
            return history(connection, name, item.number)

    def count(self, name: str) -> int | None:
        """How many items were ranked under exactly this name, or None if it is not an annotator's."""
        with self.database.connect() as connection:
            return connection.scalar(select(annotators.c.done).where(annotators.c.name == name))

    def any_gold(self) -> bool:
        with self.database.connect() as connection:
            return connection.scalar(select(judgments.c.number).where(judgments.c.kind == "gold").limit(1)) is not None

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
