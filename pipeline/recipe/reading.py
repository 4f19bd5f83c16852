"""A recipe file becomes the settings of each of its stages."""

import os
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from pipeline.addresses import Address
from pipeline.api import COMMANDS, Command
from pipeline.errors import UserError, suggest
from pipeline.recipe.rounds import SECTIONS, Aliases, entries, mapping, numbered
from pipeline.settings.inference import RunSettings
from pipeline.settings.parsing import Settings, as_list, parse, read_yaml

KINDS = ("sft", "reward", "dpo", "ppo", "sample", "prefs label", "eval", "export")
REFERENCES = (
    *("model", "baseline", "reward", "judge", "watch_judge", "chat_judge", "measure"),
    *("store", "data", "eval_data", "ptx_data"),
)


@dataclass(frozen=True)
class Stage:
    name: str
    command: Command
    settings: Settings
    result: str | None  # the folder or store that its name stands for in later stages
    round: int  # 0 outside a block of rounds
    redone: bool = False  # the command line asks for `overwrite` for this stage by name, so it runs even if finished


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


def change(sections: dict[str, list[dict[str, Any]]], assignment: str) -> tuple[str, str]:
    """Returns the section and the setting that it changed."""
    if not (match := re.fullmatch(r"([\w-]+)\.([\w-]+)=(.*)", assignment, re.DOTALL)):
        raise UserError(f"'{assignment}' is not a change such as sft.epochs=2 or shared.seed=1.")
    section, key, text = match.groups()
    if section not in sections:
        raise UserError(f"The recipe has no stage '{section}'. {suggest(section, sections)}")
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        value = text  # a glob, for example
    for values in sections[section]:
        values[key.replace("-", "_")] = value
    return section, key


def resolve(value: Any, aliases: Aliases, earlier: dict[str, Stage], stage_names: Container[str]) -> Any:
    """An earlier stage's name stands for its result, with any options after it."""
    resolve_part = partial(resolve, aliases=aliases, earlier=earlier, stage_names=stage_names)
    if isinstance(value, list):
        return [result for element in value for result in as_list(resolve_part(element))]
    if isinstance(value, dict) and "path" in value:
        return [value | {"path": path} for path in as_list(resolve_part(value["path"]))]
    name, comma, options = value.partition(",") if isinstance(value, str) else ("", "", "")
    if name in aliases:
        results = [resolve_part(f"{stage_name}{comma}{options}", aliases={}) for stage_name in aliases[name]]
        return results if name.endswith("*") else results[0]
    if name in earlier and earlier[name].result:
        return f"{Address(earlier[name].result or '').whole}{comma}{options}"
    if name in stage_names and not os.path.exists(name):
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
    planned = entries(content.get("stages"))
    listed = {entry.name: entry.values for entry in planned}
    sections = {"shared": [shared], "launch": [launch]}
    for entry in planned:
        for name in {entry.name, entry.written}:
            sections.setdefault(name, []).append(entry.values)
    changed = {change(sections, assignment) for assignment in settings.set}
    for name, values in listed.items():
        if values["stage"] not in KINDS:
            raise UserError(f"Stage '{name}' needs `stage:` to say its kind. {suggest(str(values['stage']), KINDS)}")
    known = {field for values in listed.values() for field in COMMANDS[values["stage"]].settings.model_fields} - {"out"}
    for key in shared:
        if key not in known:
            raise UserError(f"No stage takes the shared setting '{key}'. {suggest(key, sorted(known))}")
    root = Path(settings.out or str(content.get("out") or f"runs/{settings.recipe.stem}")).expanduser()
    stages: dict[str, Stage] = {}
    for entry in planned:
        name, values = entry.name, entry.values
        command = COMMANDS[kind := values.pop("stage")]
        fields = command.settings.model_fields
        defaults: dict[str, Any] = {"out": root / name} | ({"store": root / f"{name}.db"} if kind == "sample" else {})
        if kind == "sample" and "store" not in shared | values:  # the store is this stage's alone
            defaults["retire_others"] = True
        merged = {key: value for key, value in (defaults | shared).items() if key in fields} | values
        with about(name):
            merged = numbered(merged, entry.round)
            stage_names = sections.keys() - SECTIONS
            merged |= {
                key: resolve(merged[key], entry.aliases, stages, stage_names) for key in REFERENCES if key in merged
            }
            stage_settings: Any = parse(command.settings, merged)
            if "out" in fields and any(
                getattr(stage.settings, "out", None) == stage_settings.out for stage in stages.values()
            ):
                raise UserError(f"an earlier stage writes to {stage_settings.out} too. Give each stage its own folder.")
            if entry.round > 1 and kind == "sample" and stages[f"{entry.written}-1"].result == stage_settings.store:
                raise UserError("its votes would change the first round's data. Put {round} in the store's name.")
        result = None if kind == "eval" else str(stage_settings.out) if "out" in fields else stage_settings.store
        redone = bool(changed & {(name, "overwrite"), (entry.written, "overwrite")})
        stages[name] = Stage(name, command, stage_settings, result, entry.round, redone)
    return Recipe(list(stages.values()), launch)


def names_in(settings: Settings, *fields: str) -> list[str]:
    return [name for field in fields for name in as_list(getattr(settings, field, None)) if isinstance(name, str)]
