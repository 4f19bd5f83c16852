"""A store's figures for the lead's view. Run as a program, it reads an address and writes them as JSON."""

import json
import subprocess
import sys
from threading import Lock

from pipeline.console import Json
from pipeline.errors import UserError
from pipeline.preferences.analysis.stats import store_stats
from pipeline.preferences.store.records import AnnotationPlan
from pipeline.preferences.store.store import Store

DISPUTED = 1000
SMALL_STORE = 2_000  # items and judgments. Their figures take less time than starting a process does


def figures_of(store: Store) -> Json:
    figures = store_stats(store, DISPUTED).to_json()
    del figures["kappas"]
    return figures


class Figures:
    """They are worked out once for each state of the store, and for a large one in a process of their own.

    In the server's process that work would hold the interpreter's lock for seconds, and annotators would wait.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.lock = store, Lock()
        self.latest, self.plan = -1, AnnotationPlan()
        self.figures: Json = {}

    def current(self) -> Json:
        """As of this call or later. Calls that wait for the lock together are served by one run."""
        asked_at = self.store.latest()
        with self.lock:
            latest, plan = self.store.latest(), self.store.plan()
            if self.latest < asked_at or self.plan != plan:
                self.figures = figures_of(self.store) if latest <= SMALL_STORE else self.from_a_process()
                self.latest, self.plan = latest, plan
            return self.figures

    def from_a_process(self) -> Json:
        address = self.store.database.whole_address  # it goes through a pipe, since anyone can read a command line
        command = [sys.executable, "-P", "-m", __name__]
        child = subprocess.run(command, input=json.dumps(address), capture_output=True, text=True, check=False)
        if child.returncode:
            raise UserError("The figures could not be worked out. `align prefs stats` on this store will say why.")
        return dict(json.loads(child.stdout))


def main() -> None:
    with Store(json.load(sys.stdin)) as store:
        json.dump(figures_of(store), sys.stdout)


if __name__ == "__main__":
    main()
