"""A stage with a `grid:` becomes one stage for each combination of its values."""

import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.hashing import digest
from pipeline.recipe.rounds import Aliases, WrittenStage, mapping

MOST_RUNS = 256
LONGEST_LABEL = 24


def label(value: Any) -> str:
    """A value as part of a folder's name. One that cannot be shown whole ends in its hash."""
    text = f"{value:g}" if isinstance(value, float) and float(f"{value:g}") == value else str(value)
    if len(text) <= LONGEST_LABEL and re.fullmatch(r"[\w.-]*\w", text) and not isinstance(value, list | dict):
        return text
    shown = "" if "://" in text else re.split(r"[/\\]", text.rstrip("/"))[-1]  # no part of an address
    words = "_".join(re.findall(r"\w+", shown))[:LONGEST_LABEL]
    return f"{words}_{digest(text)[:6]}".lstrip("_")


def axes_of(entry: WrittenStage, overridden: Collection[str], grids: Aliases) -> dict[str, list[Any]]:
    """A setting that the command line has `overridden` is no longer varied. An earlier grid stands for its runs."""
    axes = {name: values for name, values in mapping(entry.values["grid"], "`grid`").items() if name not in overridden}
    if entry.round:
        raise UserError("a round goes on from one model, so it cannot hold a `grid`. Move that out of the block.")
    for name, values in axes.items():
        axes[name] = values = grids.get(values, values) if isinstance(values, str) else values
        if not isinstance(values, list) or not values:
            raise UserError(f"`grid` needs a list of values for {name}, as in {name}: [1, 2].")
        if name in entry.values or name in ("out", "name"):
            raise UserError(f"{name} is in `grid`, and is also fixed for the stage. Drop one of the two.")
        if max(Counter(label(value).casefold() for value in values).values()) > 1:
            raise UserError(f"`grid` has one value of {name} twice. Drop one.")
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise UserError(f"`grid` has {count:,} combinations, and the limit is {MOST_RUNS}.")
    return axes


def combinations(entry: WrittenStage, overridden: Collection[str], grids: Aliases) -> list[WrittenStage]:
    """Each is named after its values, so that adding a value leaves the finished runs as they are."""
    if "grid" not in entry.values:
        return [entry]
    axes, runs = axes_of(entry, overridden, grids), []
    fixed = {name: value for name, value in entry.values.items() if name != "grid"}
    for chosen in product(*axes.values()):
        varied = dict(sorted(zip(axes, chosen, strict=True)))
        suffix = "".join(f"-{name}-{label(value)}" for name, value in varied.items())
        place = {"out": Path(str(fixed["out"]), suffix[1:])} if "out" in fixed else {}
        runs.append(replace(entry, suffix=suffix, values=fixed | varied | place))
    return runs
