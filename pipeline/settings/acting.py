"""The settings that give a model tools, or an environment to act in."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, model_validator

from pipeline.settings.parsing import Settings
from pipeline.settings.parts import AS_NAME, FunctionName, Functions, users_function


def one_or_several(value: Any) -> Any:
    try:
        return dict(value) if isinstance(value, Mapping) else users_function(value)
    except ValueError:
        raise ValueError("give a class or a dict of them, or its name as module:Name or file.py:Name.") from None


class Acting(Settings):
    tools: Functions = []
    """Functions that the model may call, each as file.py:name. They run with your rights, on what the model writes."""
    environment: Annotated[FunctionName | dict[str, Any], PlainValidator(one_or_several), AS_NAME] | None = None
    """A class, as file.py:Class, or a dict of them. Each episode gets an instance, whose public methods are tools."""
    max_turns: int = Field(10, gt=0)
    """Most turns of the model's in an episode. Each may have --max-new-tokens."""
    tool_timeout: float = Field(60, gt=0)
    """Seconds after which a call is given up."""

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or self.environment is not None

    def ignored(self) -> frozenset[str]:
        return super().ignored() | {"tool_timeout", *(() if self.has_tools else Acting.model_fields)}

    @model_validator(mode="after")
    def turns_need_tools(self) -> Self:
        for name in ("max_turns", "tool_timeout"):
            if not self.has_tools and getattr(self, name) != Acting.model_fields[name].default:
                raise ValueError(f"--{name.replace('_', '-')} needs --tools or --environment")
        return self
