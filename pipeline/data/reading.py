"""Sources become a stream of groups, each with its place in a file, and of notes on all that gives no group."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

from pipeline.data import shapes, values
from pipeline.data.assembly import NamedCells
from pipeline.data.columns import SYNONYMS, name_columns, plain_name
from pipeline.data.group import Group, Malformed, RuledOut, Unusable
from pipeline.data.labels import Labels, kind_of
from pipeline.data.sources import Part, Source, content_hash, parts
from pipeline.data.text_files import LeftOut, NumberedRow, malformed
from pipeline.data.trees import FLAT_COLUMNS, grow_trees
from pipeline.errors import UserError, suggest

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
    count = 0
    for part in found:
        before = count
        for entry in read_part(source, part):
            yield entry
            if isinstance(entry, Entry) and (count := count + 1) == source.limit:
                return
        if count == before:
            yield LeftOut(f"{part.name} (no rows)")
    if not count:
        raise UserError(f"{source.path} holds no rows. Give a file with data.")


@dataclass(frozen=True)
class Layout:
    """How rows with certain columns are read."""

    shape: shapes.Shape | None
    names: dict[str, str]  # our name for each column, and the file's
    others: tuple[str, ...]  # our names of those that the shape does not read, which may yet be labels
    columns: tuple[Column, ...]
    rules_out: bool = False  # one of the others can take a row out of every stage
    edits: str | None = None  # `response` or `chosen`, if the user has mapped to it what may be a column of edits


def layout_of(source: Source, header: tuple[str, ...], exported: bool) -> Layout:
    names = name_columns(header, tuple(source.columns.items()), source.ignored)
    shape = shapes.recognise(tuple(names))
    if exported and shape and "responses" in shape.columns:
        shape = shapes.EXPORT
    others = tuple(name for name in names if shape and not shape.reads(name))
    read_as = {in_file: name for name, in_file in names.items() if name not in others or kind_of(name)}
    rules_out = any(kind_of(name) in ("include", "exclude", "media") for name in others)
    has_original = any(plain_name(name) in SYNONYMS["response"] for name in header if name != names.get("response"))
    edits = "chosen" if source.columns.get("chosen") else None
    edits = "response" if source.columns.get("response") and has_original else edits
    return Layout(shape, names, others, tuple(Column(name, read_as.get(name)) for name in header), rules_out, edits)


def read_part(source: Source, part: Part) -> Entries:
    layouts = lru_cache(maxsize=256)(partial(layout_of, source))
    reader = RowReader(part.name, Labels(source.ignored, source.min_score))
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
            yield from reader.entries(line, Layout(shapes.FLAT_TREE, {"prompt": "root"}, (), ()), {"root": root})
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
        return malformed(file, line, f"the columns {found} match no known shape. Say what they hold, as in {remedy}")
    return None


@dataclass(frozen=True)
class RowReader:
    file: str
    labels: Labels

    def entries(self, line: int, layout: Layout, record: dict[str, Any]) -> Entries:
        shape = layout.shape
        assert shape
        row = {name: record[in_file] for name, in_file in layout.names.items()}
        others = {name: row[name] for name in layout.others}
        columns = {} if shape in (shapes.TREE, shapes.FLAT_TREE) else record
        try:
            if layout.rules_out:
                self.labels.check_row(others)
            if layout.edits == "response" and values.blank(row.get("response")):
                raise RuledOut(shapes.NOT_EDITED)
            for group in shape.read(row):
                if isinstance(group, Unusable):
                    yield Entry(self.file, line, shape.name, group)
                    continue
                if layout.edits == "chosen" and len({response.text.strip() for response in group.responses}) == 1:
                    group = replace(group, edited=False)
                if fields := turn_fields(group):
                    yield from (Column(f"{name} (in a turn)", name if kind_of(name) else None) for name in fields)
                    group = self.labels.apply_to_turns(group)
                if others and not group.edited:
                    group = self.labels.apply(group, others)
                yield Entry(self.file, line, shape.name, replace(group, columns=columns))
        except Unusable as reason:
            yield Entry(self.file, line, shape.name, reason)
        except Malformed as cause:
            raise malformed(self.file, line, cause) from None


def turn_fields(group: Group) -> Sequence[str]:
    """The names of the fields in a group's messages that are no part of what was said."""
    messages = [*group.prompt, *[response.message for response in group.responses]]
    return [name for message in messages if isinstance(message, values.AnnotatedMessage) for name in message.fields]
