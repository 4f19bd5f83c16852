"""The user's tools and environment, found and checked as TRL's `tools=` and `environment_factory=` take them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from pydantic import TypeAdapter, ValidationError
from transformers.utils import get_json_schema

from pipeline.console import Json
from pipeline.data.columns import plain_name
from pipeline.data.equipping import ENVIRONMENT, Equipment
from pipeline.data.group import Group
from pipeline.data.values import show
from pipeline.distributed.world import World
from pipeline.episodes.tool_health import ToolHealth
from pipeline.errors import UserError, first_line
from pipeline.hashing import digest
from pipeline.judges.arguments import VARIADIC, parameters, takes_any_keyword
from pipeline.judges.function_identity import function_identity
from pipeline.judges.functions import RewardFunction
from pipeline.judges.rewards import Reward
from pipeline.settings.acting import Acting
from pipeline.settings.parts import reward_name
from pipeline.tokenization.renderer import Chat
from pipeline.users_code import function_in, load_module_of, place_of, tool_files, users_code

RESET, GET_REWARD, REPLY_AS_USER = "reset", "get_reward", "reply_as_user"  # an environment's methods that are no tools

Tool = Callable[..., Any]

# The hints by which a cell is read, each also as the text that `from __future__ import annotations` leaves of it.
CELL_TYPES: list[tuple[Any, Any]] = [
    (form, kind)
    for kind in (int, float, bool, int | None, float | None, bool | None)
    for form in (kind, inspect.formatannotation(kind))
]


@dataclass(frozen=True, kw_only=True)
class Environment:
    name: str
    make: Callable[[], Any]
    kind: type
    tools: dict[str, Json]  # the schema of each method that the model may call
    columns: dict[str, inspect.Parameter]  # that `reset` names
    takes_all_columns: bool

    @classmethod
    def of(cls, name: str, make: Callable[[], Any]) -> "Environment":
        with users_code(f"The environment {name} cannot be made without arguments"):
            instance = make()
        if not callable(reset := getattr(instance, RESET, None)):
            raise UserError(f"The environment {name} has no `reset`. Add `def reset(self, **row): ...` to its class.")
        # They are listed on the class, since listing them on the instance would evaluate its properties.
        methods = [method for method, _ in inspect.getmembers(type(instance), inspect.isfunction)]
        public = [
            each for each in methods if not each.startswith("_") and each not in (RESET, GET_REWARD, REPLY_AS_USER)
        ]
        remedy = " If it is no tool, start its name with an underscore."
        return cls(
            name=name,
            make=make,
            kind=type(instance),
            tools={each: schema_of(getattr(instance, each), f"{name}.{each}", remedy, each) for each in public},
            columns={each.name: each for each in parameters(reset) if each.kind not in VARIADIC},
            takes_all_columns=takes_any_keyword(reset),
        )

    def has(self, method: str) -> bool:
        return callable(getattr(self.kind, method, None))

    def row_of(self, group: Group) -> dict[str, Any]:
        """The keywords that `reset` gets. As for a reward function, `answer` finds a column "Answer"."""
        row = {"prompt": group.prompt} | group.columns
        spellings = {plain_name(name): value for name, value in row.items()} | row
        named = {name: self.argument(name, spellings[name]) for name in self.columns if name in spellings}
        return row | named if self.takes_all_columns else named

    def argument(self, column: str, value: Any) -> Any:
        """A CSV's cells are text, so they are read as the number or the truth value that `reset` hints at."""
        hint = self.columns[column].annotation
        if not isinstance(value, str) or not (kind := next((kind for form, kind in CELL_TYPES if hint == form), None)):
            return value
        try:
            return TypeAdapter(kind).validate_python(value.strip() or None)
        except ValidationError:
            wanted = f"`reset` of the environment {self.name} takes `{column}: {inspect.formatannotation(kind)}`"
            raise UserError(f"{wanted}, but the row has {show(value)}.") from None

    def require_columns(self, group: Group) -> None:
        row = self.row_of(group)
        for name, parameter in self.columns.items():
            if name not in row and parameter.default is parameter.empty:
                raise UserError(f"`reset` of the environment {self.name} needs a column `{name}`, which the row lacks.")


@dataclass(frozen=True, kw_only=True)
class Toolbox:
    """All that a model can call is in `functions`, or is one of the `tools` of the row's environment."""

    functions: dict[str, Tool]
    environments: dict[str | None, Environment]  # by the name that a row gives, or under None if all rows have one
    equipment: Equipment
    hashes: Json  # by the name of the setting
    max_turns: int
    timeout: float
    health: ToolHealth = field(default_factory=ToolHealth)

    @property
    def identity(self) -> str:
        return digest(self.hashes, list(self.equipment.schemas.values()), self.max_turns)

    @property
    def names(self) -> list[str]:
        return sorted({*self.functions, *(name for each in self.environments.values() for name in each.tools)})

    @property
    def rows_choose(self) -> bool:
        return None not in self.equipment.schemas

    def environment_of(self, group: Group) -> Environment | None:
        return self.environments.get(self.equipment.choice_of(group))

    @property
    def reward(self) -> Reward | None:
        """The environments' own. Each episode has asked for it already, where it ran."""
        if not (kinds := {each.kind.__name__ for each in self.environments.values() if each.has(GET_REWARD)}):
            return None
        name = kinds.pop() if len(kinds) == 1 else GET_REWARD
        function = RewardFunction(name, lambda environment_rewards: environment_rewards)
        return Reward(function.name, self.hashes["environment"], function.load, function=function)

    def require_rewards(self, setting: str) -> None:
        """For when the environments' own reward is the only one."""
        if lacking := [each.name for each in self.environments.values() if not each.has(GET_REWARD)]:
            raise UserError(f"The environment {lacking[0]} has no `get_reward`. Give it one, or add {setting}.")

    def require_template(self, chat: Chat, model: str) -> None:
        if chat.continues_text or chat.has_two_parts:
            raise UserError(f"{model} does not take turns in a chat, so it can use no tools or environment.")
        lacking = [feature for feature in chat.jinja.dropped if feature.startswith("tool")]
        if any(self.equipment.schemas.values()) and lacking:
            raise UserError(
                f"The chat template of {model} cannot show {lacking[0]}. Choose a model that was trained to call "
                "tools, or give it a --template that can."
            )


def schema_of(function: Tool, title: str, remedy: str = "", name: str = "") -> Json:
    try:
        schema: Json = get_json_schema(function)
    except Exception as error:  # the type hints are the user's code
        raise UserError(
            f"The tool {title} cannot be described to the model: {first_line(error).rstrip('.!')}. It needs a type "
            f"hint for each argument, and a docstring whose `Args:` section describes each.{remedy}"
        ) from None
    schema["function"]["name"] = name or schema["function"]["name"]  # a method may be another under a second name
    return schema


def equipment_of(shared: list[Json], environments: dict[str | None, Environment]) -> Equipment:
    """`shared` are the schemas of the tools that every row has."""
    schemas = {name: [*shared, *each.tools.values()] for name, each in environments.items()} or {None: shared}
    for together in schemas.values():
        names = [schema["function"]["name"] for schema in together]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"Two tools are called {twice[0]}, and the model could not tell them apart. Rename one.")
    columns = [column for each in environments.values() for column in each.columns]
    columns += [] if None in schemas else [ENVIRONMENT]
    reads_any = any(each.takes_all_columns and not each.columns for each in environments.values())
    checks = {name: each.require_columns for name, each in environments.items()}
    return Equipment(schemas, None if reads_any else columns, checks)


def environments_in(given: Any, title: str) -> dict[str | None, Environment]:
    """From a class, or from a dict of them."""
    if not isinstance(given, dict):
        return {None: Environment.of(title, given)}
    if not given or not all(isinstance(name, str) and callable(make) for name, make in given.items()):
        raise UserError("Several environments are a dict from each one's name to its class, such as {'shop': Shop}.")
    return {name: Environment.of(name, make) for name, make in given.items()}


def find_toolbox(settings: object, world: World) -> Toolbox | None:
    """Every process calls this together."""
    if not isinstance(settings, Acting) or not settings.has_tools:
        return None
    modules: dict[str, ModuleType] = {}  # a file is loaded once, so that its tools share its globals
    tool_files[world] = modules

    def load(given: Any, noun: str) -> Any:
        if not isinstance(given, str):
            return given
        if (place := place_of(given)) not in modules:
            modules[place] = load_module_of(given, noun)
        value = getattr(modules[place], given.rpartition(":")[2], None)
        return value if noun == "environment" and isinstance(value, dict) else function_in(modules[place], given)

    functions = [load(given, "tool") for given in settings.tools]
    for given, function in zip(settings.tools, functions, strict=True):
        if inspect.isclass(function):
            raise UserError(f"{reward_name(given)} is a class. Give it as --environment.")
    schemas = [schema_of(each, reward_name(given)) for given, each in zip(settings.tools, functions, strict=True)]
    hashes: Json = {"tools": [function_identity(function, world) for function in functions], "environment": None}
    environments: dict[str | None, Environment] = {}
    if settings.environment is not None:
        environments = environments_in(load(settings.environment, "environment"), reward_name(settings.environment))
        identities = [(name or "", function_identity(each.make, world)) for name, each in environments.items()]
        hashes["environment"] = digest(sorted(identities))
    return Toolbox(
        functions={schema["function"]["name"]: function for schema, function in zip(schemas, functions, strict=True)},
        environments=environments,
        equipment=equipment_of(schemas, environments),
        hashes=hashes,
        max_turns=settings.max_turns,
        timeout=settings.tool_timeout,
    )
