"""`align prefs show`: an item with its responses, its votes and the lead's rulings."""

from pipeline.preferences.analysis.item_report import ItemReport, item_report
from pipeline.preferences.store.ruling_changes import find_item
from pipeline.preferences.store.store import Store
from pipeline.settings.preferences import ShowSettings


def run(settings: ShowSettings) -> ItemReport:
    with Store(settings.store) as store:
        return item_report(find_item(store, settings.item))
