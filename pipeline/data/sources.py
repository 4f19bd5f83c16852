"""Where data comes from: files, folders, globs, saved data sets and the Hub."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_serializer, field_validator, model_validator

from pipeline.data import files, shapes
from pipeline.data.columns import SYNONYMS, name_columns
from pipeline.errors import UserError, first_line, suggest
from pipeline.hashing import digest, digest_files

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation"),
    "test": "test",
}


def without_password(text: str) -> str:
    """Hide the password of any database URL in a text."""
    hidden = re.sub(r"(://[^:/\s]*:)\S*@", r"\1***@", text)
    return re.sub(r"([?&](?:ssl)?password=)[^&,\s]*", r"\1***", hidden)


class Source(BaseModel):
    """One source of rows. As text it is `PATH,limit=500,split=test,prompt=MY_COLUMN`."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    path: str = Field(min_length=1)
    limit: int | None = Field(None, gt=0)
    split: str | None = None
    config: str | None = None
    data_dir: str | None = None
    revision: str | None = None
    sheet: str | None = None
    columns: dict[str, str] = {}
    # For a preference store only:
    labels: Literal["all", "human"] | None = None
    without: str | None = None  # annotators to leave out, joined by +
    flag: Literal["harmful", "untrue"] | None = None  # rank by this flag alone
    until: int | None = Field(None, ge=0)  # read the store as it was after this judgment

    @field_serializer("path", when_used="json")
    def public_path(self, path: str) -> str:
        return without_password(path)

    @model_validator(mode="before")
    @classmethod
    def from_text(cls, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return {"path": os.fspath(value)}
        if not isinstance(value, str):
            return value
        path, *options = [value] if os.path.exists(value) else re.split(r",(?=\w+=)", value)
        fields: dict[str, Any] = {"path": path, "columns": {}}
        for name, _, setting in (option.partition("=") for option in options):
            given = fields if name in cls.model_fields and name != "columns" else fields["columns"]
            if name in given and name != "without":
                raise ValueError(f"'{name}' is given twice for one source. Keep one.")
            given[name] = f"{given[name]}+{setting}" if name in given else setting
        return fields

    @field_validator("columns")
    @classmethod
    def known_columns(cls, columns: dict[str, str]) -> dict[str, str]:
        for name in columns:
            if not shapes.known(name):
                choices = [*cls.model_fields, *SYNONYMS, "response_a", "response_b"]
                raise ValueError(f"'{name}' is neither an option nor a column that is read. {suggest(name, choices)}")
        return columns

    def rate_header(self, cells: Any) -> int:
        named = name_columns(tuple(cell[:200] for cell in cells), tuple(self.columns.items()))
        return sum(map(shapes.known, named)) if shapes.recognise(tuple(named)) else 0


@dataclass(frozen=True)
class Part:
    """One file or one split of a data set."""

    name: str
    records: Callable[[], Iterator[files.NumberedRow]]
    content: Callable[[], str]


def parts(source: Source) -> list[Part]:
    for option in ("labels", "without", "flag", "until"):
        if getattr(source, option) is not None:
            raise UserError(f"{source.path} is not a preference store, so '{option}' does not apply. Remove it.")
    path = Path(source.path).expanduser()
    if os.path.isfile(path / "state.json") or os.path.isfile(path / "dataset_dict.json"):
        return [saved_part(source, path)]
    if os.path.isdir(path):
        found = choose_split(source, path, data_files(path))
    elif os.path.isfile(path):
        found = [path]
    elif os.path.exists(path):
        raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    else:
        found = [Path(name) for name in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(name)]
        found = [file for file in found if files.kind(file) and not file.name.startswith("~$")] or found
    if not found:
        if HUB_NAME.fullmatch(source.path) and not files.kind(path) and not path.parent.is_dir():
            return [hub_part(source)]
        siblings = [str(other) for other in path.parent.glob("*") if files.kind(other) or other.is_dir()]
        hint = suggest(str(path), siblings[:200]) if siblings else "Check the path."
        raise UserError(f"{source.path}: no such file, folder or matching files. {hint}")
    for option in ("config", "data_dir", "revision", *([] if path.is_dir() else ["split"])):
        if getattr(source, option):
            raise UserError(f"{source.path} is a local file or folder, so '{option}' does not apply. Remove it.")
    read = partial(files.read_file, rate=source.rate_header, sheet=source.sheet)
    return [Part(str(file), partial(read, file), partial(file_content, file)) for file in found]


def file_content(path: Path) -> str:
    try:
        return digest(files.kind(path), digest_files([path]))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error


def data_files(folder: Path) -> list[Path]:
    """A folder's data files. Text files count only when there is nothing else, since they are usually notes."""
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if files.kind(path) and path.is_file()
        if not any(part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(folder).parts)
        if not re.match(r"readme|licen[cs]e|dataset_infos?\.json", path.name.lower())
    ]
    if not found:
        raise UserError(f"{folder} holds no data files. Their endings are {' '.join(files.KINDS)}, also with .gz.")
    return [path for path in found if files.kind(path) != "lines"] or found


def choose_split(source: Source, folder: Path, found: list[Path]) -> list[Path]:
    """Keep a folder's test files out of training: where names say which split a file is, read only one split."""

    def named(path: Path) -> str | None:
        words = re.split(r"[^a-z]+", str(path.relative_to(folder)).lower())
        return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)

    splits = {path: named(path) for path in found}
    present = sorted({split or "train" for split in splits.values()})
    if not source.split and len(present) == 1:
        return found
    if not source.split and "train" not in splits.values():  # a name like dev_tools.jsonl may not mean a split
        held = next(path for path, split in splits.items() if split)
        raise UserError(
            f"{folder} has no file named train, and {held.name} may be held-out data. "
            f"Add ,split=NAME with one of: {', '.join(present)}. Or read every file with the glob '{folder}/**'."
        )
    if chosen := [path for path in found if (splits[path] or "train") == SPLIT_WORDS.get(source.split or "train")]:
        return chosen
    raise UserError(f"{folder} has no '{source.split}' files. Add ,split=NAME with one of: {', '.join(present)}.")


def saved_part(source: Source, path: Path) -> Part:
    import datasets

    try:
        loaded = pick_split(source, datasets.load_from_disk(str(path)))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} is not a readable save_to_disk folder: {first_line(error)}") from error
    return dataset_part(source, loaded)


def hub_part(source: Source) -> Part:
    import datasets

    try:
        loaded = datasets.load_dataset(
            source.path, source.config, data_dir=source.data_dir, revision=source.revision, split=source.split
        )
    except Exception as error:  # the Hub client, the network and each file format raise their own kinds
        raise UserError(
            f"{source.path} is not a local path, and it did not load from the Hub: {first_line(error)}"
        ) from error
    return dataset_part(source, loaded if source.split else pick_split(source, loaded))


def pick_split(source: Source, loaded: Any) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    wanted = source.split or ("train" if len(loaded) > 1 else next(iter(loaded)))
    if wanted not in loaded:
        raise UserError(f"{source.path} has no split '{wanted}'. Add ,split=NAME with one of: {', '.join(loaded)}.")
    return loaded[wanted]


def dataset_part(source: Source, dataset: Any) -> Part:
    from pipeline.data import arrow

    def records() -> Iterator[files.NumberedRow]:
        # A class label is stored as its position in a list of names, and `winner` needs the name.
        classes = {column: kind.names for column, kind in dataset.features.items() if hasattr(kind, "names")}
        for line, row in arrow.read_batches(source.path, dataset.with_format("arrow").iter(arrow.BATCH)):
            yield line, row | {column: dict(enumerate(names)).get(row[column]) for column, names in classes.items()}

    def content() -> str:
        stored = [Path(file["filename"]) for file in dataset.cache_files]
        rows = digest_files(stored) if stored else [digest(record) for record in records()]
        return digest(len(dataset), source.split, rows)

    return Part(source.path, records, content)


def content_hash(source: Source) -> str:
    """Changes when the rows or the way they are read change, and not when a file is moved."""
    return digest([part.content() for part in parts(source)], source.limit, source.sheet, source.columns)
