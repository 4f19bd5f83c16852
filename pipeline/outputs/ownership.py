"""What a recipe tells the stage that it runs. It travels in the environment, to reach a launched stage too."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

VARIABLE = "ALIGN_RECIPE_STAGE"


class Ownership(NamedTuple):
    recipe: str = ""  # a hash that is recorded with the run. It is empty for a run by hand
    replaces_own: bool = False  # an outdated result of this recipe's is replaced unasked
    skips_finished: bool = False  # even with `overwrite`
    needed_by: str = ""  # a later, unfinished stage, which could not resume if this result were replaced


def current_ownership() -> Ownership:
    return Ownership(*json.loads(os.environ.get(VARIABLE, "[]")))


@contextmanager
def owned(ownership: Ownership) -> Iterator[None]:
    os.environ[VARIABLE] = json.dumps(ownership)
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)
