"""`align doctor`."""

from pipeline.commands.diagnosis import Diagnosis, machine_facts, model_facts, path_reports
from pipeline.distributed.world import World
from pipeline.engine import memory
from pipeline.engine.checking.self_check import SelfCheck, Untrainable
from pipeline.engine.files.source import locate
from pipeline.engine.loading import ModelLoader
from pipeline.settings.inference import DoctorSettings


def run(settings: DoctorSettings) -> Diagnosis:
    source, loader = locate(settings.model, settings.trust_remote_code), ModelLoader(settings, World(settings))
    chat, diagnosis = source.chat(), Diagnosis(settings.model, machine_facts())

    def examine() -> None:
        model = loader.load_trainable(source, settings, chat, 0, source.is_classifier or source.form == "encoder")
        check = SelfCheck(model, trained=True)
        verdicts = check.one_by_one(model.backbone.candidate_paths(settings.layout == "auto"))
        diagnosis.facts |= model_facts(model, check)
        diagnosis.facts["Peak memory of the check"] = f"{memory.peak_bytes(model.backbone.device) / 1e9:.1f} GB"
        diagnosis.paths = path_reports(model, verdicts)

    try:
        loader.placed(examine)
    except Untrainable as error:
        diagnosis.problem = str(error)
    return diagnosis
