"""`align prefs rule`: settle a dispute, retire items or exclude people, or undo that."""

from pipeline.console import Result
from pipeline.preferences.store.ruling_changes import exclude, retire, settle
from pipeline.preferences.store.store import Store
from pipeline.settings.preferences import RuleSettings


def run(settings: RuleSettings) -> Result:
    with Store(settings.store, "write") as store:
        if settings.settle:
            changed = settle(store, settings.settle, settings.ranks, settings.all_bad, settings.undo)
            subjects, state = [settings.settle], "Settled"
        elif settings.retire:
            changed = retire(store, settings.retire, settings.undo)
            subjects, state = settings.retire, "Retired"
        else:
            changed = exclude(store, settings.exclude, settings.undo)
            subjects, state = settings.exclude, "Excluded"
    if settings.undo:
        state = f"{'No longer' if changed else 'Not'} {state.lower()} by the lead"
    text = f"{state}: {', '.join(subjects)}.{'' if changed else ' That was so already.'}"
    return Result(text, {"store": store.name, "changed": changed})
