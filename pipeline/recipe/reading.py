"""A recipe file becomes the settings of each of its stages."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.commands import COMMANDS, Command
from pipeline.errors import UserError, suggest
from pipeline.settings.parsing import Settings, as_list, field_names, parse, read_yaml
from pipeline.settings.using import RunSettings

KINDS = ("sft", "reward", "dpo", "ppo", "sample", "prefs label", "eval", "export")
SECTIONS = ("out", "shared", "launch", "stages")
REFERENCES = ("model", "baseline", "reward", "judge", "chat_judge", "measure", "store", "data", "eval_data")


@dataclass(frozen=True)
class Stage:
    name: str
    command: Command
    settings: Settings
    result: str | None  # the folder or store that its name stands for in later stages


@dataclass(frozen=True)
class Recipe:
    stages: list[Stage]
    launch: dict[str, Any]


@contextmanager
def about(name: str) -> Iterator[None]:
    """Say which stage a mistake is in."""
    try:
        yield
    except UserError as error:
        error.args = (f"Stage '{name}': {error}",)
        raise


def mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise UserError(f"{what} must hold `name: value` lines.")
    return field_names(value or {})


def named_stages(listed: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(listed, list) or not listed:
        raise UserError("A recipe needs `stages:`, a list in which each entry starts with `- name:`.")
    stages: dict[str, dict[str, Any]] = {}
    for place, entry in enumerate(listed, 1):
        values = mapping(entry, f"Stage {place}")
        name = str(values.pop("name", values.get("stage", ""))).replace(" ", "-")
        if not re.fullmatch(r"\w[\w-]*", name) or name in SECTIONS:
            raise UserError(
                f"Stage {place} needs a `name` of letters, digits, - and _, other than {', '.join(SECTIONS)}."
            )
        if name.casefold() in map(str.casefold, stages):
            raise UserError(f"Two stages are named '{name}'. Give each a `name` of its own.")
        stages[name] = {"stage": name} | values
    return stages


def change(sections: dict[str, dict[str, Any]], assignment: str) -> None:
    if not (match := re.fullmatch(r"([\w-]+)\.([\w-]+)=(.*)", assignment, re.DOTALL)):
        raise UserError(f"'{assignment}' is not a change such as sft.epochs=2 or shared.seed=1.")
    section, key, text = match.groups()
    if section not in sections:
        raise UserError(f"The recipe has no stage '{section}'. {suggest(section, sections)}")
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        value = text  # a glob, for example
    sections[section][key.replace("-", "_")] = value


def resolve(value: Any, earlier: dict[str, Stage], everyone: dict[str, Any]) -> Any:
    """An earlier stage's name stands for its result, with any options after it."""
    if isinstance(value, list):
        return [resolve(each, earlier, everyone) for each in value]
    if isinstance(value, dict) and "path" in value:
        return value | {"path": resolve(value["path"], earlier, everyone)}
    name, comma, options = value.partition(",") if isinstance(value, str) else ("", "", "")
    if name in earlier and earlier[name].result:
        return f"{earlier[name].result}{comma}{options}"
    if name in everyone and not os.path.exists(name):
        raise UserError(
            f"'{name}' is not an earlier stage that makes a model or a store. Put it first, or name another."
        )
    return value


def read_recipe(settings: RunSettings) -> Recipe:
    content = read_yaml(settings.recipe)
    for key in content:
        if key not in SECTIONS:
            raise UserError(f"A recipe has no section '{key}'. {suggest(key, SECTIONS)}")
    shared, launch = (mapping(content.get(key), f"`{key}`") for key in ("shared", "launch"))
    listed = named_stages(content.get("stages"))
    for assignment in settings.set:
        change(listed | {"shared": shared, "launch": launch}, assignment)
    for name, values in listed.items():
        if values["stage"] not in KINDS:
            raise UserError(f"Stage '{name}' needs `stage:` to say its kind. {suggest(str(values['stage']), KINDS)}")
    known = {field for values in listed.values() for field in COMMANDS[values["stage"]].settings.model_fields} - {"out"}
    for key in shared:
        if key not in known:
            raise UserError(f"No stage takes the shared setting '{key}'. {suggest(key, sorted(known))}")
    root = Path(settings.out or str(content.get("out") or f"runs/{settings.recipe.stem}")).expanduser()
    stages: dict[str, Stage] = {}
    for name, values in listed.items():
        command = COMMANDS[kind := values.pop("stage")]
        fields = command.settings.model_fields
        # A stage's folder is the recipe's own, so a change in the recipe is the request to replace it.
        defaults = {"out": root / name, "overwrite": True} | (
            {"store": root / f"{name}.db"} if kind == "sample" else {}
        )
        merged = {key: value for key, value in (defaults | shared).items() if key in fields} | values
        with about(name):
            merged |= {key: resolve(merged[key], stages, listed) for key in REFERENCES if key in merged}
            own: Any = parse(command.settings, merged)
            if "out" in fields and any(getattr(each.settings, "out", None) == own.out for each in stages.values()):
                raise UserError(f"an earlier stage writes to {own.out} too. Give each stage its own folder.")
        result = None if kind == "eval" else str(own.out if "out" in fields else own.store)
        stages[name] = Stage(name, command, own, result)
    return Recipe(list(stages.values()), launch)


def names_in(settings: Settings, *fields: str) -> list[str]:
    return [name for field in fields for name in as_list(getattr(settings, field, None)) if isinstance(name, str)]
