"""A recipe's list of stages, with each block of rounds written out."""

import re
from dataclasses import dataclass
from typing import Any

from pipeline.errors import UserError
from pipeline.methods import METHODS
from pipeline.settings.parsing import field_names

SECTIONS = ("out", "shared", "launch", "stages")
CURRENT = "current"
MOST_ROUNDS = 100
POLICY_STAGES = [name for name, settings in METHODS.items() if not settings.method.makes_reward]

Aliases = dict[str, list[str]]


@dataclass(frozen=True)
class WrittenStage:
    written: str  # its name in the file
    round: int  # from 1, or 0 outside a block
    values: dict[str, Any]
    aliases: Aliases  # the stages that `current`, NAME and NAME-* stand for at this point
    suffix: str = ""  # its values, if it is one run of a grid

    @property
    def name(self) -> str:
        return f"{self.written}-{self.round}" if self.round else self.written + self.suffix


def mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise UserError(f"{what} must hold `name: value` lines.")
    return field_names(value or {})


def items(listed: Any, what: str) -> list[dict[str, Any]]:
    if not isinstance(listed, list) or not listed:
        raise UserError(f"{what} needs `stages:`, a list in which each entry starts with `- name:`.")
    return [mapping(item, f"Stage {place}") for place, item in enumerate(listed, 1)]


def entry(item: dict[str, Any], place: int, round: int, aliases: Aliases) -> WrittenStage:
    name = str(item.get("name", item.get("stage", ""))).replace(" ", "-")
    reserved = (*SECTIONS, CURRENT) if round else SECTIONS
    if not re.fullmatch(r"\w[\w-]*", name) or name in reserved:
        raise UserError(f"Stage {place} needs a `name` of letters, digits, - and _, other than {', '.join(reserved)}.")
    return WrittenStage(name, round, {"stage": name} | {key: item[key] for key in item if key != "name"}, dict(aliases))


def rounds(block: dict[str, Any], aliases: Aliases) -> list[WrittenStage]:
    """A block's stages, once for each round. Updates `aliases` in place to what they mean after the block."""
    count, start = block["rounds"], block.get("start")
    if block.keys() != {"rounds", "start", "stages"} or not isinstance(start, str):
        raise UserError("A block of rounds has just `rounds:` (how many), `start:` (the first model) and `stages:`.")
    if type(count) is not int or not 0 < count <= MOST_ROUNDS:
        raise UserError(f"`rounds` is a whole number from 1 to {MOST_ROUNDS}, not {count!r}.")
    found: list[WrittenStage] = []
    aliases[CURRENT] = aliases.get(start, [start])
    for round in range(1, count + 1):
        for place, item in enumerate(items(block["stages"], "A block of rounds"), 1):
            stage = entry(item, place, round, aliases)
            found.append(stage)
            aliases[stage.written] = [stage.name]
            aliases[f"{stage.written}-*"] = [*aliases.get(f"{stage.written}-*", []), stage.name]
        policies = [stage.name for stage in found if stage.values["stage"] in POLICY_STAGES]
        if not policies:
            kinds = f"{', '.join(POLICY_STAGES[:-1])} or {POLICY_STAGES[-1]}"
            raise UserError(f"A round needs an {kinds} stage, whose result is the next round's `current`.")
        aliases[CURRENT] = policies[-1:]
    return found


def entries(listed: Any) -> list[WrittenStage]:
    found: list[WrittenStage] = []
    aliases: Aliases = {}
    for place, item in enumerate(items(listed, "A recipe"), 1):
        found += rounds(item, aliases) if "rounds" in item else [entry(item, place, 0, aliases)]
    taken: set[str] = set()
    for name in [stage.name for stage in found] + [stage.written for stage in found if stage.round == 1]:
        if name.casefold() in taken:
            raise UserError(f"Two stages are named '{name}'. Give each a `name` of its own.")
        taken.add(name.casefold())
    return found


def numbered(value: Any, round: int) -> Any:
    if isinstance(value, list):
        return [numbered(element, round) for element in value]
    if isinstance(value, dict):
        return {key: numbered(element, round) for key, element in value.items()}
    return value.replace("{round}", str(round)) if isinstance(value, str) and round else value
