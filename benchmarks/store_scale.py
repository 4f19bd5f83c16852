"""Time of each command on a large store, and how long an annotator waits while it is being imported.

python -m benchmarks.store_scale --items 200000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import quantiles
from uuid import uuid4

from pipeline.preferences.annotation.session import AnnotationSession
from pipeline.preferences.store.store import Store


def write_rows(path: Path, items: range, people: int = 1) -> str:
    with path.open("w") as file:
        for n in items:
            for person in range(people):
                row = {"prompt": f"What is {n} plus 7?", "chosen": f"It is {n + 7}.", "rejected": f"It is {n}."}
                print(json.dumps(row | {"annotator": f"person {person}"}), file=file)
    return str(path)


def start(*arguments: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "pipeline", *arguments]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def measure(name: str, *arguments: str) -> None:
    began = time.monotonic()
    _, status, usage = os.wait4(start(*arguments).pid, 0)
    if status:
        raise SystemExit(f"align {' '.join(arguments)} failed.")
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps({"run": name, "seconds": round(time.monotonic() - began, 1), "peak_mb": round(peak)}), flush=True)


def annotate_during_import(rows: str, address: str) -> None:
    """The annotator answers five times a second."""
    waits, refused = [], 0
    with Store(address, "write") as store:
        store.configure(people_per_item=2)
        session = AnnotationSession(store)
        screen = session.handle({"action": "next", "name": "annotator"})
        importing = start("prefs", "import", rows, "--store", address)
        while importing.poll() is None:
            answer, began = {"key": uuid4().hex, "seconds": 1, "ranks": [1, 2]}, time.monotonic()
            reply = session.handle(
                {"action": "submit", "name": "annotator", "item": screen["item"]["ticket"], "answer": answer}
            )
            waits.append(1000 * (time.monotonic() - began))
            if "error" in reply:
                refused += 1
            else:
                screen = reply
            time.sleep(0.2)
    figures = {"answers": len(waits), "refused": refused, "p95_ms": round(quantiles(waits, n=20)[-1])}
    print(json.dumps({"run": "annotating during an import"} | figures | {"longest_ms": round(max(waits))}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, default=200_000)
    parser.add_argument("--crowd", type=int, default=2000, help="people on one item")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ALIGN_CACHE"] = f"{scratch}/cache"
        rows, store = write_rows(Path(scratch, "rows.jsonl"), range(options.items)), f"{scratch}/votes.db"
        measure("import", "prefs", "import", rows, "--store", store)
        measure("import again", "prefs", "import", rows, "--store", store)
        measure("check", "data", "check", store, "--stage", "dpo")
        measure("stats", "prefs", "stats", "--store", store)
        measure("export", "prefs", "export", "--store", store)
        crowd, store = write_rows(Path(scratch, "crowd.jsonl"), range(1), options.crowd), f"{scratch}/crowd.db"
        measure("import a crowd", "prefs", "import", crowd, "--store", store)
        measure("stats of a crowd", "prefs", "stats", "--store", store)
        first, store = write_rows(Path(scratch, "first.jsonl"), range(-2000, 0)), f"{scratch}/busy.db"
        start("prefs", "import", first, "--store", store).wait()
        annotate_during_import(rows, store)


if __name__ == "__main__":
    main()
