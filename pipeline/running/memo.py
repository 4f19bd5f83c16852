"""Costly results, kept in the cache under a hash of all that decides them."""

from collections.abc import Callable
from functools import cache
from typing import Any

from pipeline.cache import read_value, write_value
from pipeline.distributed.world import World
from pipeline.outputs.workspace import versions

libraries = cache(versions)


def remembered(world: World, kind: str, key: object, work: Callable[[], list[Any]]) -> list[Any]:
    """`work` returns JSON values. Every process calls this together."""
    key = key, world.precision, libraries()
    if (known := world.once(lambda: read_value(kind, key))) is not None:
        return list(known)
    results = work()
    if any(result is not None for result in results):  # a judge that only fails may yet be mended
        world.once(lambda: write_value(kind, key, results))
    return results
