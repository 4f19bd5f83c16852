"""Making tensors without stalling a GPU, and without making them twice."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

REUSED: ContextVar[dict[Hashable, Tensor] | None] = ContextVar("reused tensors", default=None)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """An ordinary copy to a GPU waits for all the work queued there. One from pinned memory does not."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu and tensor.numel():
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def reusing() -> Iterator[None]:
    """For many passes over weights that do not change, and without gradients."""
    outer = REUSED.set({})
    try:
        yield
    finally:
        REUSED.reset(outer)


def reused(key: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """What `make` gives. While `reusing`, it is called once for each key."""
    if (known := REUSED.get()) is None:
        return make()
    if key not in known:
        known[key] = make()
    return known[key]
