"""Time, memory, and the arithmetic that a method needs."""

import gc
import resource
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def start_counting_memory(device: str) -> float:
    """Returns the GB that earlier runs in this process have left on a GPU."""
    if device == "cpu":
        return 0
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated() / 1e9


def peak_gigabytes(device: str) -> float:
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def matrix_rate(device: str) -> float:
    """FLOP/s in the best of ten products of square matrices: fp32 on a CPU, bf16 on a GPU."""
    from pipeline.engine.cpu_tuning import product

    multiply = product if device == "cpu" else torch.matmul
    size, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    matrix, best = torch.randn(size, size, dtype=dtype, device=device), float("inf")
    for _ in range(10):
        started = clock()
        multiply(matrix, matrix)
        best = min(best, clock() - started)
    return 2 * size**3 / best


def needed_flops(model: Any, passes: Sequence[tuple[Any, bool]]) -> int:
    """Products over each distinct prefix's last token. Masked, padded and recomputed work is not counted."""
    from pipeline.engine.attention.tree import Tree

    config = model.backbone.config
    frozen = sum(module.weight.numel() for module in model.backbone.adapters.linear_layers.values())
    trained = sum(weight.numel() for weight in model.adapter.trainable.values())
    head = 0 if model.score is not None else config.vocab_size * config.hidden_size
    total = 0
    for rows, backward in passes:
        depths = Tree.of([row.tokens[: row.at[-1] + 1] for row in rows]).depths
        attention = 2 * config.num_hidden_layers * config.hidden_size * int((depths + 1).sum())
        fixed = len(depths) * frozen + head * sum(len(row.at) for row in rows)
        # A backward pass repeats a frozen weight's product once, and every other product twice.
        total += 2 * (fixed * (1 + backward) + (attention + len(depths) * trained * backward) * (1 + 2 * backward))
    return total
