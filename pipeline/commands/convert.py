"""`align data convert`: any data that can be read, as JSON Lines in one of three shapes."""

import json
import tempfile
from collections.abc import Iterator

from pipeline.console import say
from pipeline.data.reading import read
from pipeline.data.stats import DataStats
from pipeline.data.writing import WRITERS, Json
from pipeline.preferences.store.datasets import open_datasets, pinned
from pipeline.settings.data import ConvertSettings


def run(settings: ConvertSettings) -> Iterator[Json]:
    use, write = WRITERS[settings.to]
    stats = DataStats(use)
    left_out = 0
    # Spool the rows to disk first, so that an error late in a file leaves no partial output that looks complete.
    with tempfile.TemporaryFile("w+") as spool:
        for group, rows in stats.select(read(open_datasets(pinned(settings.data), use)), write):
            spool.writelines(json.dumps(row) + "\n" for row in rows)
            if settings.to == "pairs":
                left_out += len(group.comparisons) - len(rows)
        stats.require_enough(max_skipped=1)
        say(stats.summary())
        if left_out:
            say(f"{left_out:,} comparisons in those rows are ties or have an unfinished response: see --to groups.")
        spool.seek(0)
        yield from map(json.loads, spool)
