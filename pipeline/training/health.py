"""Whether a policy still writes sound answers, which its loss or its reward does not show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from pydantic import BaseModel

from pipeline.episodes.episode import Episode
from pipeline.episodes.repetition import worst_repetition
from pipeline.statistics.evidence import surely_exceeds

LARGE_CHANGE = 0.15  # in a share: of answers that stop or are empty, or of an answer that repeats itself
# Garbage passes both. Sound answers may pass the first if they are long, and the second if they are one word.
LARGE_KL, LARGE_KL_PER_TOKEN = 10, 0.5


class AnswerFigures(BaseModel):
    """One value for each sampled answer."""

    length: list[float]
    stop_rate: list[float]
    repetition: list[float]
    kl: list[float] = []
    liked_gain: list[float] = []  # for each liked answer of the data, if any: the nats by which it became likelier

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        return cls(
            length=[episode.length for episode in episodes],
            stop_rate=[episode.stopped for episode in episodes],
            repetition=[worst_repetition(episode.response) for episode in episodes],
            kl=[episode.kl for episode in episodes if episode.reference_logprobs is not None],
        )

    @property
    def empty(self) -> list[float]:
        """1 for an answer that is only its stop token."""
        return [stopped * (length <= 1) for length, stopped in zip(self.length, self.stop_rate, strict=True)]

    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self if values}


@dataclass(frozen=True)
class HealthLimits:
    kl: float | None = None  # in place of the usual rule, where the user has named a KL
    max_kl: float = math.inf
    must_stop: bool = True
    data_length: float | None = None  # if set, answers may grow to twice this or twice their first length

    def problem(self, now: AnswerFigures, start: AnswerFigures, previous: AnswerFigures | None = None) -> str:
        """What is wrong with the answers, if anything. The `previous` watch's add evidence for a fall that goes on."""
        new, old, evidence = now.means(), start.means(), [now.stop_rate]
        if previous and new["stop_rate"] <= fmean(previous.stop_rate):
            evidence.append(now.stop_rate + previous.stop_rate)
        if self.must_stop and any(surely_exceeds(start.stop_rate, stops, LARGE_CHANGE) for stops in evidence):
            return f"the stop rate fell from {old['stop_rate']:.0%} to {new['stop_rate']:.0%}"
        if surely_exceeds(now.repetition, start.repetition, LARGE_CHANGE):
            return f"repetition rose from {old['repetition']:.0%} to {new['repetition']:.0%}"
        if surely_exceeds(now.empty, start.empty, LARGE_CHANGE):
            return f"empty answers rose from {fmean(start.empty):.0%} to {fmean(now.empty):.0%}"
        # A model that writes like the liked answers has a KL as large as their gain. Garbage gains them nothing.
        usual_limit = max(LARGE_KL, LARGE_KL_PER_TOKEN * new["length"]) + max(0, new.get("liked_gain", 0))
        # A few answers give only a rough KL, and a model that is near the usual limit is no garbage.
        is_surely_over = surely_exceeds(now.kl, [usual_limit] * len(now.kl))
        limit = self.kl or (usual_limit if is_surely_over else 1.25 * usual_limit)
        if new.get("kl", 0) > min(self.max_kl, limit):
            return f"the KL reached {new['kl']:.1f} nats on answers of {new['length']:.0f} tokens"
        if self.data_length is not None:
            allowed = 2 * max(self.data_length, old["length"])
            if surely_exceeds(now.length, start.length, allowed - old["length"]):
                return f"answers grew from {old['length']:.0f} to {new['length']:.0f} tokens"
        return ""
