"""A training stage's data, and with it the record that says which run this is."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pipeline.data.sources import Source
from pipeline.data.uses import USE_FOR, Use
from pipeline.distributed.world import World
from pipeline.errors import UserError
from pipeline.outputs.identity import as_recorded
from pipeline.outputs.workspace import stored_records, unfinished_records
from pipeline.settings.training import TrainingSettings
from pipeline.training.algorithm import Needs
from pipeline.training.inputs import Data


@dataclass(frozen=True)
class StageData:
    train: Data
    held_out: Data
    texts: dict[str, Data]

    @classmethod
    def read(cls, settings: TrainingSettings, needs: Needs, world: World, votes_until: dict[str, int]) -> "StageData":
        """A store is read up to its number in `votes_until`, unless the user gave one."""

        def data(sources: Sequence[Source], use: Use) -> Data:
            numbers = [votes_until.get(source.path) for source in sources]
            pinned = [
                source if source.until is not None else source.model_copy(update={"until": number})
                for source, number in zip(sources, numbers, strict=True)
            ]
            return Data(pinned, use, world)

        use = USE_FOR[settings.stage]
        texts = {name: data(sources, USE_FOR["text"]) for name, sources in needs.texts.items()}
        return cls(data(settings.data, use), data(settings.eval_data, use), texts)

    def hashes(self) -> dict[str, list[str]]:
        named = {"data": self.train, "eval_data": self.held_out} | self.texts
        return {name: data.hashes for name, data in named.items()}

    def votes_until(self) -> dict[str, int]:
        """By store. Where one is read twice, the later number is the one that the user did not give."""
        described = [
            source for data in (self.train, self.held_out, *self.texts.values()) for source in data.described()
        ]
        stores = sorted((source["until"], source["path"]) for source in described if "until" in source)
        return {path: until for until, path in stores}


def identify(
    settings: TrainingSettings, needs: Needs, hashes: dict[str, Any], world: World
) -> tuple[TrainingSettings, StageData, dict[str, Any]]:
    """The settings, data and record to run with. An unfinished run goes on with the votes that it began with."""
    stored, unfinished = world.once(lambda: (stored_records(settings.out), unfinished_records(settings.out)))

    def reading(votes_until: dict[str, int]) -> tuple[TrainingSettings, StageData, dict[str, Any]]:
        data = StageData.read(settings, needs, world, votes_until)
        recorded, record = as_recorded(settings.stage, settings, hashes | data.hashes(), stored)
        return recorded, data, record | {"votes_until": data.votes_until()}

    for earlier in unfinished:
        if earlier.get("votes_until"):
            with suppress(UserError):  # the store has been replaced by a smaller one
                if (found := reading(earlier["votes_until"]))[2]["identity"] == earlier["identity"]:
                    return found
    return reading({})
