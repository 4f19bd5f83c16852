"""The first tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, Integer, Text

revision = "1"
down_revision = None

Number = BigInteger().with_variant(Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "state",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("latest", Number, nullable=False),
        Column("plan", Text, nullable=False),
        Column("needed", Number, nullable=False),
        Column("collected", Number, nullable=False),
    )
    op.execute("INSERT INTO state VALUES (1, 0, '{}', 0, 0)")
    op.create_table(
        "items",
        Column("number", Number, primary_key=True, autoincrement=False),
        Column("id", Text, nullable=False, unique=True),
        Column("collection", Text, nullable=False),
        Column("content", Text, nullable=False),
        Column("origins", Text, nullable=False),
    )
    op.create_table(
        "judgments",
        Column("number", Number, primary_key=True, autoincrement=False),
        Column("key", Text, nullable=False, unique=True),
        Column("item", Number, ForeignKey("items.number"), nullable=False),
        Column("kind", Text, nullable=False),
        Column("annotator", Text, nullable=False),
        Column("at", Text, nullable=False),
        Column("seconds", Double),
        Column("skipped", Boolean, nullable=False),
        Column("shown", Text),
        Column("answer", Text, nullable=False),
    )
    op.create_index("judgments_by_item", "judgments", ["item"])
    op.create_index("judgments_by_voter", "judgments", ["kind", "annotator", "item"])
    op.create_table(
        "queue",
        Column("item", Number, ForeignKey("items.number"), primary_key=True, autoincrement=False),
        Column("place", Number, nullable=False, unique=True),
        Column("votes", Integer, nullable=False),
    )
    op.create_table(
        "annotators",
        Column("name", Text, primary_key=True),
        Column("done", Integer, nullable=False),
        Column("next_place", Number, nullable=False),
        Column("held", Number),
        Column("held_until", Double),
    )
    if op.get_bind().dialect.name == "sqlite":
        refusal = "BEGIN SELECT RAISE(ABORT, 'judgments are append-only'); END"
    else:
        op.execute(
            "CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS "
            "$$ BEGIN RAISE EXCEPTION 'judgments are append-only'; END $$"
        )
        refusal = "EXECUTE FUNCTION refuse_change()"
    for change in ("update", "delete"):
        op.execute(f"CREATE TRIGGER judgments_no_{change} BEFORE {change} ON judgments FOR EACH ROW {refusal}")
