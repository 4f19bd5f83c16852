"""The lead's rulings, and a place in the queue for each item with one response."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Connection, ForeignKey, Integer, Text, select

from pipeline.preferences.store.assignment import requeue
from pipeline.preferences.store.schema import items, queue
from pipeline.preferences.store.store import pages, read_page, recount
from pipeline.preferences.store.table_rows import latest_number

revision = "4"
down_revision = "3"

Number = BigInteger().with_variant(Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "rulings",
        Column("number", Number, primary_key=True, autoincrement=False),
        Column("kind", Text, nullable=False),
        Column("item", Number, ForeignKey("items.number")),
        Column("person", Text, nullable=False),
        Column("undone", Boolean, nullable=False),
        Column("content", Text, nullable=False),
    )
    op.create_index("rulings_by_item", "rulings", ["item", "kind"])
    op.create_table(
        "erasures",
        Column("number", Number, primary_key=True, autoincrement=False),
        Column("finished", Boolean, nullable=False),
    )
    queue_lone_responses(op.get_bind())


def queue_lone_responses(connection: Connection) -> None:
    """Earlier formats kept an item with one response out of the queue, since people could give it no thumb."""
    unqueued = select(items.c.number).outerjoin(queue).where(queue.c.item.is_(None))
    for numbers in pages(connection.scalars(unqueued).all()):
        records = read_page(connection, latest_number(connection), items.c.number.in_(numbers))
        requeue(connection, [each for each in records if len(each.item.group.responses) == 1 and not each.is_retired])
    recount(connection)
