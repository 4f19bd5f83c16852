"""Every command: its words, its settings and the function that does it. Calling one is the Python API."""

import inspect
import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from pipeline.methods import METHODS
from pipeline.settings import data, inference, preferences
from pipeline.settings.parsing import Settings, parse


class Command:
    def __init__(self, words: str, settings: type[Settings], function: str) -> None:
        self.words, self.settings, self.function = words, settings, function
        self.__doc__ = settings.__doc__
        COMMANDS[words] = self

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.settings)

    def __call__(self, argument: Any = None, /, *, config: Path | str | None = None, **values: Any) -> Any:
        if argument is not None:
            if not self.settings.positional:
                raise TypeError(f"{self.words} takes its settings by keyword")
            values[self.settings.positional] = argument
        result = self.run(parse(self.settings, values, config))
        return list(result) if isinstance(result, Iterator) else result

    def run(self, settings: Settings) -> Any:
        """The function is imported only now, since importing torch takes seconds."""
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        module, _, name = self.function.partition(":")
        return getattr(import_module(f"pipeline.{module}"), name)(settings)


COMMANDS: dict[str, Command] = {}

init = Command("init", data.InitSettings, "commands.init:run")
run = Command("run", inference.RunSettings, "recipe.running:run")
runs = Command("runs", data.RunsSettings, "commands.runs:run")
sft = Command("sft", METHODS["sft"], "stages.stage:run_stage")
reward = Command("reward", METHODS["reward"], "stages.stage:run_stage")
dpo = Command("dpo", METHODS["dpo"], "stages.stage:run_stage")
kto = Command("kto", METHODS["kto"], "stages.stage:run_stage")
ppo = Command("ppo", METHODS["ppo"], "stages.stage:run_stage")
evaluate = Command("eval", inference.EvalSettings, "commands.evaluate:run")
score = Command("score", inference.ScoreSettings, "commands.score:run")
chat = Command("chat", inference.ChatSettings, "commands.chat:run")
export = Command("export", inference.ExportSettings, "commands.export:run")
doctor = Command("doctor", inference.DoctorSettings, "commands.doctor:run")
check_data = Command("data check", data.CheckSettings, "commands.check:run")
convert_data = Command("data convert", data.ConvertSettings, "commands.convert:run")
sample = Command("sample", inference.SampleSettings, "commands.sample:run")
annotate = Command("annotate", preferences.AnnotateSettings, "commands.annotate:run")
import_preferences = Command("prefs import", preferences.ImportSettings, "commands.prefs:import_votes")
export_preferences = Command("prefs export", preferences.ExportSettings, "commands.prefs:export")
preference_stats = Command("prefs stats", preferences.StatsSettings, "commands.prefs:stats")
show_preference = Command("prefs show", preferences.ShowSettings, "commands.prefs:show")
rule_preferences = Command("prefs rule", preferences.RuleSettings, "commands.prefs:rule")
forget_annotator = Command("prefs forget", preferences.ForgetSettings, "commands.prefs:erase")
label_preferences = Command("prefs label", inference.LabelSettings, "commands.label:run")
configure_preferences = Command("prefs configure", preferences.ConfigureSettings, "commands.prefs:set_up")
