"""`align kto`."""

from pipeline.algorithms.kto import Kto
from pipeline.outputs.output import Output
from pipeline.settings.training import KtoSettings
from pipeline.stages.stage import run_stage


def run(settings: KtoSettings) -> Output:
    return run_stage(Kto, settings)
