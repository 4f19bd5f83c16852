"""KTO."""

from pydantic import Field

from pipeline.methods.dpo import ANCHORED_RATES, RATES
from pipeline.methods.method import Method, Previewing, Rates, TrainingSettings


class KtoSettings(Previewing, TrainingSettings):
    """Learn from thumbs up and down, with the starting model as reference."""

    method = Method(
        name="kto",
        algorithm="pipeline.algorithms.kto:Kto",
        learns_from="thumbs",
        title="A model aligned with KTO",
        description="Kahneman-Tversky optimisation (KTO)",
        rates=RATES,
    )

    beta: float = Field(0.1, gt=0)
    """How closely the model is held to the reference."""
    desirable_weight: float | None = Field(None, gt=0)
    """The weight of a thumb up. By default ups and downs weigh the same in all. If only one is set, the other is 1."""
    undesirable_weight: float | None = Field(None, gt=0)
    """The weight of a thumb down."""
    anchor: float = Field(1, ge=0)
    """The penalty for making liked responses and stop tokens less likely. 0 gives the KTO of the paper."""

    def rates(self) -> Rates:
        return ANCHORED_RATES if self.anchor >= 1 else RATES
