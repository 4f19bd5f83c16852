"""A training stage's data, and with it the record that says which run this is."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from pipeline.data.sources import Source
from pipeline.data.uses import USE_FOR, Use
from pipeline.distributed.world import World
from pipeline.errors import UserError
from pipeline.outputs.identity import RESUMABLE, as_recorded, changed_entries
from pipeline.outputs.ownership import current_ownership
from pipeline.outputs.workspace import stored_records, unfinished_records
from pipeline.running.inputs import Data
from pipeline.settings.training import TrainingSettings
from pipeline.training.algorithm import Needs


@dataclass(frozen=True)
class StageData:
    train: Data
    held_out: Data
    texts: dict[str, Data]

    @classmethod
    def read(cls, settings: TrainingSettings, needs: Needs, world: World, votes_until: dict[str, int]) -> "StageData":
        """A store is read up to its number in `votes_until`, unless the user gave one."""

        def data(sources: Sequence[Source], use: Use) -> Data:
            numbers = [number_for(source.path, votes_until) for source in sources]
            pinned = [
                source if source.until is not None else source.model_copy(update={"until": number})
                for source, number in zip(sources, numbers, strict=True)
            ]
            return Data(pinned, use, world)

        use = USE_FOR[settings.stage]
        texts = {name: data(sources, USE_FOR["text"]) for name, sources in needs.texts.items()}
        return cls(data(settings.data, use), data(settings.eval_data, use), texts)

    def by_setting(self) -> dict[str, Data]:
        return {"data": self.train, "eval_data": self.held_out} | self.texts

    def hashes(self) -> dict[str, list[str]]:
        return {name: data.hashes for name, data in self.by_setting().items()}

    def reading_stores(self) -> set[str]:
        """The settings that name a store."""
        return {name for name, data in self.by_setting().items() if any("until" in each for each in data.described())}

    def votes_until(self) -> dict[str, int]:
        """By store. Where one is read twice, the later number is the one that the user did not give."""
        described = [
            source for data in (self.train, self.held_out, *self.texts.values()) for source in data.described()
        ]
        stores = sorted((source["until"], source["path"]) for source in described if "until" in source)
        return {path: until for until, path in stores}


def number_for(path: str, votes_until: dict[str, int]) -> int | None:
    """A store that has moved is the one whose path ends most alike. The hash of its votes then proves that."""

    def shared_ending(other: str) -> int:
        ours, theirs = PurePath(path).parts, PurePath(other).parts
        return sum(ours[-count:] == theirs[-count:] for count in range(1, len(ours) + 1))

    if path in votes_until:
        return votes_until[path]
    closest = max(votes_until, key=shared_ending, default=None)
    return votes_until[closest] if closest and shared_ending(closest) else None


def identify(
    settings: TrainingSettings, needs: Needs, hashes: dict[str, Any], world: World
) -> tuple[TrainingSettings, StageData, dict[str, Any]]:
    """The settings, data and record to run with. An unfinished run goes on with the votes that it began with.

    So does a finished one that an unfinished stage of its recipe builds on.
    """
    stored, unfinished = world.once(lambda: (stored_records(settings.out), unfinished_records(settings.out)))
    keeping_votes = stored if current_ownership().needed_by else unfinished
    starts_again = settings.overwrite and not settings.resume

    if settings.system_prompt == "":  # the template may not show it, yet a store's items lose theirs
        hashes = hashes | {"system_prompt": ""}

    def reading(votes_until: dict[str, int]) -> tuple[TrainingSettings, StageData, dict[str, Any]]:
        data = StageData.read(settings, needs, world, votes_until)
        recorded, record = as_recorded(settings.stage, settings, hashes | data.hashes(), stored)
        return recorded, data, record | {"votes_until": data.votes_until()}

    for earlier in keeping_votes:
        if votes_until := earlier.get("votes_until") or votes_in_manifest(earlier):
            with suppress(UserError):  # the store has been replaced by a smaller one
                recorded, data, record = reading(votes_until)
                may_change = () if starts_again else RESUMABLE - data.reading_stores()
                if not changed_entries(earlier["identity"], record["identity"], may_change):
                    return recorded, data, record
    return reading({})


def votes_in_manifest(manifest: dict[str, Any]) -> dict[str, int]:
    """Releases up to 0.2.0 noted a finished run's votes only with each source."""
    sources = [*manifest.get("data", []), *manifest.get("eval_data", [])]
    return {source["path"]: source["until"] for source in sources if "until" in source}
