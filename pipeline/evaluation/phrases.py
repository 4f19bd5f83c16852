"""A report's numbers and names, as parts of sentences."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.console import Json, amount
from pipeline.statistics.estimates import HANDFUL, Proportion

LISTED = 8
SPOKEN = {"stop_rate": "the stop rate", "copied": "copying", "kl": "KL", "reward": "the judge's mean score"}


def listed(names: Sequence[str], most: int = LISTED) -> str:
    *first, last = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most else names
    return f"{', '.join(first)} and {last}" if first else last


def level(change: Json, key: str) -> str:
    """The baseline's or the model's figure."""
    count = change["difference"]["count"]
    if change["is_rate"] and count < HANDFUL:
        return f"{round(change[key] * count)} of {count}"
    return format(change[key], change["format"])


def signed(value: float, form: str) -> str:
    """A difference between percentages is in points."""
    text = format(100 * value, "+z.1f") if form.endswith("%") else format(value, f"+z{form}")
    return text if any(digit in text for digit in "123456789") else text.lstrip("+")


def difference(change: Json) -> tuple[str, str]:
    """The difference, and its interval."""
    found, form = change["difference"], change["format"]
    value = signed(found["value"], form) + (" points" if form.endswith("%") else "")
    return value, "" if found["low"] is None else f"{signed(found['low'], form)} to {signed(found['high'], form)}"


class Finding(NamedTuple):
    """A figure or a slice, in words."""

    name: str
    outcome: str
    has_direction: bool
    clause: str  # as in "the stop rate fell from 95.0% to 70.0%"
    levels: str  # as in "95.0% → 70.0%"
    evidence: str
    examples: list[Json]


def of_change(change: Json) -> Finding:
    name: str = SPOKEN.get(change["name"]) or change["name"]
    if change["name"] == "perplexity":
        name = change["label"].lower()  # which says what it was measured on
    start, end = level(change, "baseline"), level(change, "value")
    (value, interval), count = difference(change), amount(change["difference"]["count"], change["unit"])
    clause = f"{name} {'rose' if change['difference']['value'] > 0 else 'fell'} from {start} to {end}"
    evidence = f"{value} on {count}" + (f" (95% interval {interval})" if interval else "")
    direction = bool(change["direction"])
    return Finding(name, change["outcome"], direction, clause, f"{start} → {end}", evidence, change["examples"])


def of_slice(part: Json) -> Finding:
    rate = Proportion(**part["win_rate"])
    clause = f"its win rate on {part['name']} is {rate.amount}"
    evidence = f"{rate} on {amount(rate.count)}"
    return Finding(part["name"], part["outcome"], True, clause, f"wins {rate.amount}", evidence, part["examples"])


def findings_of(model: Json) -> Iterator[Finding]:
    yield from map(of_change, model["changes"])
    for part in model["slices"]:
        if part["win_rate"]:
            yield of_slice(part)
        yield from map(of_change, part["changes"])
