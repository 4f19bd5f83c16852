"""Sources become a stream of groups, each with its place in a file, and of notes on all that gives no group."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

from pipeline.data import shapes, values
from pipeline.data.assembly import NamedCells
from pipeline.data.columns import SYNONYMS, VAGUE_EDITS, name_columns, plain_name
from pipeline.data.group import Group, Malformed, RuledOut, Unusable
from pipeline.data.in_memory import MAPPED
from pipeline.data.labels import NO, YES, Label, LabelReader, kind_of, word
from pipeline.data.sources import Part, Source, content_hash, parts
from pipeline.data.text_files import LeftOut, NumberedRow, malformed
from pipeline.data.trees import FLAT_COLUMNS, grow_trees
from pipeline.errors import UserError, suggest

LABEL = "label"  # what any column that labels.py obeys is read as
NUMBER_OR_TIME = re.compile(r"[-+]?\d[-+\d:./TZ ]*")
MAX_UNREADABLE_ROWS = 100  # opening rows that may lack columns before the whole file is taken to have no known shape


@dataclass(frozen=True, slots=True)
class Entry:
    """A group, or the reason why a row gave none."""

    file: str
    line: int
    shape: str
    content: Group | Unusable


class Column(NamedTuple):
    """A column that a source has, and what it is read as, if it is read."""

    name: str
    read_as: str | None


Entries = Iterator[Entry | Column | LeftOut]


class Dataset(Protocol):
    """One source, ready to be read any number of times."""

    def names(self) -> list[str]:
        """What its entries depend on beside its content, such as the files that they name."""

    def content_hash(self) -> str: ...

    def entries(self) -> Entries: ...


@dataclass(frozen=True)
class FileDataset:
    source: Source

    def names(self) -> list[str]:
        found, left_out = parts(self.source)
        return [*(part.name for part in found), *left_out]

    def content_hash(self) -> str:
        return content_hash(self.source)

    def entries(self) -> Entries:
        for entry in read_source(self.source):
            if isinstance(entry, Entry) and entry.shape == shapes.EXPORT.name:
                raise malformed(entry.file, entry.line, shapes.MIXED_EXPORT)
            yield entry


def read(datasets: Iterable[Dataset]) -> Entries:
    for dataset in datasets:
        yield from dataset.entries()


def groups_in(entries: Entries) -> Iterator[Group]:
    return (entry.content for entry in entries if isinstance(entry, Entry) and isinstance(entry.content, Group))


def read_source(source: Source) -> Entries:
    found, left_out = parts(source)
    yield from left_out
    count, labels = 0, LabelReader(source.ignored, source.min_score)
    for part in found:
        before = count
        for entry in read_part(source, part, labels):
            yield entry
            if isinstance(entry, Entry) and (count := count + 1) == source.limit:
                return
        if count == before:
            yield LeftOut(f"{part.name} (no rows)")
    if not count:
        raise UserError(f"{source.path} holds no rows. Give a file with data.")
    if not labels.has_met_scores:
        source.refuse("has no score or rating of a single response", "min_score")


@dataclass(frozen=True)
class Layout:
    """How rows with certain columns are read."""

    shape: shapes.Shape | None
    names: dict[str, str]  # our name for each column, and the file's
    others: dict[str, str]  # those that the shape does not read, which may yet be labels
    columns: tuple[Column, ...]
    vague_edit: str | None = None  # a column taken for edits only by a name that may mean something else
    edits: str | None = None  # `response` or `chosen`, if the user has mapped to it what may be a column of edits


def layout_of(source: Source, header: tuple[str, ...], exported: bool) -> Layout:
    names = name_columns(header, tuple(source.columns.items()), source.ignored)
    shape = shapes.recognise(tuple(names))
    if exported and shape and "responses" in shape.columns:
        shape = shapes.EXPORT
    unread = {name: in_file for name, in_file in names.items() if shape and not shape.reads(name)}
    others = {name if name in source.columns else in_file: in_file for name, in_file in unread.items()}
    read_as = {in_file: name for name, in_file in names.items() if name not in unread}
    read_as |= {in_file: LABEL for name, in_file in others.items() if kind_of(name)}
    is_vague = "edit" not in unread | source.columns and plain_name(names.get("edit", "")) in VAGUE_EDITS
    has_original = any(plain_name(name) in SYNONYMS["response"] for name in header if name != names.get("response"))
    edits = "chosen" if source.columns.get("chosen") else None
    edits = "response" if source.columns.get("response") and has_original else edits
    columns = tuple(Column(name, read_as.get(name)) for name in header)
    return Layout(shape, names, others, columns, names["edit"] if is_vague else None, edits)


def read_part(source: Source, part: Part, labels: LabelReader) -> Entries:
    layouts = lru_cache(maxsize=256)(partial(layout_of, source))
    reader = RowReader(part.name, labels)
    file_shape: shapes.Shape | None = None
    flat: list[NumberedRow] = []
    early_faults: list[tuple[int, UserError]] = []
    previous = None
    for row in part.records():
        if isinstance(row, LeftOut):
            yield row
            continue
        line, record = row
        if all(map(values.blank, record.values())):
            continue
        if isinstance(record.get("data"), dict) and "annotations" in record:
            record = record | record["data"]
        layout = layouts(tuple(record), "align" in record and shapes.holds_object(record["align"]))
        if file_shape is None:
            if fault := unreadable(source, part.name, line, record, layout.shape):
                early_faults.append((line, fault))
                if len(early_faults) > MAX_UNREADABLE_ROWS:
                    raise early_faults[0][1]
                continue
            assert layout.shape
            file_shape = layout.shape
            for early, _ in early_faults:
                yield Entry(part.name, early, file_shape.name, Unusable("missing columns"))
        if layout.shape is None:
            yield Entry(part.name, line, file_shape.name, Unusable("missing columns"))
            continue
        if layout is not previous:
            previous = layout
            yield from layout.columns
        if layout.shape is shapes.FLAT_TREE:
            flat.append((line, {name: record.get(layout.names.get(name, "")) for name in FLAT_COLUMNS}))
        else:
            yield from reader.entries(line, layout, record)
    if file_shape is None and early_faults:
        raise early_faults[0][1]
    for line, root in grow_trees(part.name, flat):
        if values.blank(root["parent_id"]):
            yield from reader.entries(line, Layout(shapes.FLAT_TREE, {"prompt": "root"}, {}, ()), {"root": root})
        else:
            yield Entry(part.name, line, shapes.FLAT_TREE.name, Unusable("the parent message is missing"))


def unreadable(
    source: Source, file: str, line: int, record: NamedCells, shape: shapes.Shape | None
) -> UserError | None:
    present = {plain_name(name) for name in record}
    for column_name in source.columns.values():
        if column_name and plain_name(column_name) not in present:
            return malformed(file, line, f"there is no column '{column_name}'. {suggest(column_name, record)}")
    if "align_judgment_key" in present:
        return malformed(file, line, "this is a store's export with its `align` column split up. Give it as exported")
    if shape is None:
        found = ", ".join(values.show(name) for name in list(record)[:12])
        remedy = f"{source.path},prompt=COLUMN,response=COLUMN (or response_a=, response_b= and winner=)"
        remedy = MAPPED if source.rows else remedy
        return malformed(file, line, f"the columns {found} match no known shape. Say what they hold, as in {remedy}")
    return None


@dataclass(frozen=True)
class RowReader:
    file: str
    labels: LabelReader

    def entries(self, line: int, layout: Layout, record: dict[str, Any]) -> Entries:
        assert layout.shape
        row = {name: record[in_file] for name, in_file in layout.names.items()}
        try:
            labels = self.row_labels(layout, row, record) if layout.others else []
            for found in self.groups(layout, row, labels, {} if layout.shape in shapes.TREES else record):
                yield found if isinstance(found, Column) else Entry(self.file, line, layout.shape.name, found)
        except Unusable as reason:
            yield Entry(self.file, line, layout.shape.name, reason)
        except Malformed as cause:
            raise malformed(self.file, line, cause) from None

    def row_labels(self, layout: Layout, row: NamedCells, record: dict[str, Any]) -> list[Label]:
        """Raises if they rule the row out."""
        assert layout.shape
        labels = list(self.labels.find({name: record[in_file] for name, in_file in layout.others.items()}))
        try:
            self.labels.check_row(labels)
        except RuledOut as reason:
            with suppress(Unusable, Malformed):
                groups = (group for group in layout.shape.read(row) if isinstance(group, Group))
                marked = (self.labels.apply_to_turns(group) if turn_fields(group) else group for group in groups)
                reason.group = next((replace(group, columns=record) for group in marked), None)
            raise
        return labels

    def groups(
        self, layout: Layout, row: dict[str, Any], labels: list[Label], columns: dict[str, Any]
    ) -> Iterator[Group | Unusable | Column]:
        assert layout.shape
        if layout.edits == "response" and values.blank(row.get("response")):
            raise RuledOut(shapes.NOT_EDITED)
        doubt = layout.vague_edit and unclear_edit(layout.vague_edit, row["edit"])
        for group in layout.shape.read(row):
            if isinstance(group, Unusable):
                yield group
                continue
            if self.labels.min_score is not None and len(group.responses) > 1 and not group.edited:
                raise Malformed("min_score is for rows of one response, and this one ranks several. Remove it")
            if layout.edits == "chosen" and len({response.text.strip() for response in group.responses}) == 1:
                group = replace(group, edited=False)
            if fields := turn_fields(group):
                yield from (Column(f"{name} (in a turn)", LABEL if kind_of(name) else None) for name in fields)
                group = self.labels.apply_to_turns(group)
            if labels:
                group = self.labels.apply(group, labels)
            yield replace(group, columns=columns, doubt=doubt or group.doubt)


def unclear_edit(name: str, value: Any) -> str | None:
    if isinstance(value, bool) or values.blank(value):
        return None
    if word(value) in YES | NO or NUMBER_OR_TIME.fullmatch(str(value).strip()):
        return (
            f"{name} is {values.show(value)}, which may be a corrected response, or say whether or when there was one. "
            f"Add ,edit={name} or ,ignore={name}"
        )
    return None


def turn_fields(group: Group) -> Sequence[str]:
    """The names of the fields in a group's messages that are no part of what was said."""
    messages = [*group.prompt, *[response.message for response in group.responses]]
    return [name for message in messages if isinstance(message, values.AnnotatedMessage) for name in message.fields]
