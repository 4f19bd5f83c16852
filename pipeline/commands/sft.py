"""`align sft`."""

from pipeline.algorithms.sft import Sft
from pipeline.outputs.output import Output
from pipeline.settings.training import SftSettings
from pipeline.stages.stage import run_stage


def run(settings: SftSettings) -> Output:
    return run_stage(Sft, settings)
