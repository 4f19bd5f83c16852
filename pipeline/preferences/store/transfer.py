"""Rows into and out of a store. An exported row is a group, with what only a store knows in extra columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.data import values
from pipeline.data.columns import plain_name
from pipeline.data.files import malformed
from pipeline.data.group import Comparison, Group, Malformed, Unusable
from pipeline.data.reading import read
from pipeline.data.sources import Source
from pipeline.errors import UserError
from pipeline.hashing import digest
from pipeline.preferences.store.address import is_store
from pipeline.preferences.store.records import (
    ID_COLUMNS,
    RANKABLE,
    Item,
    Judgment,
    Kind,
    Record,
    fingerprint,
    spellings,
)
from pipeline.preferences.store.rows import judged, to_row
from pipeline.preferences.store.store import IdTaken, Store
from pipeline.settings.parsing import explain
from pipeline.settings.preferences import PlanSettings

DETAILS = ("key", "kind", "at", "seconds", "shown", "skipped", "written", "comment")
OTHER_IDS = (
    "If another data set has these ids, import it apart with --id-prefix. If they name prompts, add --no-own-ids"
)


class Details(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: str = Field(min_length=1)
    kind: Kind
    at: str
    seconds: float | None = None
    shown: list[int] = []
    skipped: bool = False
    written: str = ""
    comment: str = ""


class Superseded(Details):
    annotator: str = ""
    comparisons: list[Comparison] = []
    all_bad: bool = False
    flags: list[tuple[int, str]] = []


class ChosenPlan(PlanSettings):
    guidelines: str | None = None


class Extras(BaseModel):
    """The `align` column of an exported row."""

    model_config = ConfigDict(extra="forbid")

    collection: str = ""
    origins: list[dict[str, Any] | None] = []
    judgment: Details | None = None
    superseded: list[Superseded] = []
    plan: ChosenPlan | None = None


def export_rows(store: Store) -> Iterator[dict[str, Any]]:
    """Every item and vote. The first row also carries the plan."""
    plan = store.chosen_plan()
    for record in store.records():
        for row in exported(record):
            if plan:
                row["align"]["plan"], plan = plan, {}
            yield row


def exported(record: Record) -> Iterator[dict[str, Any]]:
    """An item's rows. Superseded answers are nested in the row that replaced them, so no stage trains on them."""
    item = record.item
    about = present({"collection": item.collection, "origins": list(item.origins)})
    if not record.judgments:
        yield {"id": item.id, **to_row(item.group), "align": about}
    for last in record.current:
        earlier = [judgment for judgment in record.judgments if judgment.voter == last.voter and judgment is not last]
        extras = {
            "judgment": fields(last, DETAILS),
            "superseded": [fields(judgment, tuple(Superseded.model_fields)) for judgment in earlier],
        }
        yield {"id": item.id, **to_row(judged(item, last)), "align": about | present(extras)}


def fields(judgment: Judgment, names: Sequence[str]) -> dict[str, Any]:
    return present({name: getattr(judgment, name) for name in names})


def present(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if value is not False and value not in (None, "", [])}


@dataclass
class Intake:
    """Everything that some sources hold. It is read whole before the store is opened, so bad data never locks it."""

    kind: Kind
    id_prefix: str = ""
    own_ids: bool = True
    records: list[Record] = field(default_factory=list)
    plan: dict[str, Any] = field(default_factory=dict)
    unreadable: Counter[str] = field(default_factory=Counter)
    first_unreadable: dict[str, str] = field(default_factory=dict)
    first_use: dict[str, tuple[str, str]] = field(default_factory=dict)  # by id: its fingerprint, and its first row

    def take(self, source: Source) -> None:
        if is_store(source.path):
            return self.take_store(source)
        repeats: defaultdict[str, int] = defaultdict(int)
        for entry in read([source]):
            try:
                if isinstance(entry.content, Unusable):
                    raise entry.content
                self.keep(self.convert(entry.content, repeats), f"{entry.file}, line {entry.line}")
            except Unusable as reason:
                self.unreadable[str(reason)] += 1
                self.first_unreadable.setdefault(str(reason), f"{entry.file}, line {entry.line}")
            except ValidationError as error:
                raise malformed(entry.file, entry.line, f"in 'align', {explain(error.errors()[0])}") from None
            except (Malformed, UserError) as error:
                raise malformed(entry.file, entry.line, error) from None

    def keep(self, record: Record, place: str) -> None:
        content = fingerprint(record.item.group)
        earlier, first = self.first_use.setdefault(record.item.id, (content, place))
        if earlier != content:
            remedy = "Correct one of them" if self.kind == "gold" else f"Correct one of them. {OTHER_IDS}"
            raise UserError(f"the id {values.show(record.item.id)} has other texts at {first}. {remedy}")
        self.records.append(record)

    def take_store(self, source: Source) -> None:
        if source != Source(path=source.path):
            raise UserError("A store is imported whole. Remove the options after its address.")
        with Store(source.path) as store:
            self.plan |= store.chosen_plan()
            for record in store.records():
                item = record.item
                renamed = Item.of(item.group, self.id_prefix + item.id, item.origins, item.collection)
                self.records.append(Record(renamed, record.judgments))

    def convert(self, group: Group, repeats: defaultdict[str, int]) -> Record:
        columns = {plain_name(name): value for name, value in group.columns.items()}
        ids = (columns[name] for name in ID_COLUMNS if self.own_ids and not values.blank(columns.get(name)))
        row_id = re.sub(r"^(\d+)\.0$", r"\1", values.text(next(ids, "")).strip())  # as pandas writes whole numbers
        extras = Extras.model_validate(columns["align"] if isinstance(columns.get("align"), dict) else {})
        item = Item.of(group, self.id_prefix + row_id if row_id else None, extras.origins, extras.collection)
        flags = [(index, flag) for index, response in enumerate(group.responses) for flag in response.flags]
        vote = Judgment(group.annotator or "", group.comparisons, self.kind, group.all_bad, flags)
        judgments = []
        if extras.plan:
            self.plan |= extras.plan.model_dump(exclude_none=True)
        if extras.judgment:
            judgments = [
                *(Judgment(**dict(earlier)) for earlier in extras.superseded),
                replace(vote, **dict(extras.judgment)),
            ]
        elif vote.comparisons or vote.all_bad or flags:
            # The key is a hash of the vote, so importing twice adds nothing. Equal rows in one source are numbered,
            # so they stay separate votes.
            content = vote_digest(item, vote)
            repeats[content] += 1
            judgments = [replace(vote, key=digest(content, repeats[content])[:32])]
        for judgment in judgments:
            judgment.check(len(group.responses))
        return Record(item, judgments)

    def losses(self) -> str:
        return "; ".join(f"{n:,} {why} (first: {self.first_unreadable[why]})" for why, n in self.unreadable.items())


def vote_digest(item: Item, vote: Judgment) -> str:
    """The same in whichever order a row lists the responses."""
    spelt = spellings(item.group)
    order = sorted(range(len(spelt)), key=spelt.__getitem__)
    plain = vote.renumbered([order.index(index) for index in range(len(order))])
    return digest(item.id, plain.annotator, plain.kind, plain.comparisons, plain.all_bad, plain.flags)


@dataclass(frozen=True)
class Imported:
    store: str
    rows: int
    new_items: int
    new_judgments: int
    unranked: int
    not_rankable: int
    unreadable: dict[str, int]
    losses: str

    def __str__(self) -> str:
        lines = [f"{self.rows:,} rows: {self.new_items:,} new items and {self.new_judgments:,} new judgments."]
        if self.unranked:
            hint = "If a column has it, write PATH,winner=COLUMN or PATH,ranks=COLUMN."
            lines.append(f"{self.unranked:,} rows hold no ranking. {hint}")
        if self.not_rankable:
            lines.append(f"{self.not_rankable:,} items are kept but not shown to people, who rank 2 to 9 responses.")
        if self.losses:
            lines.append(f"Rows that make no item: {self.losses}.")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "losses"}


def import_into(store: Store, intake: Intake) -> Imported:
    """Add what is new in the intake, all or none."""
    try:
        added = store.merge(intake.records, intake.plan)
    except IdTaken as error:
        raise UserError(f"{error} {OTHER_IDS}. Nothing was added.") from None
    unrankable = {record.item.id for record in intake.records if len(record.item.group.responses) not in RANKABLE}
    rows = len(intake.records) + intake.unreadable.total()
    unranked = sum(not record.judgments and record.item.id not in unrankable for record in intake.records)
    return Imported(store.name, rows, *added, unranked, len(unrankable), dict(intake.unreadable), intake.losses())
