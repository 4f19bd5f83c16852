"""Short names for models and measures, which stay distinct."""

import re
from collections.abc import Sequence

from rapidfuzz.distance import Prefix

LABEL_SIZE = 32


def numbered(names: Sequence[str]) -> list[str]:
    return [name if names.count(name) == 1 else f"{name} ({place})" for place, name in enumerate(names, 1)]


def short_names(names: Sequence[str]) -> list[str]:
    """The last part of each name, where that tells them apart."""
    ends = [re.split(r"[/\\:]", name.rstrip("/"))[-1] for name in names]
    return numbered([end if ends.count(end) == 1 else name for end, name in zip(ends, names, strict=True)])


def plot_labels(names: Sequence[str]) -> list[str]:
    """A long name would leave no room for a plot. It is cut down to where it parts from the name most like it."""

    def label(name: str) -> str:
        if len(name) <= LABEL_SIZE:
            return name
        shared = max((Prefix.similarity(name, other) for other in names if other != name), default=0)
        start = max(0, min(shared - LABEL_SIZE // 2, len(name) - LABEL_SIZE))
        end = start + LABEL_SIZE
        return ("…" if start else "") + name[start:end] + ("…" if end < len(name) else "")

    return numbered([label(name) for name in names])
