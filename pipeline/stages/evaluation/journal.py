"""Dear results, kept in the cache a chunk at a time: a crash or another judge repeats none of them."""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pipeline.cache import cache_folder
from pipeline.console import progress
from pipeline.hashing import digest
from pipeline.models.world import World
from pipeline.outputs.workspace import versions, write_json
from pipeline.training.signals import uninterrupted

T = TypeVar("T")


@dataclass(frozen=True)
class Journal:
    world: World
    chunk: int
    patient: bool = True  # a signal waits until the chunk in hand is saved

    def map(self, label: str, key: object, items: Sequence[T], work: Callable[[Sequence[T]], list[Any]]) -> list[Any]:
        """One JSON value for each item. `key` and the items' own text must say all that decides them."""
        folder, setting, results = cache_folder() / "answers", (key, self.world.precision, versions()), []
        with progress(label, len(items)) as advance:
            for start in range(0, len(items), self.chunk):
                part = items[start : start + self.chunk]
                path = folder / f"{digest(setting, repr(part))}.json"
                known = self.world.once(partial(read, path))
                if known is None:
                    with uninterrupted(self.world) if self.patient else nullcontext():
                        known = work(part)
                        if any(result is not None for result in known):  # a judge that only fails may yet be mended
                            self.world.once(partial(write, path, known))
                results += known
                advance(len(part))
        return results


def read(path: Path) -> list[Any] | None:
    try:
        return list(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return None


def write(path: Path, results: list[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, results)
