"""`align annotate` under load: how long do people wait, how much memory does it take, and does a kill lose anything?

    python -m benchmarks.page_load [--people N] [--every SECONDS] [--seconds N] [--items N] [--postgres URL]

It needs Chromium and the `dev` extra. docs/serving.md describes the run.
"""

import argparse
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from statistics import median, quantiles
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.store import empty_address
from pipeline.data.group import Group, Response, assistant, from_scores, user
from pipeline.preferences.store.records import Item, Judgment, Record
from pipeline.preferences.store.store import Store

TARGETS = {"p95_ms": 100, "peak_mb": 300, "first_item_ms": 1000, "lost": 0, "doubled": 0, "refused": 0}
GOLD_ITEMS = 20
KILLS = 3
RETRY_SECONDS = 2  # as on the page
WORDS = ["a", "model", "answers", "the", "question", "with", "care", "because", "every", "step", "of", "it", "counts"]


def response(chance: random.Random) -> Response:
    """About 200 words, and sometimes code or a formula."""
    parts = [" ".join(chance.choices(WORDS, k=50)).capitalize() + ", **in short**." for _ in range(3)]
    parts.append("\n".join(f"- {' '.join(chance.choices(WORDS, k=12))}" for _ in range(4)))
    size = chance.randrange(1000)
    code = f"```python\ndef total(rows):\n    return sum(row.size for row in rows[:{size}])\n```"
    parts.append(chance.choice(["", code, rf"So $x = \frac{{{size}}}{{2}} + \sqrt{{y}}$."]))
    return Response(assistant("\n\n".join(parts)))


def record(index: int) -> Record:
    chance = random.Random(index)
    responses = [response(chance) for _ in range(2 + index % 3)]
    item = Item.of(Group([user(" ".join(chance.choices(WORDS, k=30)))], responses), str(index))
    return Record(item, [Judgment("", from_scores(range(len(responses))), "gold")] if index < GOLD_ITEMS else [])


class Server:
    def __init__(self, address: str, state_folder: str) -> None:
        self.command = [sys.executable, "-m", "pipeline", "annotate", "--store", address]
        self.environment = os.environ | {"XDG_STATE_HOME": state_folder}
        self.peak_bytes = 0
        self.link = self.start(0)

    def start(self, port: int | None) -> str:
        command = [*self.command, "--port", str(port)]
        self.process = subprocess.Popen(
            command, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        return self.process.stdout.readline().strip() or sys.exit("align annotate did not start.")

    def watch(self, seconds: float) -> float:
        """Note its peak memory for a while, and return the processor time that it used."""
        end, process = time.monotonic() + seconds, psutil.Process(self.process.pid)
        before = sum(process.cpu_times()[:2])
        while time.monotonic() < end:
            self.peak_bytes = max(self.peak_bytes, process.memory_info().rss)
            time.sleep(0.1)
        return sum(process.cpu_times()[:2]) - before

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()


class Person:
    """Sends what the page sends, and like the page repeats it until there is a reply."""

    def __init__(self, name: str, link: str, stop: threading.Event) -> None:
        self.name, self.stop = name, stop
        self.connection, self.token = HTTPConnection(urlsplit(link).netloc, timeout=15), link.partition("=")[2]
        self.confirmed: list[str] = []  # the comment of each answer, which is unique
        self.waits: list[tuple[float, float]] = []  # when a submission was due, and the seconds until its reply
        self.refused = 0

    def ask(self, **request: Any) -> dict[str, Any] | None:
        headers = {"X-Align-Token": self.token, "Accept-Encoding": "gzip"}
        while not self.stop.is_set():
            with suppress(OSError, HTTPException):
                self.connection.request("POST", "/api", json.dumps(request).encode(), headers)
                reply = self.connection.getresponse()
                body = json.loads(
                    gzip.decompress(reply.read()) if reply.getheader("Content-Encoding") else reply.read()
                )
                if "error" not in body:
                    return body
                self.refused += 1
            self.connection.close()
            self.stop.wait(RETRY_SECONDS)
        return None

    def work(self, due: float, every: float) -> None:
        self.stop.wait(due - time.monotonic())
        if joined := self.ask(action="join", name=self.name, browser_key=uuid4().hex):
            self.token = joined["token"]
        screen = self.ask(action="next")
        while screen and (item := screen["item"]):
            due += every
            self.stop.wait(due - time.monotonic())
            key, ranks = uuid4().hex, list(range(1, len(item["responses"]) + 1))
            answer = {"key": key, "seconds": every, "ranks": ranks, "comment": key}
            if screen := self.ask(action="submit", item=item["ticket"], answer=answer, sent=[key]):
                self.confirmed.append(key)
                self.waits.append((due, time.monotonic() - due))


def first_item_seconds(link: str) -> float:
    """The median of five visits, each in a browser profile that has cached nothing."""
    times = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for _ in range(5):
            with browser.new_context() as context:
                page = context.new_page()
                page.goto(link, wait_until="commit")
                shown = page.wait_for_function("() => document.querySelector('.card') && performance.now()")
                times.append(shown.json_value() / 1000)
    return median(times)


def run(address: str, state_folder: str, people: int, every: float, seconds: float, items: int) -> dict[str, Any]:
    with Store(address, "create") as store:
        store.configure(people_per_item=2)
        store.merge(map(record, range(items)))
    server, stop, chance = Server(address, state_folder), threading.Event(), random.Random(0)
    team = [Person(f"person {index}", server.link, stop) for index in range(people)]
    with ThreadPoolExecutor(people) as pool:
        try:
            began = time.monotonic() + 1
            working = [pool.submit(person.work, began + chance.uniform(0, every), every) for person in team]
            server.watch(1 + every)  # everyone joins in the first round
            cpu_seconds = server.watch(seconds)
            timed_until = time.monotonic()
            server.watch(1)
            first_item = first_item_seconds(f"{server.link.partition('=')[0]}={team[0].token}")
            for _ in range(KILLS):
                server.kill()
                server.start(urlsplit(server.link).port)
                server.watch(max(every / 2, 2 * RETRY_SECONDS))
        finally:
            stop.set()
            server.kill()
    for person in working:
        person.result()
    with Store(address) as store:
        stored = Counter(vote.comment for each in store.records() for vote in each.judgments if vote.kind == "human")
    confirmed = {key for person in team for key in person.confirmed}
    waits = [1000 * wait for person in team for due, wait in person.waits if due < timed_until]
    return {
        "people": people,
        "timed": len(waits),
        "median_ms": round(median(waits), 1),
        "p95_ms": round(quantiles(waits, n=20)[-1], 1),
        "longest_ms": round(max(waits), 1),
        "cpu_ms_per_answer": round(1000 * cpu_seconds / len(waits), 1),
        "peak_mb": round(server.peak_bytes / 1e6),
        "first_item_ms": round(1000 * first_item),
        "confirmed": len(confirmed),
        "lost": len(confirmed - set(stored)),
        "doubled": stored.total() - len(stored),
        "refused": sum(person.refused for person in team),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--people", type=int, default=500)
    parser.add_argument("--every", type=float, default=20, help="seconds between one person's submissions")
    parser.add_argument("--seconds", type=float, default=180, help="for which submissions are timed")
    parser.add_argument("--items", type=int, default=20_000)
    parser.add_argument("--postgres", metavar="URL")
    options = parser.parse_args()
    with empty_address(options.postgres) as address, tempfile.TemporaryDirectory() as state_folder:
        result = run(address, state_folder, options.people, options.every, options.seconds, options.items)
    print(json.dumps(result))
    if missed := [name for name, most in TARGETS.items() if result[name] > most]:
        raise SystemExit(f"Over the target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
