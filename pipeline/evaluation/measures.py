"""The rewards, classifiers and functions that a comparison reports beside its judge."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.data.group import Group
from pipeline.distributed.world import World
from pipeline.errors import UserError
from pipeline.evaluation.changes import Values
from pipeline.evaluation.names import short_names
from pipeline.evaluation.slices import BLANK, by_value
from pipeline.judges.rewards import Reward, find_reward
from pipeline.settings.inference import EvalSettings

DIRECTIONS = {"measure": 0, "must_not_fall": 1, "must_not_rise": -1}
OPTION = re.compile(r",(name|gap|input)=([^,]*)")


@dataclass(frozen=True)
class Measure:
    name: str
    reward: Reward
    direction: int
    options: dict[str, str]

    @property
    def identity(self) -> object:
        return [self.reward.identity, self.options] if self.options else self.reward.identity


def split_options(given: str | Callable[..., Any]) -> tuple[Any, dict[str, str]]:
    """The reward, and the options that only a measure has."""
    if not isinstance(given, str):
        return given, {}
    options = dict(found := OPTION.findall(given))
    if len(options) < len(found) or not all(options.values()):
        raise UserError(f"Give each option of {given} once, and with a value.")
    if options.get("input", "answer") not in ("answer", "conversation"):
        raise UserError(f"In {given}, input is `answer` or `conversation`.")
    return OPTION.sub("", given), options


def find_measures(settings: EvalSettings, continues_text: bool, world: World) -> list[Measure]:
    """A class such as "toxic" is asked of the answer alone. Else a polite reply to an insult would count as toxic."""
    measures = []
    for setting, direction in DIRECTIONS.items():
        for given, options in map(split_options, getattr(settings, setting)):
            alone = options.get("input") != "conversation"
            reward = find_reward(
                given, settings.trust_remote_code, continues_text, classes_of_answer=alone, world=world
            )
            if options.get("input") == "answer" and not reward.reads_answer_alone:
                raise UserError(f"{reward.name} is given the prompt too. Drop ,input=answer.")
            gap = f",gap={options['gap']}" if "gap" in options else ""
            measures.append(Measure(options.get("name", reward.name + gap), reward, direction, options))
    names = short_names([measure.name for measure in measures])
    return [replace(measure, name=name) for measure, name in zip(measures, names, strict=True)]


def matched_sets(groups: Sequence[Group], column: str) -> list[list[int]]:
    """The places of the prompts that share a value of the column, for each value that several have."""
    sets = [found.rows for found in by_value(groups, column) if found.value != BLANK and len(found.rows) > 1]
    if not sets:
        raise UserError(f"No two compared prompts have the same '{column}', so there is no gap. Check gap={column}.")
    return sets


def gaps(scores: Values, sets: Sequence[Sequence[int]]) -> Values:
    """Each set's highest score less its lowest. It stands at the set's first prompt, so that the set counts once."""
    found: list[float | None] = [None] * len(scores)
    for rows in sets:
        if len(known := [score for row in rows if (score := scores[row]) is not None]) > 1:
            found[rows[0]] = max(known) - min(known) if max(known) > min(known) else 0.0
    return found
