"""Links to the annotators' page, which outlast the server."""

import secrets

from alembic import op
from sqlalchemy import Boolean, Column, Integer, Text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    site = op.create_table(
        "site",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("secret", Text, nullable=False),
        Column("port", Integer),
        Column("url", Text),
    )
    op.bulk_insert(site, [{"id": 1, "secret": secrets.token_hex(32)}])
    op.create_table(
        "links",
        Column("hash", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("role", "person", "name", "salt")),
        Column("revoked", Boolean, nullable=False),
    )
    op.create_index("links_by_person", "links", ["person"])
