"""Time of each of the lead's requests on a large store.

python -m benchmarks.review --items 200000 --people 300
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Iterator

from pipeline.data.group import Comparison, Group, Response, assistant, user
from pipeline.preferences.review.session import ReviewSession
from pipeline.preferences.store.forgetting import forget
from pipeline.preferences.store.records import Item, Judgment, Record
from pipeline.preferences.store.store import Store

REQUESTS = [
    {"action": "figures"},
    {"action": "item", "item": "7"},
    {"action": "items"},
    {"action": "items", "search": "nowhere"},
    {"action": "items", "name": "person 7"},
    *({"action": "items", "kind": kind} for kind in ("settled", "gold", "flagged")),
    {"action": "settle", "item": "7", "ranks": [2, 1]},
    {"action": "retire", "item": "8"},
    {"action": "exclude", "name": "person 7"},
]


def records(items: int, people: int) -> Iterator[Record]:
    """Short pairs with two votes each."""
    rng = random.Random(0)
    for n in range(items):
        group = Group([user(f"What is {n} plus 7?")], [Response(assistant(f"It is {n + more}.")) for more in (7, 0)])
        names = [f"person {number}" for number in rng.sample(range(people), 2)]
        votes = [Judgment(name, [Comparison(0, 1, float(rng.random() < 0.9))]) for name in names]
        yield Record(Item.of(group, str(n)), votes)


def report(request: object, began: float) -> None:
    print(json.dumps({"request": request, "seconds": round(time.monotonic() - began, 2)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, default=200_000)
    parser.add_argument("--people", type=int, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Store(f"{scratch}/votes.db", "create") as store:
        os.environ["ALIGN_CACHE"] = f"{scratch}/cache"
        store.merge(records(options.items, options.people))
        session = ReviewSession(store)
        for request in REQUESTS:
            began = time.monotonic()
            while (reply := session.handle(request)).get("pending"):
                pass
            if "error" in reply:
                raise SystemExit(reply["error"])
            report(request, began)
        began = time.monotonic()
        forget(store, "person 8")
        report("forget", began)


if __name__ == "__main__":
    main()
