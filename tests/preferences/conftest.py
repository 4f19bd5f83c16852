"""Stores on SQLite and on a real PostgreSQL, and one Chromium."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from pipeline.preferences.store.store import Store


def missing(reason):
    (pytest.fail if os.environ.get("ALIGN_TEST_SERVICES") == "required" else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ALIGN_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def postgres():
    """The server named in ALIGN_TEST_POSTGRES, or else one that lasts as long as the tests."""
    if url := os.environ.get("ALIGN_TEST_POSTGRES"):
        yield url
        return
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        missing("PostgreSQL is not installed, and ALIGN_TEST_POSTGRES names no server")
    owner = "postgres" if os.geteuid() == 0 else None
    password = secrets.token_hex(12)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:

        def run(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, user=owner, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        Path(folder, "password").write_text(password)
        if owner:
            shutil.chown(folder, owner)
        run("initdb", "-U", "align", "-E", "UTF8", "--no-locale", "--no-sync", "-Ascram-sha-256", "--pwfile=password")
        run("pg_ctl", "start", "-w", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        try:
            yield f"postgresql://align:{password}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def postgres_address(postgres):
    import psycopg

    schema = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        yield f"{postgres}?options=-csearch_path%3D{schema}"
        connection.execute(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture(params=["sqlite", "postgresql"])
def address(request, tmp_path):
    """A place for a store, where there is none yet."""
    return str(tmp_path / "votes.db") if request.param == "sqlite" else request.getfixturevalue("postgres_address")


@pytest.fixture
def store(address):
    with Store(address, "create") as opened:
        yield opened


@pytest.fixture
def file_store(tmp_path):
    with Store(tmp_path / "file.db", "create") as opened:
        yield opened


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def site(file_store):
    from tests.preferences.visitors import Site

    served = Site(file_store)
    yield served
    served.stop()


@pytest.fixture
def visit(browser):
    """Opens a link. At the end, no page may have met an error in its script."""
    from tests.preferences.visitors import Visitor

    visitors = []

    def open_link(link, **options):
        visitors.append(Visitor(browser, link, **options))
        return visitors[-1]

    yield open_link
    for visitor in visitors:
        visitor.context.close()
    assert [error for visitor in visitors for error in visitor.errors] == []


@pytest.fixture
def offer(site, visit):
    """Adds items, and brings Anna to the first."""

    def add(*items, **options):
        site.store.add(items)
        visitor = visit(site.link, **options).sign_in("Anna")
        visitor.sees(items[0].id)
        visitor.press("g")
        return visitor

    return add
