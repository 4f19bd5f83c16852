"""`align prefs export`: every item and vote of a store, as JSON Lines."""

from collections.abc import Iterator

from pipeline.console import Json
from pipeline.preferences.store.exporting import export_rows
from pipeline.preferences.store.store import Store
from pipeline.settings.preferences import ExportSettings


def run(settings: ExportSettings) -> Iterator[Json]:
    with Store(settings.store) as store:
        yield from export_rows(store)
