"""Rows as prompts for a model that has the command's tools."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipeline.data.agent_responses import as_given
from pipeline.data.columns import plain_name
from pipeline.data.conversations import path_of
from pipeline.data.datasets import Dataset, Judgments
from pipeline.data.group import Group
from pipeline.data.reading import Entries, Entry, groups_in
from pipeline.data.values import show
from pipeline.errors import UserError, suggest
from pipeline.hashing import digest, number

ENVIRONMENT = "environment"  # the column that chooses among several, as in TRL


class Equipment(NamedTuple):
    schemas: dict[str | None, list[dict[str, Any]]]  # by the environment's name, or under None if rows have no choice
    columns: Sequence[str] | None  # from which an environment sets out its task. None stands for all
    checks: Mapping[str | None, Callable[[Group], None]]  # whether a row has what each environment needs

    def choice_of(self, group: Group) -> str | None:
        """The name of the row's environment."""
        if None in self.schemas:
            return None
        given = next((value for name, value in group.columns.items() if plain_name(name) == ENVIRONMENT), None)
        if str(given) in self.schemas:
            return str(given)
        problem = f"No environment is called {show(given)}" if given else f"The row has no `{ENVIRONMENT}`"
        raise UserError(f"{problem}. {suggest(str(given), map(str, self.schemas))}")

    def given_to(self, group: Group) -> Group:
        """They take the place of any tools that the row lists, since only they can be called."""
        group = as_given(group) if self.checks else group  # an environment will add its text again
        return replace(group, tools=self.schemas[self.choice_of(group)] or None, conversational=True)

    def scenario(self, group: Group) -> int:
        wanted = None if self.columns is None else set(map(plain_name, self.columns))
        return number(
            {name: value for name, value in group.columns.items() if not wanted or plain_name(name) in wanted}
        )


@dataclass(frozen=True)
class EquippedDataset:
    """Rows that share a prompt are one example, unless an environment would give them different tasks."""

    dataset: Dataset
    equipment: Equipment

    def names(self) -> list[str]:
        schemas, columns, checks = self.equipment
        return [*self.dataset.names(), digest(list(schemas.items()), columns, bool(checks))]

    def content_hash(self) -> str:
        return self.dataset.content_hash()

    @property
    def judgments(self) -> Judgments:
        return self.dataset.judgments

    def entries(self) -> Entries:
        equipment, scenarios = self.equipment, defaultdict[int, set[int]](set)
        if equipment.columns is None or equipment.columns:
            for group in groups_in(self.dataset.entries()):
                scenarios[path_of(group)[-1]].add(equipment.scenario(group))
        for entry in self.dataset.entries():
            if isinstance(entry, Entry) and isinstance(entry.content, Group):
                group = entry.content
                if scenarios and len(scenarios[path_of(group)[-1]]) > 1:
                    group = replace(group, scenario=equipment.scenario(group))
                try:
                    if equipment.checks:
                        equipment.checks[equipment.choice_of(group)](group)
                    entry = replace(entry, content=equipment.given_to(group))
                except UserError as error:
                    raise UserError(f"{entry.file}, line {entry.line}: {error}") from None
            yield entry
