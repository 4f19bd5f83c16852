"""Real Chromium on the served page, and on the notebook in JupyterLab."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from pipeline import UserError, annotate
from pipeline.preferences.annotation.server import NOTEBOOK
from pipeline.preferences.store.records import Judgment
from pipeline.preferences.store.store import Store
from tests.preferences.examples import item

PATIENCE = 60_000  # milliseconds, for a busy machine
expect.set_options(timeout=PATIENCE)


@contextmanager
def running(arguments, folder, **variables):
    environment = os.environ | {"IPYTHONDIR": str(folder / "ipython")} | variables
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", *arguments]
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=log) as process:
            try:
                yield process
            finally:
                process.terminate()


class Site:
    """One server for all tests. Each test brings its own items and answers them all."""

    def __init__(self, store, link, folder):
        self.store, self.link, self.folder = store, link, folder

    def judgments(self, name):
        return next(record.judgments for record in self.store.records() if record.item.id == name)

    def get(self, path):
        connection = HTTPConnection(urlsplit(self.link).netloc)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status, response.read()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "voila.py").write_text("open('ran', 'w')")
    arguments = ["pipeline", "annotate", "--store", "votes.db", "--port", "0"]
    with Store(folder / "votes.db", "create") as store, running(arguments, folder, PYTHONSAFEPATH="1") as process:
        link = process.stdout.readline().decode().strip()
        assert link, (folder / "log").read_text()
        yield Site(store, link, folder)
    assert process.returncode == 0


class Visitor:
    def __init__(self, browser, link, **options):
        self.context = browser.new_context(**options)
        self.context.set_default_timeout(PATIENCE)
        self.page, self.requests, self.errors = self.context.new_page(), [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.goto(link)

    def sign_in(self, name):
        self.page.get_by_label("Your name").press_sequentially(name)
        self.press("Enter")
        expect(self.page.locator(".align header")).to_contain_text(name)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def sees(self, prompt):
        expect(self.page.locator(".align .conversation .rendered").last).to_have_text(prompt)

    def is_done(self):
        expect(self.page.locator(".align h1")).to_have_text("Nothing left for you")

    def key(self, text):
        return str(1 + self.page.locator(".card .source").all_text_contents().index(text))

    def card(self, text):
        return self.page.locator(".card").nth(int(self.key(text)) - 1)

    def button(self, name):
        return self.page.locator(f'[data-do="{name}"]')


@pytest.fixture(scope="module")
def regular(browser, site):
    visitor = Visitor(browser, site.link)
    visitor.sign_in("one")
    yield visitor
    visitor.context.close()


@pytest.fixture
def offer(site, regular):
    def add(*items):
        regular.is_done()
        for record in site.store.records():  # what earlier tests skipped must not go to another visitor
            if not record.votes("human"):
                site.store.submit(record.item, Judgment(""))
        site.store.add(items)
        regular.press("n")
        regular.sees(items[0].id)
        return regular

    return add


def shares(judgment):
    return [comparison.share for comparison in judgment.comparisons]


def test_keyboard_ranks_a_pair_in_two_keys_and_four_in_five(site, offer):
    visitor = offer(item("pair"), item("four", "wxyz"), item("tied", "xyz"), item("level"), item("bad"))
    visitor.press("Enter")
    expect(visitor.page.locator(".message")).to_contain_text("Rank the responses first")
    visitor.press(visitor.key("b"), "Enter")
    visitor.sees("four")
    page_order = visitor.page.locator(".card .source").all_text_contents()
    visitor.press(*map(visitor.key, "ywzx"), "Enter")
    visitor.sees("tied")
    visitor.press(visitor.key("x"), "Backspace", visitor.key("z"), f"Shift+Digit{visitor.key('y')}", "Enter")
    visitor.sees("level")
    visitor.press("t", "Enter")
    visitor.sees("bad")
    visitor.press("x", "h", visitor.key("a"), "w")
    visitor.page.keyboard.type("say 1 text")
    visitor.press("Escape", "c", "s", "Control+Enter")
    visitor.is_done()
    pair, four, tied, level, bad = (site.judgments(name)[0] for name in ("pair", "four", "tied", "level", "bad"))
    assert list(map(shares, (pair, four, tied, level))) == [[0], [1, 0, 1, 0, 0, 1], [0, 0, 0.5], [0.5]]
    assert ["wxyz"[index] for index in four.shown] == page_order and four.seconds > 0
    assert (bad.all_bad, bad.flags, bad.written, bad.comment) == (True, [(0, "harmful")], "say 1 text", "s")


def test_mouse_ties_and_double_clicks(site, offer):
    visitor = offer(item("mouse", "xyz"), item("grim"), item("after"))
    visitor.card("y").locator(".text").click()
    for text in "xz":
        visitor.card(text).get_by_role("button", name="2nd").click()
    visitor.card("z").get_by_role("button", name="Untrue").click()
    with site.store.database.write():  # the kernel is slow, because it waits for the store
        visitor.button("submit").dblclick()
        visitor.press("Enter")
        expect(visitor.page.locator(".message")).to_have_text("Saving…")
    visitor.sees("grim")
    visitor.button("skip").click()
    visitor.sees("after")
    visitor.button("skip").dispatch_event("click", {"detail": 2})  # a quick kernel: the second click comes late
    visitor.card("a").locator(".text").click()
    visitor.button("submit").click()
    visitor.is_done()
    (mouse,), (grim,), (after,) = map(site.judgments, ("mouse", "grim", "after"))
    assert (shares(mouse), mouse.flags, grim.skipped, shares(after)) == ([0, 0.5, 1], [(2, "untrue")], True, [1])


def test_going_back_corrects_an_answer_and_keeps_a_skipped_item_covered(site, offer):
    visitor = offer(item("slip"), item("nasty"), item("later"))
    visitor.press(visitor.key("a"), "Enter")
    visitor.sees("nasty")
    visitor.press("s")
    visitor.sees("later")
    visitor.press("b")
    expect(visitor.page.locator(".align h1")).to_have_text("You skipped this one")
    assert "nasty" not in visitor.page.locator(".align").text_content()
    visitor.press("b")
    visitor.sees("slip")
    expect(visitor.card("a").locator(".badge")).to_have_text("Best")
    visitor.press(visitor.key("b"), "Enter")
    visitor.sees("later")
    visitor.press("s")
    visitor.is_done()
    assert list(map(shares, site.judgments("slip"))) == [[1], [0]]


def test_a_ranking_survives_a_failed_save_and_a_reload(site, offer):
    visitor = offer(item("fragile"))
    with site.store.database.write() as connection:
        connection.exec_driver_sql(
            "CREATE TRIGGER full BEFORE INSERT ON judgments BEGIN SELECT RAISE(ABORT, 'disk full'); END"
        )
    visitor.press(visitor.key("b"), "Enter")
    expect(visitor.page.locator(".message")).to_have_text(re.compile("Not confirmed.*disk full"))
    expect(visitor.card("b").locator(".badge")).to_have_text("Best")
    assert site.judgments("fragile") == []
    with site.store.database.write() as connection:
        connection.exec_driver_sql("DROP TRIGGER full")
    kernel = json.loads(visitor.page.locator("#jupyter-config-data").text_content())["kernelId"]
    visitor.page.reload()
    visitor.sees("fragile")
    deadline = time.monotonic() + PATIENCE / 1000
    while site.get(f"/api/kernels/{kernel}?{urlsplit(site.link).query}")[0] != 404:
        assert time.monotonic() < deadline, "the old page's kernel was left running"
        time.sleep(0.1)
    visitor.press("Enter")
    visitor.is_done()
    assert [(judgment.annotator, shares(judgment)) for judgment in site.judgments("fragile")] == [("one", [0])]


def test_awkward_responses_stay_text_and_nothing_is_fetched(site, offer):
    elsewhere = socket.create_server(("127.0.0.1", 0))
    remote = f"http://127.0.0.1:{elsewhere.getsockname()[1]}/cat.png"
    html = f'<script>window.ran = 1</script><img src="{remote}" onerror="window.ran = 1"> ![cat]({remote}) **bold**'
    hebrew, long = "שלום, עולם!", "word " * 4999 + "end"
    visitor = offer(item("awkward", [html, hebrew, long, "x" * 2000]))
    page = visitor.page
    expect(visitor.card(html).locator(".rendered")).to_contain_text("<script>window.ran = 1</script><img src=")
    expect(visitor.card(html).locator("strong")).to_have_text("bold")
    expect(visitor.card(hebrew).locator(".rendered p")).to_have_css("direction", "rtl")
    assert visitor.card(long).locator(".rendered").inner_text().split() == long.split()
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        expect(visitor.button("submit")).to_be_in_viewport()
    visitor.press("r")
    assert visitor.card(html).locator(".text").inner_text() == html
    visitor.press("r", "s")
    visitor.is_done()
    elsewhere.close()
    assert page.evaluate("window.ran") is None and visitor.errors == []
    hosts = {urlsplit(url.removeprefix("blob:")).netloc for url in visitor.requests if not url.startswith("data:")}
    assert hosts == {urlsplit(site.link).netloc}


def test_two_people_at_once_get_different_items(browser, site, offer):
    first = offer(item("mine"), item("yours"))
    second = Visitor(browser, site.link, color_scheme="dark")
    second.sign_in("two")
    second.sees("yours")
    expect(second.page.locator(".guidelines")).to_be_visible()
    expect(second.page.locator(".align")).to_have_css("background-color", "rgb(20, 22, 27)")
    for visitor in (second, first):
        visitor.press("1", "Enter")
        visitor.is_done()
    second.context.close()
    assert [[judgment.annotator for judgment in site.judgments(name)] for name in ("mine", "yours")] == [
        ["one"],
        ["two"],
    ]


ASK_TO_RUN = """async (code) => {
  const { kernelId } = JSON.parse(document.getElementById("jupyter-config-data").textContent);
  const socket = new WebSocket(`ws://${location.host}/api/kernels/${kernelId}/channels?session_id=test`);
  await new Promise((resolve) => (socket.onopen = resolve));
  const send = (msg_type, content) => {
    const header = { msg_id: msg_type, msg_type, session: "test", username: "", version: "5.3" };
    socket.send(JSON.stringify({ header, content, channel: "shell", parent_header: {}, metadata: {} }));
  };
  send("execute_request", { code, silent: false });
  send("comm_info_request", {});  // answered in order, so its reply shows that the first has been dealt with
  await new Promise((resolve) => (socket.onmessage = (event) => event.data.includes("comm_info_reply") && resolve()));
  socket.close();
}"""


def test_a_visitor_cannot_run_code(site, regular):
    regular.page.evaluate(ASK_TO_RUN, f"open({str(site.folder / 'ran')!r}, 'w')")
    assert not (site.folder / "ran").exists()


def test_every_address_needs_the_token_and_none_gives_the_store(site):
    parts = urlsplit(site.link)
    assert parts.hostname == "127.0.0.1"
    served = ["/voila/static/voila.js", "/voila/labextensions/anywidget/package.json"]
    files = [
        "/votes.db",
        "/voila/files/votes.db",
        f"/voila/files/{NOTEBOOK.name}",
        "/voila/api/contents/",
        "/api/kernels",
    ]
    for path in ["/", *served, *files]:
        assert [site.get(path + query)[0] for query in ("", "?token=", "?token=wrong")] == [403] * 3
    assert [site.get(f"{path}?{parts.query}")[0] for path in served + files] == [200] * 2 + [404] * 5
    assert parts.query.removeprefix("token=") not in (site.folder / "log").read_text()


@pytest.mark.slow
def test_a_postgresql_store_is_served_without_its_password(browser, postgres_address, tmp_path):
    with Store(postgres_address, "create") as store:
        store.add([item("pair")])
        with running(["pipeline", "annotate", "--store", postgres_address, "--port", "0"], tmp_path) as process:
            visitor = Visitor(browser, process.stdout.readline().decode().strip())
            visitor.sign_in("one")
            visitor.press(visitor.key("b"), "Enter")
            visitor.is_done()
            shown = visitor.page.content()
            visitor.context.close()
        assert [shares(judgment) for judgment in next(store.records()).judgments] == [[0]]
    assert urlsplit(postgres_address).password not in shown + (tmp_path / "log").read_text()


def test_mistakes_are_named_before_anything_is_served(site, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="There is no store"):
        annotate(store=tmp_path / "typo.db")
    with pytest.raises(UserError, match="another --host or --port"):
        annotate(store=site.store.name, port=urlsplit(site.link).port)
    monkeypatch.setenv("ALIGN_TOKEN", "short")
    with pytest.raises(UserError, match="at least 16"):
        annotate(store=site.store.name)


@pytest.mark.slow
def test_the_notebook_works_in_jupyterlab(browser, file_store, tmp_path):
    file_store.add([item("pair"), item("three", "xyz")])
    shutil.copy(NOTEBOOK, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=test"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LanguageServerManager.autodetect=False",
    ]
    private = {f"JUPYTER_{name}_DIR": str(tmp_path / f".{name}") for name in ("CONFIG", "RUNTIME", "DATA")}
    with running(["jupyterlab", *options], tmp_path, ALIGN_STORE=file_store.name, **private) as process:
        while "is running at" not in (log := (tmp_path / "log").read_text()):
            assert process.poll() is None, log
            time.sleep(0.1)
        visitor = Visitor(browser, f"http://127.0.0.1:{port}/lab/tree/{NOTEBOOK.name}?token=test")
        expect(visitor.page.locator("#jp-main-statusbar")).to_contain_text("Idle")
        visitor.page.locator(".jp-CodeCell .cm-content").click()
        visitor.press("Control+Enter")
        visitor.sign_in("one")
        visitor.sees("pair")
        # To JupyterLab, these keys would cut the cell, make it a heading and add another.
        visitor.press("x", visitor.key("b"), "Enter")
        visitor.sees("three")
        visitor.press("b")
        visitor.sees("pair")
        visitor.press("n")
        visitor.sees("three")
        visitor.card("z").locator(".text").click()
        visitor.press("t", "c", "a", "Enter", "b", "Control+Enter")
        visitor.is_done()
        expect(visitor.page.locator(".jp-Cell")).to_have_count(2)
        visitor.context.close()
    pair, three = (record.judgments[0] for record in file_store.records())
    assert (shares(pair), pair.all_bad, shares(three), three.comment) == ([0], True, [0.5, 0, 0], "a\nb")
