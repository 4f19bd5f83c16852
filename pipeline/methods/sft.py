"""Instruction tuning."""

from pipeline.methods.method import Method, Previewing, Rates, TrainingSettings


class SftSettings(Previewing, TrainingSettings):
    """Instruction tuning: learn the assistant's turns."""

    method = Method(
        name="sft",
        algorithm="pipeline.algorithms.sft:Sft",
        learns_from="demonstrations",
        title="An instruction-tuned model",
        description="Supervised fine-tuning",
        rates=Rates(lora=(5e-4, 2e-4), full=(2e-5, 5e-6)),
        curves=("loss",),
    )
