"""`align prefs import`: add rankings, or responses to be ranked, to a store."""

from pipeline.errors import UserError
from pipeline.preferences.store.importing import Imported, Intake, import_into
from pipeline.preferences.store.store import Store
from pipeline.settings.preferences import ImportSettings


def run(settings: ImportSettings) -> Imported:
    intake = Intake(settings.labelled_by, settings.id_prefix, settings.own_ids)
    for source in settings.data:
        intake.take(source)
    if intake.unreadable and not intake.offers:
        raise UserError(f"No row makes an item: {intake.losses()}. `align data check` shows how the columns are read.")
    if not any(offer.copied or offer.votes or len(offer.item.group.responses) > 1 for offer in intake.offers.values()):
        losses = f" Rows that make no item: {intake.losses()}." if intake.unreadable else ""
        raise UserError(f"No row has two responses to rank. For prompts, draw responses with `align sample`.{losses}")
    with Store(settings.store, "create") as store:
        return import_into(store, intake)
