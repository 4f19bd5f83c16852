"""From an address to transactions on a database of the right version."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from sqlalchemy import URL, Connection, Engine, QueuePool, create_engine, inspect, make_url
from sqlalchemy.exc import DBAPIError

from pipeline.addresses import URL_START, Address
from pipeline.errors import UserError, first_line
from pipeline.preferences.store import schema
from pipeline.preferences.store.migrations.reading import supply_missing_tables

Mode = Literal["read", "write", "create"]

WAIT_SECONDS = 30  # for another writer
PRAGMAS = ("foreign_keys = ON", "synchronous = FULL", "journal_size_limit = 262144")
MIGRATION_LOCK = 0x616C69676E
HOW_TO_FILL = "Check the address, or make a store with `align sample` or `align prefs import`."


def locate(address: Address) -> Path | URL:
    if not URL_START.match(address):
        return Path(os.path.expanduser(address)).absolute()
    url = make_url(address.whole)
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return Path(str(url.database)).absolute()
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise UserError(
            f"A store is a SQLite file or a postgresql:// URL, and this {url.drivername}:// URL is neither."
        )
    return url.set(drivername="postgresql")


def file_engine(path: Path, mode: Mode) -> Engine:
    if os.path.isdir(path):
        raise UserError(f"{path} is a folder, and a store is a file. Name one, such as {path / 'rankings.db'}.")
    if mode != "create" and not os.path.isfile(path):
        raise UserError(f"There is no store at {path}. {HOW_TO_FILL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"The store {path} cannot be made: {error.strerror}. Choose another path.") from None

    def connect() -> sqlite3.Connection:
        # Readers open with rw too: after a writer was killed, the next connection has to roll its journal back.
        uri = f"{path.as_uri()}?mode={'rwc' if mode == 'create' else 'rw'}"
        connection = sqlite3.connect(uri, WAIT_SECONDS, uri=True, isolation_level=None, check_same_thread=False)
        for pragma in (*PRAGMAS, f"query_only = {mode == 'read'}"):
            connection.execute(f"PRAGMA {pragma}")
        return connection

    return create_engine("sqlite://", creator=connect, poolclass=QueuePool, hide_parameters=True)


def server_engine(url: URL, mode: Mode) -> Engine:
    try:
        return create_engine(
            url.set(drivername="postgresql+psycopg", query={"connect_timeout": "10", **url.query}),
            pool_pre_ping=True,
            hide_parameters=True,
            execution_options={"postgresql_readonly": mode == "read"},
        )
    except ImportError:
        raise UserError('A PostgreSQL store needs its driver. Install it: pip install "psycopg[binary]"') from None


class Database:
    def __init__(self, address: str, mode: Mode) -> None:
        try:
            self.address = Address(address)
        except ValueError as error:
            raise UserError(str(error)) from None
        self.mode = mode
        self.place = locate(self.address)
        self.name = str(self.place if isinstance(self.place, Path) else self.address)
        self.engine = file_engine(self.place, mode) if isinstance(self.place, Path) else server_engine(self.place, mode)
        try:
            self.prepare(mode)
        except BaseException:
            self.engine.dispose()
            raise

    @property
    def is_file(self) -> bool:
        return isinstance(self.place, Path)

    @property
    def whole_address(self) -> str:
        """With any password, and from any working folder."""
        return self.name if self.is_file else self.address.whole

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        with self.explaining(), self.engine.begin() as connection:
            yield connection

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            cause = self.address.hide(first_line(error.orig or error)).rstrip(".")
            remedy = "Check the file and its disk" if self.is_file else "Check the URL and the server"
            if "locked" in cause or "lock timeout" in cause:
                remedy = "Another program is writing to it; try again"
            raise UserError(f"The store {self.name} cannot be used: {cause}. {remedy}.") from None

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Writers take turns, so numbers are committed in order and two people never lease an item's last vote."""
        with self.connect() as connection:
            if self.is_file:
                # WAL needs shared memory, which a network file system cannot give. A rollback journal that is
                # overwritten in place is as safe as a new one each time, and waits less for the disk.
                connection.exec_driver_sql("PRAGMA journal_mode = PERSIST")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.exec_driver_sql(
                    f"SET LOCAL lock_timeout = '{WAIT_SECONDS}s'; SELECT id FROM {schema.state.name} FOR UPDATE"
                )
            yield connection

    def run_outside_transaction(self, statements: Sequence[str]) -> None:
        with self.explaining(), self.engine.connect() as connection:
            if not self.is_file:  # a file's connections begin no transaction unasked
                connection.execution_options(isolation_level="AUTOCOMMIT")
            for statement in statements:
                connection.exec_driver_sql(statement).close()

    def prepare(self, mode: Mode) -> None:
        with self.connect() as connection:
            version = self.version(connection)
        if version is None and mode != "create":
            raise UserError(f"There is no store at {self.name}. {HOW_TO_FILL}")
        if version == schema.VERSION:
            return
        if mode == "read":
            supply_missing_tables(self.engine)
        else:
            self.migrate()

    def version(self, connection: Connection) -> str | None:
        """The schema version, or None if empty. Refuses a foreign database or a newer store before any write."""
        tables = inspect(connection).get_table_names()
        if not tables:
            return None
        version = None
        if schema.VERSION_TABLE in tables:
            version = connection.exec_driver_sql(schema.READ_VERSION).scalar()
        if version is None:
            raise UserError(f"{self.name} is a database, but not a preference store. Name a store or a new database.")
        if not version.isdecimal() or int(version) > int(schema.VERSION):
            raise UserError(
                f"{self.name} was written by a newer release (store version {version}; this one reads "
                f"{schema.VERSION}). Upgrade align. The store is untouched."
            )
        return str(version)

    def migrate(self) -> None:
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with self.connect() as connection:
            lock = "BEGIN IMMEDIATE" if self.is_file else f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})"
            connection.exec_driver_sql(lock)
            config.attributes["connection"] = connection
            command.upgrade(config, schema.VERSION)
