"""`align ppo`."""

from pipeline.algorithms.ppo import Ppo
from pipeline.outputs.output import Output
from pipeline.settings.training import PpoSettings
from pipeline.stages.stage import run_stage


def run(settings: PpoSettings) -> Output:
    return run_stage(Ppo, settings)
