"""Writes settings.md and the types of the Python API from the settings models: python docs/write_settings.py"""

import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator
from pydantic.fields import FieldInfo

from pipeline.api import COMMANDS, Command
from pipeline.cli import flag
from pipeline.data.sources import Source, to_address
from pipeline.settings.parsing import Settings, as_list, as_text
from pipeline.settings.sections import SHARED, sections

PAGE = Path(__file__).with_name("settings.md")
STUB = Path(__file__).parents[1] / "pipeline" / "__init__.pyi"
MOST_SPELT_OUT = 5  # a command with more settings gets a TypedDict
OPENING = """\
# Settings

`python docs/write_settings.py` writes this page from the settings models, as `align COMMAND --help` does its text.
In [Python](python.md), a recipe or a `--config` file, `--max-steps` is `max_steps`."""
# pandas and datasets ship no types, so their tables are known by a method that both have.
STUB_OPENING = """\
# Written by docs/write_settings.py from the settings models. Do not edit.
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, Required, TypeAlias, TypedDict, Unpack

{imports}
from .errors import UserError as UserError

class _Table(Protocol):
    def to_dict(self) -> Any: ...

_Path: TypeAlias = str | PathLike[str]
_Function: TypeAlias = _Path | Callable[..., Any]
_Source: TypeAlias = _Path | _Table | Mapping[Any, Any] | Sequence[Mapping[Any, Any]]
_Data: TypeAlias = _Source | Sequence[_Source]

class _Settings(TypedDict, total=False):
    config: _Path | None
"""


def row(name: str, field: FieldInfo, positional: bool = False) -> str:
    default = "" if field.is_required() or field.default in (None, [], {}) else f"`{field.default}`"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f" One of {', '.join(choices)}." if choices else ""
    return f"| `{name.upper() if positional else flag(name)}` | {default} | {field.description}{listed} |"


def table(rows: list[str]) -> str:
    return "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows])


def command_section(command: Command) -> list[str]:
    """A shared group that the command takes whole is a link, and only the settings that differ from it are rows."""
    settings, rows, links = command.settings, [], []
    for heading, fields in sections(settings).items():
        own = [row(name, field, name == settings.positional) for name, field in fields.items()]
        if heading in SHARED and issubclass(settings, SHARED[heading]):
            links.append(f"[{heading.lower()}](#{heading.lower().replace(' ', '-')})")
            own = [each for each in own if each not in shared_rows(heading)]
        if own:
            rows += own if len(own) == len(settings.model_fields) else [f"| **{heading}** | | |", *own]
    about = f"{settings.__doc__} It also takes: {', '.join(links)}." if links else f"{settings.__doc__}"
    return [f"## align {command.words}", about, table(rows)]


def shared_rows(heading: str) -> list[str]:
    return [row(name, field) for name, field in SHARED[heading].model_fields.items()]


def page() -> str:
    parts = [OPENING, *(part for command in COMMANDS.values() for part in command_section(command))]
    for heading in SHARED:
        parts += [f"## {heading}", table(shared_rows(heading))]
    return "\n\n".join(parts) + "\n"


def accepted(kind: Any, metadata: Any = ()) -> str:
    """The type that a user may pass, which the field's validators turn into `kind`."""
    origin, inner = get_origin(kind), get_args(kind)
    validators = [getattr(each, "func", None) for each in metadata]
    if origin is Annotated:
        return accepted(inner[0], [*metadata, *inner[1:]])
    if kind == list[Source]:
        return "_Data"
    if as_text in validators or to_address in validators:
        return "_Path"
    if any(get_origin(each) is Callable for each in inner):
        return " | ".join(["_Function", *(accepted(each) for each in inner if get_origin(each) is dict)])
    if origin in (Union, UnionType):
        return " | ".join(map(accepted, inner))
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, inner))}]"
    if origin is list:
        one = accepted(inner[0])
        return f"{one} | Sequence[{one}]" if as_list in validators else f"Sequence[{one}]"
    if origin is dict:
        is_parsed = any(isinstance(each, BeforeValidator) for each in metadata)
        return "Mapping[str, Any] | str" if is_parsed else "Mapping[str, Any]"
    if kind is str and any("coerce_numbers_to_str=True" in repr(each) for each in metadata):
        return "str | int"
    return "None" if kind is NoneType else kind.__name__


def returned(kind: Any, imports: set[str]) -> str:
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " | ".join(returned(each, imports) for each in inner)
    if origin:
        name = "list" if origin is Iterator else origin.__name__
        return f"{name}[{', '.join(returned(each, imports) for each in inner)}]"
    if kind.__module__.startswith("pipeline."):
        imports.add(f"from {kind.__module__.removeprefix('pipeline')} import {kind.__name__}")
    return "None" if kind is NoneType else kind.__name__


def keywords(settings: type[Settings]) -> dict[str, str]:
    found = {}
    for name, field in settings.model_fields.items():
        kind = accepted(field.annotation, field.metadata)
        if name != settings.positional:
            found[name] = f"Required[{kind}]" if field.is_required() else kind
    return found


def groups_of(settings: type[Settings]) -> list[type[Settings]]:
    return [each for each in settings.__mro__[1:] if issubclass(each, Settings) and each is not Settings]


class TypedDicts:
    """One for each command, and one for each larger group that several share. They inherit as the settings do."""

    def __init__(self) -> None:
        users = Counter(group for command in COMMANDS.values() for group in groups_of(command.settings))
        # A group that only ever comes within one larger group is written as a part of that.
        parts = {part for group in users for part in groups_of(group) if users[part] == users[group]}
        self.shared = {group for group in users.keys() - parts if users[group] > 1 and len(group.model_fields) > 1}
        self.written: dict[str, str] = {}

    def name(self, settings: type[Settings]) -> str:
        own = keywords(settings)
        # A TypedDict cannot change the type of a key that it inherits.
        shared = (group for group in groups_of(settings) if group in self.shared)
        fitting = [group for group in shared if keywords(group).items() <= own.items()]
        bases = [group for group in fitting if not any(group in groups_of(other) for other in fitting)]
        inherited = {key for base in bases for key in base.model_fields}
        lines = [f"    {key}: {kind}" for key, kind in own.items() if key not in inherited]
        name, parents = f"_{settings.__name__}", ", ".join(map(self.name, bases)) or "_Settings"
        self.written[name] = "\n".join([f"class {name}({parents}, total=False):", *(lines or ["    ..."])])
        return name


def parameter(name: str, field: FieldInfo) -> str:
    return f"{name}: {accepted(field.annotation, field.metadata)}{'' if field.is_required() else ' = ...'}"


def stub() -> str:
    imports: set[str] = set()
    functions, typed_dicts = [], TypedDicts()
    for command in COMMANDS.values():
        fields, positional = command.settings.model_fields, command.settings.positional
        parameters = [parameter(positional, fields[positional])] if positional else []
        if len(fields) <= MOST_SPELT_OUT:
            parameters += ["*", *(parameter(name, fields[name]) for name in fields if name != positional)]
            parameters.append("config: _Path | None = ...")
        else:
            parameters.append(f"**settings: Unpack[{typed_dicts.name(command.settings)}]")
        result = returned(get_type_hints(command.load())["return"], imports)
        functions.append(f"def {command.name or command.words}({', '.join(parameters)}) -> {result}: ...")
    text = "\n".join([STUB_OPENING.format(imports="\n".join(imports)), *typed_dicts.written.values(), *functions])
    for action in (["check", "--select", "I", "--fix"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *action, "--quiet", "--stdin-filename", str(STUB)]
        text = subprocess.run(ruff, input=text, capture_output=True, text=True, check=True).stdout
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    STUB.write_text(stub(), encoding="utf-8")
