"""`align dpo`."""

from pipeline.algorithms.dpo import Dpo
from pipeline.outputs.output import Output
from pipeline.settings.training import DpoSettings
from pipeline.stages.stage import run_stage


def run(settings: DpoSettings) -> Output:
    return run_stage(Dpo, settings)
