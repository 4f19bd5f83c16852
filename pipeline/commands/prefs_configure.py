"""`align prefs configure`: set or show a store's people per item, guidelines and gold items."""

from pipeline.preferences.store.configure import Configured, configure, read_gold, read_guidelines
from pipeline.preferences.store.store import Store
from pipeline.settings.preferences import ConfigureSettings, PlanSettings


def run(settings: ConfigureSettings) -> Configured:
    changes = settings.model_dump(include=set(PlanSettings.model_fields), exclude_none=True)
    if settings.guidelines:
        changes["guidelines"] = read_guidelines(settings.guidelines)
    gold = read_gold(settings.gold)
    with Store(settings.store, "write") as store:
        return configure(store, changes, gold)
