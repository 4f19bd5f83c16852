"""The store under load: are confirmed judgments safe when processes die, and how long does an annotator wait?

    python benchmarks/store.py [--postgres URL] [--only crashes|latency] [--items N ...] [--judgments N]

With a URL, each run works in a schema of its own, which it drops afterwards.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import Any
from uuid import uuid4

from sqlalchemy import make_url

from pipeline.data.group import Group, Response, assistant, from_scores, user
from pipeline.errors import UserError
from pipeline.preferences.annotation.screens import stored_key
from pipeline.preferences.annotation.session import AnnotationSession
from pipeline.preferences.store.records import Item, Judgment, Record
from pipeline.preferences.store.store import Store

PROCESSES = 20
PEOPLE_PER_ITEM = 2
KILLS = 100
WORDS = "A sentence of ordinary length, with **some** Markdown in it. "


def item(index: int) -> Item:
    responses = [Response(assistant(f"{letter}: {WORDS * 6}")) for letter in "ab"]
    return Item.of(Group([user(f"{index}: {WORDS * 2}")], responses), str(index))


@contextmanager
def empty_address(postgres: str | None) -> Iterator[str]:
    if not postgres:
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/votes.db"
        return
    import psycopg

    schema = f"benchmark_{uuid4().hex}"
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        try:
            url = make_url(postgres).update_query_dict({"options": f"-csearch_path={schema}"})
            yield url.render_as_string(hide_password=False)
        finally:
            connection.execute(f"DROP SCHEMA {schema} CASCADE")


def annotate(address: str, name: str, log: int) -> None:
    """Rank until nothing is left, logging each confirmed vote's key. One submission in eight is sent twice."""
    while True:
        try:
            with Store(address, "write") as store:
                session = AnnotationSession(store)
                screen = session.respond({"action": "next", "name": name})
                while shown := screen["item"]:
                    answer = {"key": (key := uuid4().hex), "seconds": 1, "ranks": [1, 2]}
                    request = {"action": "submit", "name": name, "item": shown["ticket"], "answer": answer}
                    index = int(shown["turns"][0]["raw"].partition(":")[0])
                    for _ in range(2 if key.endswith(("0", "1")) else 1):
                        screen = session.respond(request)
                        os.write(log, f"{stored_key(name, item(index), key)}\n".encode())
            return
        except UserError:
            os.write(log, b"refused\n")


def crashes(address: str, judgments: int) -> dict[str, Any]:
    with Store(address, "create") as store:
        store.configure(people_per_item=PEOPLE_PER_ITEM)
        store.add(map(item, range(judgments // PEOPLE_PER_ITEM)))
    with tempfile.NamedTemporaryFile("ab") as log:

        def start(index: int) -> Any:
            fork = multiprocessing.get_context("fork")
            process = fork.Process(target=annotate, args=(address, f"worker {index}", log.fileno()))
            process.start()
            return process

        began, chance, kills = time.perf_counter(), random.Random(0), 0
        workers = [start(index) for index in range(PROCESSES)]
        while any(worker.is_alive() for worker in workers):
            time.sleep(0.02)
            if kills < KILLS and os.path.getsize(log.name) / 33 > judgments * (kills + 1) / (KILLS + 2):
                # Four at once, since most are only waiting for their turn.
                for index in chance.sample(range(PROCESSES), 4):
                    workers[index].kill()
                    workers[index].join()
                    workers[index] = start(index)
                    kills += 1
        seconds = time.perf_counter() - began
        lines = Path(log.name).read_text().split()
    with Store(address) as store:
        records = list(store.records())
        counted = store.progress().collected
    stored = [(record.item.id, judgment) for record in records for judgment in record.judgments]
    confirmed = set(lines) - {"refused"}
    return {
        "stored": len(stored),
        "confirmed": len(confirmed),
        "killed": kills,
        "refused_as_busy": lines.count("refused"),
        "seconds": round(seconds, 1),
        "faults": {
            "lost": len(confirmed - {judgment.key for _, judgment in stored}),
            "doubled": len(stored) - len({(name, judgment.annotator) for name, judgment in stored}),
            "wrongly_filled": len(records) - Counter(len(record.judgments) for record in records)[PEOPLE_PER_ITEM],
            "miscounted": abs(counted - len(stored)),
        },
    }


def latency(address: str, items: int, rounds: int = 300) -> dict[str, Any]:
    """The server's whole answer to a submission. The annotator has ranked half the items, and all are still open."""
    with Store(address, "create") as store:
        store.configure(people_per_item=PEOPLE_PER_ITEM)
        earlier = from_scores([1, 0])
        store.merge(Record(item(n), [Judgment("one", earlier)] if n < items // 2 else []) for n in range(items))
        session, times = AnnotationSession(store), []
        began = time.perf_counter()
        screen = session.handle({"action": "next", "name": "one"})
        first = time.perf_counter() - began
        for _ in range(rounds):
            answer = {"key": uuid4().hex, "seconds": 1, "ranks": [1, 2]}
            began = time.perf_counter()
            screen = session.handle(
                {"action": "submit", "name": "one", "item": screen["item"]["ticket"], "answer": answer}
            )
            times.append(time.perf_counter() - began)
    figures = {"first_item_ms": first, "median_ms": median(times), "p95_ms": quantiles(times, n=20)[-1]}
    return {"items": items} | {name: round(1000 * seconds, 1) for name, seconds in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--postgres", metavar="URL")
    parser.add_argument("--only", choices=["crashes", "latency"])
    parser.add_argument("--items", type=int, nargs="+", default=[10_000, 100_000], help="each at least 700")
    parser.add_argument("--judgments", type=int, default=10_000)
    options = parser.parse_args()
    if options.only != "crashes":
        for items in options.items:
            with empty_address(options.postgres) as address:
                print(json.dumps(latency(address, items)), flush=True)
    if options.only != "latency":
        with empty_address(options.postgres) as address:
            result = crashes(address, options.judgments)
        print(json.dumps(result))
        if any(result["faults"].values()):
            raise SystemExit("The store lost, doubled or misassigned judgments.")


if __name__ == "__main__":
    main()
