"""`align annotate`: serve the annotators' page for a store, until stopped."""

from pipeline.console import say
from pipeline.preferences.annotation import server
from pipeline.preferences.store.store import Store
from pipeline.settings.preferences import AnnotateSettings


def run(settings: AnnotateSettings) -> None:
    token = server.access_token()
    with Store(settings.store, "write") as store:
        progress = store.progress()
    sockets = server.listen(settings.host, settings.port)
    server.refuse_in_notebook(sockets)
    say(f"{store.name}: {progress.collected:,} of {progress.needed:,} rankings are in.")
    # The page's kernels start in another folder, so they need a file's absolute path.
    address = str(store.database.place) if store.database.is_file else store.database.address.whole
    server.serve_until_stopped(sockets, token, address)
