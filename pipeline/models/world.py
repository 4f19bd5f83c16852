"""The processes of a job. Work is dealt out by its cost, and every process ends up with every result."""

import atexit
import heapq
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, reduce

from pipeline.errors import UserError
from pipeline.settings.parts import Hardware

T = TypeVar("T")
R = TypeVar("R")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "tensor or context parallelism",
}


def launched_with(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


def check_launch() -> None:
    for variable, name in UNSUPPORTED.items():
        if launched_with(variable):
            raise UserError(f"align cannot run under {name}. Launch it with DDP or FSDP2, as in configs/accelerate.")
    if launched_with("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION") != "2":
        raise UserError("align shards with FSDP2 only. Set fsdp_version: 2, as in configs/accelerate/fsdp2.yaml.")
    if launched_with("FSDP_OFFLOAD_PARAMS"):
        raise UserError("align does not offload weights to the CPU. Drop fsdp_offload_params, or use --quantize 4bit.")
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "RANK" not in os.environ:
        raise UserError(
            "Slurm started several tasks that would not know of each other. Use `accelerate launch` in each."
        )


@atexit.register
def leave() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


class World:
    def __init__(self, hardware: Hardware) -> None:
        check_launch()
        cpu = hardware.device == "cpu" or launched_with("ACCELERATE_USE_CPU") or not torch.cuda.is_available()
        if not cpu and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
            raise UserError(f"There are more processes than the {torch.cuda.device_count()} GPUs. Launch one for each.")
        state = PartialState(cpu=cpu)
        self.rank: int = state.process_index
        self.size: int = state.num_processes
        if self.size != int(os.environ.get("WORLD_SIZE", self.size)):
            raise UserError("WORLD_SIZE is set, but the processes did not connect. Use accelerate launch or torchrun.")
        self.device = torch.device("cpu") if cpu else torch.device("cuda", torch.cuda.current_device())
        self.sharded = self.size > 1 and (hardware.shard or launched_with("ACCELERATE_USE_FSDP"))
        precision: str = hardware.precision
        if precision == "auto":
            half = "bf16" if cpu or torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
            launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
            precision = "fp32" if cpu else half if launched == "no" else launched
        if precision not in DTYPES:
            raise UserError(f"align does not compute in {precision}. Use bf16, fp16 or fp32.")
        self.precision, self.dtype = precision, DTYPES[precision]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def autocast(self) -> AbstractContextManager[Any]:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def gather(self, value: T) -> list[T]:
        return list(gather_object([value])) if self.size > 1 else [value]

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        total: torch.Tensor = reduce(tensor, "sum") if self.size > 1 else tensor
        return total

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag), device=self.device))) if self.size > 1 else flag

    def together(self, work: Callable[[], T]) -> list[T]:
        """Each process's result. A user's mistake that one of them meets is raised in all."""
        if self.size == 1:
            return [work()]
        outcome: Any
        try:
            outcome = work()
        except UserError as error:
            outcome = UserError(str(error))
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes

    def once(self, work: Callable[[], T]) -> T:
        """The result of `work` as done by the main process."""
        return self.together(lambda: [work()] if self.is_main else [])[0][0]

    def share(self, costs: Sequence[int]) -> list[int]:
        """The indices of this process's items: the dearest item left goes to the process with the least work."""
        loads = [(0, rank) for rank in range(self.size)]
        mine = []
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + costs[index], rank))
            if rank == self.rank:
                mine.append(index)
        return mine

    def spread(self, items: Sequence[T], costs: Sequence[int], work: Callable[[list[T]], Sequence[R]]) -> list[R]:
        """One result for each item, in order. `work` gets this process's items, dearest first, perhaps none."""
        mine = self.share(costs)
        parts = self.together(lambda: dict(zip(mine, work([items[index] for index in mine]), strict=True)))
        results = {index: result for part in parts for index, result in part.items()}
        return [results[index] for index in range(len(items))]
