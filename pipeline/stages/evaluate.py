"""`align eval`."""

from pipeline.errors import UserError
from pipeline.models.origin import locate
from pipeline.models.reward_functions import names_function
from pipeline.models.world import World
from pipeline.outputs.output import Output
from pipeline.settings.using import EvalSettings
from pipeline.stages.evaluation.audit import audit
from pipeline.stages.evaluation.comparison import compare


def run(settings: EvalSettings) -> Output:
    if settings.baseline:
        return compare(settings, World(settings))
    for name in settings.model:
        if (
            not names_function(name)
            and not locate(name.partition(",label=")[0], settings.trust_remote_code).is_classifier
        ):
            raise UserError(f"{name} writes text, so it is judged against another model. Give --baseline and a judge.")
    return audit(settings, World(settings))
