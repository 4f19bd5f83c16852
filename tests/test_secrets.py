"""A planted secret appears in no message, however the address is spelt or misplaced. No server is reached."""

import pickle
import socket
import traceback

import pytest

import pipeline
from pipeline import UserError, cli
from pipeline.addresses import Address
from pipeline.data.sources import Source

ADDRESSES = [
    "postgresql://u:my hunter2 words@127.0.0.1:{port}/db",
    "postgresql://u:a,limit=hunter2@127.0.0.1:{port}/db",
    "postgresql://u:a/b?c#'\"hunter2@127.0.0.1:{port}/db",
    "postgresql://u:a@hunter2@127.0.0.1:{port}/db",
    "postgresql://u:a@b?hunter2@127.0.0.1:{port}/db",
    "postgresql://u:hunter2@127.0.0.1:port/db",
    "postgresql://u@127.0.0.1:{port}/db?sslmode=disable&password=a hunter2",
    "postgresql://127.0.0.1:{port}/db?sslpassword=hunter2&oauth_client_secret=hunter2",
    "postgresql:/u:hunter2@127.0.0.1/db",
    "postgresql//u:hunter2@127.0.0.1/db",
    '"postgresql://u:hunter2@127.0.0.1:{port}/db"',
    "DATABASE_URL=postgresql://u:hunter2@127.0.0.1:{port}/db",
    "mysql://u:hunter2@127.0.0.1/db",
    "host=127.0.0.1 password=hunter2",
    "https://u:hunter2@127.0.0.1/v1",
    "https://127.0.0.1/data.jsonl?X-Signature=hunter2#hunter2",
]
COMMANDS = [
    ["prefs", "stats", "--store", "{}"],
    ["prefs", "stats", "--stoer={}"],
    ["prefs", "stats", "{}"],
    ["prefs", "stats", "--store", "s.db", "--disputed", "{}"],
    ["data", "check", "{}"],
    ["data", "check", "{},limit=many"],
    ["data", "check", "{},split=test"],
    ["init", "{}"],
    ["{}"],
]


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize("address", ADDRESSES)
def test_no_message_shows_a_secret(address, closed_port, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    address = address.format(port=closed_port)
    for command in COMMANDS:
        assert cli.main([word.format(address) for word in command]) == 1, command
        assert "hunter2" not in "".join(capfd.readouterr()), command
    for call in (lambda: pipeline.preference_stats(store=address), lambda: pipeline.check_data({"path": address})):
        with pytest.raises(UserError) as raised:
            call()
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    assert list(tmp_path.iterdir()) == []


def test_an_address_keeps_its_secret_apart():
    whole = "postgresql://u:a b,limit=1@host:5432/db?sslmode=require"
    source = pickle.loads(pickle.dumps(Source.model_validate(f"{whole},without=ann@example.org,limit=2")))
    assert (source.path.whole, source.without, source.limit) == (whole, "ann@example.org", 2)
    assert source.model_dump(mode="json")["path"] == "postgresql://u:***@host:5432/db?sslmode=require"
    assert "a b" not in repr(source)
    assert (
        Source.model_validate("postgresql://host:5432/db,without=ann@example.org").path == "postgresql://host:5432/db"
    )
    assert Address("http://host/v1?api-version=1&api-key=x") == "http://host/v1?api-version=1&api-key=***"


@pytest.mark.parametrize("path", ["votes@home.db", "runs/12:30/ann@example.org.csv", r"C:\votes\ann@example.csv"])
def test_a_path_is_no_url(path):
    assert Address(path) == path
