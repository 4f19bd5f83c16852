"""Costly results, kept in the cache under a hash of all that decides them."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from pipeline.cache import cache_folder
from pipeline.distributed.world import World
from pipeline.hashing import digest
from pipeline.outputs.workspace import versions, write_json

libraries = cache(versions)


def remembered(world: World, kind: str, key: object, work: Callable[[], list[Any]]) -> list[Any]:
    """`work` returns JSON values. Every process calls this together."""
    path = cache_folder() / kind / f"{digest(key, world.precision, libraries())}.json"

    def read() -> list[Any] | None:
        with suppress(OSError, ValueError):
            return list(json.loads(path.read_bytes()))
        return None

    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, results)

    if (known := world.once(read)) is not None:
        return known
    results = work()
    if any(result is not None for result in results):  # a judge that only fails may yet be mended
        world.once(write)
    return results
