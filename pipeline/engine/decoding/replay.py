"""Recording a function's kernels once as a CUDA graph, and launching them all with one call from then on.

A decoding step is about a thousand small kernels, and Python takes several times as long to launch them as they run.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]


class ReadsBack(RuntimeError):
    """What the function does depends on a tensor's values, so it cannot be recorded."""


def is_possible(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def refusing_to_wait() -> Iterator[None]:
    """Reading a value back is an ordinary error here. While recording, it would leave CUDA in a broken state."""
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" in str(error):
            raise ReadsBack("the model reads values back from the GPU") from error
        raise
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


class Recorder:
    """Each graph takes over the memory of the one before it, which must never be replayed again."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.latest = torch.cuda.Stream(device), list[torch.cuda.CUDAGraph]()
        with torch.cuda.stream(self.stream):  # cuBLAS takes its workspace for this stream now, outside any graph
            square = torch.ones(8, 8, device=device)
            torch.addmm(square[0], square, square @ square)

    def record(self, work: Callable[[], Sequence[Tensor]]) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:
        try:
            return self.capture(work)
        except torch.OutOfMemoryError:
            pass
        torch.cuda.empty_cache()  # the allocator cannot do this by itself while it records
        return self.capture(work)

    def capture(self, work: Callable[[], Sequence[Tensor]]) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:
        """`torch.cuda.graph` would empty the allocator's cache each time, which training then has to fill again."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.latest[0].pool() if self.latest else None, capture_error_mode="thread_local")
            try:
                outputs = work()
            finally:
                graph.capture_end()
        self.latest = [graph]
        return graph, outputs


RECORDERS: dict[torch.device, Recorder] = {}


def release_memory() -> None:
    """Gives back what the latest graph holds. Call it only while nothing is being decoded."""
    for recorder in RECORDERS.values():
        recorder.latest.clear()
        torch.cuda.empty_cache()


class Replayed:
    """A function of tensors whose shapes never change. Only what it does on the device is repeated."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.graph is None:
            return self.first_call(inputs)
        for held, given in zip(self.inputs, inputs, strict=True):
            held.copy_(given)
        self.graph.replay()
        return [output.clone() for output in self.outputs]

    def first_call(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with refusing_to_wait():
            results = self.function(*inputs)
        self.inputs = [tensor.clone() for tensor in inputs]
        if (device := inputs[0].device) not in RECORDERS:
            RECORDERS[device] = Recorder(device)
        self.graph, self.outputs = RECORDERS[device].record(lambda: self.function(*self.inputs))
        return results
