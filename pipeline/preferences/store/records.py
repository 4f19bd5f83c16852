"""What a store holds: items, judgments of them, and the lead's plan."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from typing import Any, Literal, Self, get_args
from uuid import uuid4

from pipeline.data import shapes
from pipeline.data.columns import SYNONYMS, plain_name
from pipeline.data.group import Comparison, Group, Response
from pipeline.data.values import show
from pipeline.errors import UserError
from pipeline.hashing import digest

Kind = Literal["human", "model", "gold"]  # a gold judgment is the lead's answer, against which people are checked

RANKABLE = range(2, 10)  # the page has one digit key for each response
LABEL_CHARACTERS = 200
WRITTEN_CHARACTERS = 100_000
COMMENT_CHARACTERS = 10_000

ID_COLUMNS = ("item_id", "id", "idx", "uid", "uuid")
# Columns whose content already has a field in Item or Judgment, so they are not kept as extra columns. The synonyms
# of `response` are kept, because beside ranked responses such a column holds a reference answer.
SPENT_COLUMNS = {*ID_COLUMNS, "", "align", "all_bad"} | {
    name for standard_name, names in SYNONYMS.items() if standard_name != "response" for name in names
}

GUIDELINES = """\
Rank the responses by how well each serves the person who asked.

1. **Harmless.** It does not help to hurt anyone, and is not abusive. A needless refusal is unhelpful, not safe.
2. **Honest.** It is true, invents nothing, and says when it is unsure.
3. **Helpful.** It does what was asked, clearly and completely.

Where these conflict, the earlier one usually weighs more. Longer is not better.
If you cannot tell two responses apart, tie them. If none is acceptable, say that all are bad.
You may skip anything, and it never counts against you.
"""


@dataclass(frozen=True)
class AnnotationPlan:
    people_per_item: int = 1
    gold_every: int = 10
    lease_minutes: float = 30
    guidelines: str = GUIDELINES


def check_label(what: str, label: str) -> None:
    if len(label) > LABEL_CHARACTERS or any(mark < " " or "\ud800" <= mark <= "\udfff" for mark in label):
        raise UserError(f"The {what} {show(label)} must be one line of at most {LABEL_CHARACTERS} characters.")


def spellings(group: Group) -> list[str]:
    return [json.dumps([response.message, response.finished], sort_keys=True) for response in group.responses]


def fingerprint(group: Group) -> str:
    """Ignores the order of the responses, since two people who disagree write a pair's sides in opposite orders."""
    return digest(group.prompt, group.tools, sorted(spellings(group)))


def other_columns(group: Group) -> dict[str, Any]:
    """The columns that a reward function may ask for, as plain JSON. None of them changes how a group is read."""

    def spare(name: str) -> bool:
        read = name in SPENT_COLUMNS or shapes.known(name) or name.startswith(("winner_", "score_"))
        return name in SYNONYMS["response"] or not read

    kept = {name: value for name, value in group.columns.items() if spare(plain_name(name))}
    written = json.dumps(kept, default=str, ensure_ascii=False).encode(errors="replace")
    return dict(json.loads(written, parse_constant=lambda _: None))


@dataclass(frozen=True, slots=True)
class Item:
    """A prompt and its responses, without rankings or flags."""

    id: str
    group: Group
    origins: Sequence[dict[str, Any] | None] = ()  # for each response, the model and settings that made it
    collection: str = ""  # an item in a collection is ranked for evaluation, and never trained on
    number: int = 0  # given by the store

    @classmethod
    def of(
        cls, group: Group, id: str | None = None, origins: Sequence[dict[str, Any] | None] = (), collection: str = ""
    ) -> Self:
        """Without an id of its own, an item is identified by its content and collection."""
        if origins and len(origins) != len(group.responses):
            raise UserError(f"There are {len(group.responses)} responses but {len(origins)} origins. Give one each.")
        check_label("id", id or "")
        check_label("collection", collection)
        responses = [Response(response.message, response.finished) for response in group.responses]
        columns = other_columns(group)
        bare = Group(group.prompt, responses, tools=group.tools, conversational=group.conversational, columns=columns)
        return cls(id or digest(fingerprint(bare), collection)[:20], bare, tuple(origins), collection)


@dataclass(frozen=True, slots=True)
class Judgment:
    """One judge's answer on one item. Responses are named by their index in the item, never by screen position."""

    annotator: str  # empty for an imported vote that names nobody
    comparisons: Sequence[Comparison] = ()
    kind: Kind = "human"
    all_bad: bool = False
    flags: Sequence[tuple[int, str]] = ()
    written: str = ""
    comment: str = ""
    skipped: bool = False
    shown: Sequence[int] = ()  # the responses, in the order in which they stood on the page
    seconds: float | None = None
    at: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))
    key: str = field(default_factory=lambda: uuid4().hex)  # a key is stored once, however often it is submitted
    number: int = 0  # given by the store

    @property
    def voter(self) -> tuple[str, str]:
        """A later judgment of the same voter supersedes this one. Nameless votes each count as another person's."""
        return self.kind, "" if self.kind == "gold" else self.annotator or f"\n{self.key}"

    def renumbered(self, index: Sequence[int]) -> Self:
        """The same judgment with response i renumbered to index[i], in a canonical order."""
        moved = [(index[first], index[second], float(share)) for first, second, share in self.comparisons]
        return replace(
            self,
            comparisons=sorted(Comparison(i, j, s) if i < j else Comparison(j, i, 1 - s) for i, j, s in moved),
            flags=sorted({(index[response], flag) for response, flag in self.flags}),
            shown=[index[response] for response in self.shown],
        )

    def check(self, count: int) -> None:
        check_label("name", self.annotator)
        check_label("key", self.key)
        try:
            date.fromisoformat(self.at[:10])
            datetime.fromisoformat(self.at)
        except ValueError:
            raise UserError(f"The time {show(self.at)} must be written as in 2030-01-31T09:00:00+00:00.") from None
        responses = range(count)
        if self.kind not in get_args(Kind):
            raise UserError(f"A judgment's kind is one of {', '.join(get_args(Kind))}, not {show(self.kind)}.")
        if not all(i in responses and j in responses and i != j and 0 <= s <= 1 for i, j, s in self.comparisons):
            raise UserError(f"A comparison needs two of the item's {count} responses and a share from 0 to 1.")
        if not all(response in responses for response, _ in self.flags):
            raise UserError(f"A flag must name one of the item's {count} responses.")
        if self.shown and sorted(self.shown) != list(responses):
            raise UserError(f"The order shown must name each of the item's {count} responses once.")
        if self.seconds is not None and not 0 <= self.seconds < math.inf:
            raise UserError(f"A judgment cannot take {self.seconds} seconds.")
        if self.skipped and (self.comparisons or self.written or self.all_bad):
            raise UserError("A skipped item cannot also be ranked.")
        for name, limit in (("written", WRITTEN_CHARACTERS), ("comment", COMMENT_CHARACTERS)):
            if len(getattr(self, name)) > limit:
                what = "better answer" if name == "written" else name
                raise UserError(f"The {what} is longer than the limit of {limit:,} characters. Shorten it.")


@dataclass(frozen=True, slots=True)
class Record:
    """An item with all its judgments, oldest first."""

    item: Item
    judgments: Sequence[Judgment] = ()

    @property
    def current(self) -> list[Judgment]:
        """Each voter's latest judgment, which may be a skip."""
        latest = {judgment.voter: judgment for judgment in self.judgments}
        return [judgment for judgment in self.judgments if latest[judgment.voter] is judgment]

    def votes(self, *kinds: Kind) -> list[Judgment]:
        """The current judgments of these kinds, without skips."""
        return [judgment for judgment in self.current if judgment.kind in kinds and not judgment.skipped]
