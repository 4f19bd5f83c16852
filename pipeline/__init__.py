"""Each command of `align` as a function that takes the same settings by keyword."""

from pipeline.commands import annotate, chat, check_data, configure_preferences, convert_data, dpo, evaluate, export, export_preferences, import_preferences, label_preferences, ppo, preference_stats, reward, run, sample, score, sft
from pipeline.errors import UserError

__all__ = ['UserError', 'annotate', 'chat', 'check_data', 'configure_preferences', 'convert_data', 'dpo', 'evaluate', 'export', 'export_preferences', 'import_preferences', 'label_preferences', 'ppo', 'preference_stats', 'reward', 'run', 'sample', 'score', 'sft']
