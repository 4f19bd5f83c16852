"""How much work fits on the device at once. docs/scaling.md gives the arithmetic."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import psutil
import torch

# Past these, a larger pass is no faster.
BUDGET = {"cpu": 768, "cuda": 16384}
DECODING_ROWS = {"cpu": 64, "cuda": 512}
HEADROOM = 0.7  # of the free memory; the rest covers logits, fragmentation and what the estimate misses
LOGITS = {"cpu": 150e6, "cuda": 2.5e9}  # bytes for one of the head's chunks, at 18 for each logit and its gradients
SMALLER_WEIGHTS = "Use --quantize 4bit, or --shard over more GPUs; with --full, --optimizer adamw8bit or LoRA instead."
KEEPING = ContextVar("keeping pages", default=False)
EXHAUSTED = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


@dataclass
class Plan:
    token_budget: int
    checkpointing: bool
    cache_tokens: int  # keys and values that the sampler may hold

    def hold_to(self, token_budget: int) -> None:
        """A lower budget than planned is a request for less memory, so the sampler's share falls with it."""
        self.cache_tokens = max(1, self.cache_tokens * min(token_budget, self.token_budget) // self.token_budget)
        self.token_budget = token_budget

    def shrink(self, checkpointing_allowed: bool) -> bool:
        """Ask for less after running out of memory. False when there is nothing left to give up."""
        if self.token_budget <= 256 and checkpointing_allowed and not self.checkpointing:
            self.checkpointing = True
        elif self.token_budget == 1:
            return False
        else:
            self.token_budget = self.token_budget // 2 if self.token_budget > 256 else 1
            self.cache_tokens = self.cache_tokens // 2 if self.token_budget > 1 else 1
        return True


def token_bytes(config: Any, itemsize: int) -> tuple[int, int, int]:
    """For one token: the activations kept for a backward pass, the same with checkpointing, and its keys and values."""
    width, layers = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None) or 4 * width
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = experts * (getattr(config, "moe_intermediate_size", None) or inner)
    heads = getattr(config, "num_attention_heads", None) or 1
    keys = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or width // heads
    )
    layer = (14 * width + 4 * inner) * itemsize
    return layers * layer, layers * width * 4 + 2 * layer, layers * 2 * keys * itemsize


def plan(config: Any, itemsize: int, device_type: str, free: int, longest: int, checkpointing: bool | None) -> Plan:
    """`longest` is the size of the largest group, which is never split."""
    kept, recomputed, cached = token_bytes(config, itemsize)
    room = max(0, int(min(free * HEADROOM, free - LOGITS[device_type])))
    if checkpointing is None:
        checkpointing = room < kept * max(longest, BUDGET[device_type] // 8)
    fitting = max(256, room // (recomputed if checkpointing else kept))
    return Plan(min(BUDGET[device_type], 1 << fitting.bit_length() - 1), checkpointing, max(1, room // 2 // cached))


def free_bytes(device: torch.device, held: int) -> int:
    """On a CPU this counts the total less the `held` weights, so that other programs do not move the plan."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return int(psutil.virtual_memory().total // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - held)


@contextmanager
def keeping_pages(device: torch.device) -> Iterator[None]:
    """glibc gives a pass's activations back to the system, and the next pass faults every page in again."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or KEEPING.get():
        yield
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(mmap_threshold, 32 << 20)  # this and the 64 MiB below are where glibc's own adaptation ends
    libc.mallopt(trim_threshold, -1)
    outermost = KEEPING.set(True)
    try:
        yield
    finally:
        KEEPING.reset(outermost)
        libc.mallopt(trim_threshold, 64 << 20)
        libc.malloc_trim(0)


def reset_peak(device: torch.device) -> None:
    """Forget an earlier stage's peak. The operating system's figure for a process cannot be reset."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_exhausted(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in EXHAUSTED)
