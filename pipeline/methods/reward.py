"""The reward model."""

from typing import Self

from pydantic import model_validator

from pipeline.methods.method import Comparing, Method, Needs, Rates, TrainingSettings

# What a linear probe has no use for.
OPTIMISER = frozenset(
    {"epochs", "max_steps", "batch_size", "learning_rate", "schedule", "warmup"}
    | {"optimizer", "weight_decay", "max_grad_norm", "eval_every", "keep", "snapshots"}
)


class RewardSettings(Comparing, TrainingSettings):
    """Train a reward model on rankings."""

    method = Method(
        name="reward",
        algorithm="pipeline.algorithms.reward:reward_algorithm",
        learns_from="conversations",
        title="A reward model",
        description="A reward model, trained",
        rates=Rates(lora=(3e-4, 3e-4), full=(1e-5, 3e-6)),
        fewest_steps=64,  # its head starts from nothing
    )

    probe: bool = False
    """Fit only a linear head, exactly, on features that are computed once. No optimiser's setting applies."""

    def needs(self) -> Needs:
        return Needs(takes_steps=not self.probe)

    def ignored(self) -> frozenset[str]:
        return OPTIMISER if self.probe else frozenset()

    @model_validator(mode="after")
    def frozen_for_a_probe(self) -> Self:
        if self.probe and self.full:
            raise ValueError("--probe leaves the model frozen. Drop it or --full")
        return self
