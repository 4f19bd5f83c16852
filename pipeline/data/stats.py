"""The count of what was read, kept and skipped, and the rule for when too much was skipped."""

import json
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self, TextIO, TypeVar

import numpy as np

from pipeline.console import progress
from pipeline.data.group import Group, Unusable, agreement
from pipeline.data.reading import Entry
from pipeline.data.shapes import FLAT_TREE, TREE
from pipeline.data.uses import NO_RANKING, NO_RESPONSE, USES, Use
from pipeline.errors import UserError

T = TypeVar("T")

TREES = (TREE.name, FLAT_TREE.name)
TOO_LONG = "too long"
TEMPLATE = "the chat template"  # the start of every reason that a template gives

# Skips for this reason do not count towards --max-skipped. A whole tree is one row of its file, and a message with
# fewer than two replies has no ranking to lose.
UNBRANCHED = "messages of a tree with no two replies to compare"


@dataclass
class DataStats:
    use: Use
    rows: int = 0
    shapes: dict[str, int] = field(default_factory=Counter)
    skipped: dict[str, int] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)  # the file and line where each reason first occurs
    columns: list[str] = field(default_factory=list)
    duplicates: int = 0
    longer_wins: float | None = None
    shortened: int = 0
    tokens: dict[str, int] = field(default_factory=dict)

    @property
    def kept(self) -> int:
        return self.rows - sum(self.skipped.values())

    def select(
        self, entries: Iterable[Entry], prepare: Callable[[Group], T], log: TextIO | None = None
    ) -> Iterator[tuple[Group, T]]:
        """Yield each usable group with what `prepare` made of it. Count the others, and list them in `log`."""
        hashes, longer = array("q"), array("d")
        with progress("reading rows", None) as advance:
            for entry in entries:
                self.rows += 1
                self.shapes[entry.shape] += 1
                if self.rows % 1000 == 0:
                    advance(1000)
                try:
                    if isinstance(entry.content, Unusable):
                        raise entry.content
                    if self.use == "preferences" and entry.shape in TREES and len(entry.content.responses) < 2:
                        raise Unusable(UNBRANCHED)
                    self.columns = self.columns or list(entry.content.columns)
                    group = USES[self.use](entry.content)
                    prepared = prepare(group)
                except Unusable as reason:
                    self.skip(entry, str(reason), log)
                    continue
                messages = [response.message for response in group.responses]
                hashes.append(hash(repr((group.prompt, group.tools, messages, group.comparisons, group.annotator))))
                if (
                    wins := agreement([len(response.text) for response in group.responses], group.comparisons)
                ) is not None:
                    longer.append(wins)
                yield group, prepared
        self.duplicates = len(hashes) - len(np.unique(hashes))
        self.longer_wins = float(np.mean(longer)) if longer else None

    def count(self, entries: Iterable[Entry], prepare: Callable[[Group], object] = lambda _: None) -> Self:
        for _ in self.select(entries, prepare):
            pass
        return self

    def skip(self, entry: Entry, reason: str, log: TextIO | None) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, f"{entry.file}, line {entry.line}")
        if log:
            print(json.dumps({"file": entry.file, "line": entry.line, "reason": reason}), file=log)

    def reasons(self) -> str:
        ordered = sorted(self.skipped.items(), key=lambda item: -item[1])
        return "; ".join(f"{count:,} {reason} (first: {self.first_skipped[reason]})" for reason, count in ordered)

    def summary(self) -> str:
        line = f"{self.kept:,} of {self.rows:,} rows kept as {self.use} ({', '.join(self.shapes)})."
        shortened = f" {self.shortened:,} keep only their latest turns." if self.shortened else ""
        return line + shortened + (f" Skipped: {self.reasons()}." if self.skipped else "")

    def objection(self, max_skipped: float) -> str | None:
        """Why a stage will not train on this data, if it will not."""
        rows = self.rows - self.skipped.get(UNBRANCHED, 0) if self.kept else self.rows
        lost = rows - self.kept
        if self.kept and lost <= max_skipped * rows + 1e-9:
            return None
        if self.skipped.get(NO_RESPONSE, 0) + self.skipped.get(NO_RANKING, 0) == self.rows:
            needed = "ranked responses, such as chosen and rejected" if self.use == "preferences" else "responses"
            mapping = "chosen=COLUMN,rejected=COLUMN" if self.use == "preferences" else "response=COLUMN"
            columns = f"Its columns are: {', '.join(self.columns[:20])}. " if self.columns else ""
            return (
                f"This stage needs {needed}, but the data holds {', '.join(self.shapes)} ({self.reasons()}). "
                f"{columns}Give other data, or map columns as in PATH,{mapping}."
            )
        remedies = []
        if TOO_LONG in self.skipped:
            longest = f" (the longest row has {self.tokens['max']:,} tokens)" if self.tokens else ""
            remedies.append(f"Keep long rows with a higher --max-length{longest} or with --keep-latest-turns.")
        if any(reason.startswith(TEMPLATE) for reason in self.skipped):
            remedies.append("--template plain can show every kind of message.")
        if self.kept:
            remedies.append(f"Accept the loss with --max-skipped {math.ceil(100 * lost / rows) / 100}.")
        return f"{lost:,} of {rows:,} rows would be skipped: {self.reasons()}. {' '.join(remedies)}".strip()

    def require_enough(self, max_skipped: float) -> None:
        if objection := self.objection(max_skipped):
            raise UserError(objection)

    def to_json(self) -> dict[str, Any]:
        return {"kept": self.kept, **vars(self)}
