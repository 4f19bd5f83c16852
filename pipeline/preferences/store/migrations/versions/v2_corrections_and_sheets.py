"""Corrected columns, the files that votes came from, and one person under one name."""

import json
import unicodedata
from collections import Counter, defaultdict

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Connection, ForeignKey, Integer, Text, text

revision = "2"
down_revision = "1"

Number = BigInteger().with_variant(Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "corrections",
        Column("number", Number, primary_key=True, autoincrement=False),
        Column("item", Number, ForeignKey("items.number"), nullable=False),
        Column("content", Text, nullable=False),
        Column("retired", Boolean, nullable=False),
    )
    op.create_index("corrections_by_item", "corrections", ["item"])
    op.create_table(
        "sheets",
        Column("id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("path", "tab", "content")),
    )
    count_people_once(op.get_bind())


def count_people_once(connection: Connection) -> None:
    """Version 1 counted "Ann Lee" and "ann lee" as two people. No judgment changes: only the queue's counts do."""
    spellings = defaultdict(list)
    for name in sorted(connection.scalars(text("SELECT name FROM annotators"))):
        spellings[" ".join(unicodedata.normalize("NFKC", name).casefold().split())].append(name)
    answers = text("SELECT number, item, skipped FROM judgments WHERE kind = 'human' AND annotator = :name")
    for first, *others in (names for names in spellings.values() if len(names) > 1):
        rows = [sorted(connection.execute(answers, {"name": name})) for name in (first, *others)]
        surplus: Counter[int] = Counter()
        for own in rows:
            surplus.update({item: 0 if skipped else 1 for _, item, skipped in own})
        voted = {item: 0 if skipped else 1 for _, item, skipped in sorted(row for own in rows for row in own)}
        for item, count in surplus.items():
            lower = text("UPDATE queue SET votes = votes - :fewer WHERE item = :item")
            connection.execute(lower, {"item": item, "fewer": count - voted[item]})
        done = text("UPDATE annotators SET done = :done WHERE name = :name")
        connection.execute(done, {"done": sum(voted.values()), "name": first})
        connection.execute(text("DELETE FROM annotators WHERE name = :name"), [{"name": name} for name in others])
        connection.execute(text("UPDATE annotators SET next_place = :front"), {"front": -(1 << 62)})
    people = json.loads(connection.execute(text("SELECT plan FROM state")).scalar_one()).get("people_per_item", 1)
    useful = "SELECT COALESCE(SUM(CASE WHEN votes > :people THEN :people ELSE votes END), 0) FROM queue"
    connection.execute(text(f"UPDATE state SET collected = ({useful})"), {"people": people})
