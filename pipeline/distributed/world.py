"""The processes of a job. Work is dealt out by its cost, and every process ends up with every result."""

import heapq
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from accelerate.utils import broadcast, reduce

from pipeline.distributed.launch import check_launch, connect, launched_with
from pipeline.errors import UserError
from pipeline.settings.parts import Hardware

T = TypeVar("T")
R = TypeVar("R")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@contextmanager
def exchange() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise UserError(
            "Another process of this job has ended. The cause is in its own or its launcher's output. "
            "The same command resumes."
        ) from error


class World:
    def __init__(self, hardware: Hardware) -> None:
        cpu = hardware.device == "cpu" or launched_with("ACCELERATE_USE_CPU") or not torch.cuda.is_available()
        check_launch(cpu)
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.group = connect(cpu) if self.size > 1 else None
        self.rank = torch.distributed.get_rank() if self.size > 1 else 0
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
        values = [value] * self.size
        if self.size > 1:
            with exchange():
                torch.distributed.all_gather_object(values, value, self.group)
        return values

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        with exchange():
            total: torch.Tensor = reduce(tensor, "sum") if self.size > 1 else tensor
        return total

    def from_main(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrites the other processes' tensors with the main one's."""
        with exchange():
            same: torch.Tensor = broadcast(tensor) if self.size > 1 else tensor
        return same

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        count = torch.tensor(int(flag))
        with exchange():
            torch.distributed.all_reduce(count, group=self.group)
        return bool(count)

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
