"""Each command of `align` as a function that takes the same settings by keyword."""

from pipeline.commands import (
    annotate,
    check_data,
    configure_preferences,
    convert_data,
    dpo,
    export_preferences,
    import_preferences,
    ppo,
    preference_stats,
    reward,
    sft,
)
from pipeline.errors import UserError

__all__ = [
    "UserError",
    "annotate",
    "check_data",
    "configure_preferences",
    "convert_data",
    "dpo",
    "export_preferences",
    "import_preferences",
    "ppo",
    "preference_stats",
    "reward",
    "sft",
]
