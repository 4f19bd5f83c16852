"""Costly results, cached a chunk at a time, so that none is computed again after a crash or for another judge."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pipeline.console import progress
from pipeline.distributed.world import World
from pipeline.running.memo import remembered
from pipeline.running.signals import uninterrupted

T = TypeVar("T")


@dataclass(frozen=True)
class Journal:
    world: World
    chunk: int
    defer_signals: bool = True  # Ctrl-C and SIGTERM take effect only once the current chunk is saved

    def map(self, label: str, key: object, items: Sequence[T], work: Callable[[Sequence[T]], list[Any]]) -> list[Any]:
        """One JSON value for each item. `key` and the items' reprs must cover everything that the values depend on."""
        results = []
        with progress(label, len(items)) as advance:
            for start in range(0, len(items), self.chunk):
                part = items[start : start + self.chunk]
                with uninterrupted(self.world) if self.defer_signals else nullcontext():
                    results += remembered(self.world, "answers", (key, repr(part)), partial(work, part))
                advance(len(part))
        return results
