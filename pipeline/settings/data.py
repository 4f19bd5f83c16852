"""The settings of the commands that look at data."""

from typing import Literal

from pydantic import Field

from pipeline.settings.parsing import Name, Settings, Sources
from pipeline.settings.parts import Rendering


class CheckSettings(Rendering):
    """Show what a stage would read, skip and train on."""

    positional = "data"

    data: Sources = Field(min_length=1)
    """Files, folders, globs, Hub data sets or stores."""
    model: Name | None = None
    """Also count this model's tokens, and show an example."""
    stage: Literal["auto", "sft", "reward", "dpo", "ppo"] = "auto"
    """The stage to check for. `auto` is dpo for rankings, sft for demonstrations and ppo for prompts."""
    max_new_tokens: int = Field(128, gt=0)
    """For ppo, the part of --max-length that is kept for the response."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model."""


class ConvertSettings(Settings):
    """Write data as JSON Lines, in one of three shapes."""

    positional = "data"

    data: Sources = Field(min_length=1)
    """Files, folders, globs, Hub data sets or stores."""
    to: Literal["messages", "pairs", "groups"]
    """`messages` and `pairs` are TRL's conversational shapes. `groups` keeps rankings and ties."""
