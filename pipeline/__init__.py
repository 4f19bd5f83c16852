"""Each command of `align` as a function that takes the same settings by keyword."""

from pipeline.commands import check_data, convert_data, dpo, ppo, reward, sft
from pipeline.errors import UserError

__all__ = ["UserError", "check_data", "convert_data", "dpo", "ppo", "reward", "sft"]
