"""Alembic's entry. The store hands over a connection whose transaction already excludes other writers."""

from alembic import context

from pipeline.preferences.store.schema import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE, transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()
