"""A judge's corrected labels are learnt from people's votes, so they go when one of those people does."""

import json
from collections.abc import Sequence
from dataclasses import replace
from uuid import uuid4

from sqlalchemy import Connection, delete, exists, insert, select

from pipeline.preferences.store import corrections
from pipeline.preferences.store.records import Record
from pipeline.preferences.store.schema import items, judgments
from pipeline.preferences.store.store import merge_page, pages
from pipeline.preferences.store.table_rows import answer_field, latest_number, to_item, to_judgment
from pipeline.preferences.store.times import now

BY_MODEL = judgments.c.kind == "model"


def shaped_by(connection: Connection, spellings: Sequence[str]) -> list[int]:
    """The numbers of all corrected labels, if this person has answered an item that a model has labelled."""
    theirs = select(judgments.c.item).where(judgments.c.kind == "human", judgments.c.annotator.in_(spellings))
    if not connection.scalar(select(exists().where(BY_MODEL, judgments.c.item.in_(theirs.correlate(None))))):
        return []
    corrected = select(judgments.c.number).where(BY_MODEL, answer_field(connection, "corrected").is_not(None))
    return list(connection.scalars(corrected.order_by(judgments.c.number)))


def withdraw(connection: Connection, numbers: Sequence[int]) -> None:
    """Store each of these labels that still stands again, as the judge gave it."""
    until = latest_number(connection)
    for page in pages(numbers):
        labelled = connection.scalars(select(judgments.c.item).where(judgments.c.number.in_(page))).all()
        changes = corrections.latest(connection, labelled, until)
        rows = connection.execute(select(items).where(items.c.number.in_(labelled))).all()
        stored = {row.number: to_item(row, changes.get(row.number)) for row in rows}
        labels = select(judgments).where(BY_MODEL, judgments.c.item.in_(labelled)).order_by(judgments.c.number)
        found = [(row.item, to_judgment(row)) for row in connection.execute(labels)]
        latest = {(item, label.voter): (stored[item], label) for item, label in found}
        standing = [(item, label) for item, label in latest.values() if label.corrected]
        again = [(item, replace(label, corrected=(), key=uuid4().hex, at=now(), review="")) for item, label in standing]
        merge_page(connection, [Record(item, [label]) for item, label in again])
        # Where the columns had changed since the label, that stays the later news, so that the judge is asked again.
        corrections.append(connection, [item for item, label in standing if item.corrected > label.number])


def erase(connection: Connection, numbers: Sequence[int]) -> None:
    """Rewrite these labels without their corrections. The caller lifts the trigger that keeps judgments."""
    for page in pages(numbers):
        rows = [row._asdict() for row in connection.execute(select(judgments).where(judgments.c.number.in_(page)))]
        for row in rows:
            answer = json.loads(row["answer"])
            del answer["corrected"]
            row["answer"] = json.dumps(answer)
        connection.execute(delete(judgments).where(judgments.c.number.in_(page)))
        connection.execute(insert(judgments), rows)
