"""`align prefs stats`: a store's progress, its annotators' agreement and their biases."""

from pipeline.preferences.analysis.stats import Stats, store_stats
from pipeline.preferences.store.store import Store
from pipeline.settings.preferences import StatsSettings


def run(settings: StatsSettings) -> Stats:
    with Store(settings.store) as store:
        return store_stats(store, settings.disputed)
