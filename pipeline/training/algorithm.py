"""What a training method gives the loop, and what it declares that it needs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel
from torch import Tensor

from pipeline.data.sources import Source
from pipeline.settings.parts import RewardName
from pipeline.tokenization.examples import Example
from pipeline.training.model import TrainableModel


@dataclass(frozen=True)
class Needs:
    """Inputs beyond a model and its data. The job finds, checks and hashes them before any weights are loaded."""

    rewards: Sequence[RewardName] = ()
    reward_weights: Sequence[float] = ()
    texts: Mapping[str, list[Source]] = field(default_factory=dict)  # plain text, by the name of its setting
    responses: int = 0  # sampled for each prompt during training


class Step(NamedTuple):
    number: int  # from 1
    indices: list[int]  # of the examples in the corpus
    examples: list[Example]


class Findings(NamedTuple):
    results: dict[str, Any]
    summary: list[str]
    samples: Sequence[dict[str, Any]] = ()
    offset: float | None = None  # a reward model's mean score


class State(BaseModel):
    """The plain values that a method carries from step to step. They are part of each checkpoint."""

    stopped: str = ""  # why the run ends early, if it does


class Algorithm(ABC):
    """It is built from its settings and a `Job`, which gives it models and samplers."""

    models: Sequence[TrainableModel]  # the first is the stage's result
    state: State
    takes_steps = True

    @staticmethod
    def needs(settings: Any) -> Needs:
        return Needs()

    def begin(self) -> None:  # noqa: B027 (most methods have nothing to do here)
        """Runs before step 1, and so not when resuming."""

    @abstractmethod
    def step(self, step: Step) -> dict[str, Any]:
        """Trains on one batch, and returns its metrics."""

    @abstractmethod
    def conclude(self) -> Findings:
        """Measures the result."""

    def tensors(self) -> dict[str, Tensor]:
        """Any that a checkpoint must hold besides the models' own. Resuming overwrites them in place."""
        return {}
