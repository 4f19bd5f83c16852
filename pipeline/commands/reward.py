"""`align reward`."""

from pipeline.algorithms.reward import LinearProbe, RewardModelling
from pipeline.outputs.output import Output
from pipeline.settings.training import RewardSettings
from pipeline.stages.stage import run_stage


def run(settings: RewardSettings) -> Output:
    return run_stage(LinearProbe if settings.probe else RewardModelling, settings)
