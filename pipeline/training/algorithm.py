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
from pipeline.training.health import AnswerFigures, HealthLimits
from pipeline.training.model import TrainableModel, Weights
from pipeline.training.watch_plan import Workload


@dataclass(frozen=True)
class Needs:
    """Inputs beyond a model and its data. The job finds, checks and hashes them before any weights are loaded."""

    rewards: Sequence[RewardName] = ()
    reward_weights: Sequence[float] = ()
    watch_judge: RewardName | None = None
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


class Observation(NamedTuple):
    """What a watch sees of the model on held-out prompts."""

    figures: dict[str, float | None]
    scores: Sequence[float | None]  # one for each prompt, by which two steps are compared. Higher is better
    answers: AnswerFigures | None = None


class State(BaseModel):
    """The plain values that a method carries from step to step. They are part of each checkpoint."""

    stopped: str = ""  # why the run ends early, if it does
    begun_on: str = ""  # the hash of the held-out prompts that `begin` measured, which --resume may change


class Algorithm(ABC):
    """It is built from its settings and a `Job`, which gives it models and samplers."""

    models: Sequence[TrainableModel]  # the first is the stage's result
    state: State
    takes_steps = True
    criterion = "held-out loss"  # the figure behind an observation's scores
    health: HealthLimits | None = None  # without them, answers are only reported

    @staticmethod
    def needs(settings: Any) -> Needs:
        return Needs()

    def begin(self) -> None:  # noqa: B027 (most methods have nothing to do here)
        """Runs before step 1, and so not when resuming."""

    @abstractmethod
    def step(self, step: Step) -> dict[str, Any]:
        """Trains on one batch, and returns its metrics."""

    @abstractmethod
    def workload(self) -> Workload:
        """How much a step and a watch cost."""

    @abstractmethod
    def observe(self, prompts: int, answers: int) -> Observation:
        """Measures the model as it is, on so many held-out examples and sampled answers. It changes nothing."""

    def steps_in_weights(self, taken: int) -> int:
        """Fewer than were `taken`, if the method has gone back to earlier weights."""
        return taken

    def go_back(self, weights: Weights) -> None:
        """Makes these earlier weights the result."""
        self.models[0].restore(weights)

    def offset(self) -> float | None:
        """A reward model's mean score."""
        return None

    @abstractmethod
    def conclude(self) -> Findings:
        """Measures the result."""

    def tensors(self) -> dict[str, Tensor]:
        """Any that a checkpoint must hold besides the models' own. Resuming overwrites them in place."""
        return {}
