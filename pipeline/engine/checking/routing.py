"""Holding a mixture's choice of experts still while two computations are compared.

Rounding can flip a router's near tie, which moves a result as much as a fault would. So the stock pass's choices are
recorded where a model makes them, in `topk`, and later passes are given the same.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pipeline.patching import replaced

TOPK = torch.topk


@contextmanager
def choosing(choose: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
    """`choose` takes scores [N, E] and the indices [N, k] that `topk` found, and gives the indices to use."""

    def topk(input: Tensor, k: int, dim: int = -1, **options: Any) -> Any:
        found = TOPK(input, k, dim, **options)
        if dim not in (-1, input.ndim - 1) or not found.indices.numel():
            return found
        scores = input.detach().reshape(-1, input.shape[-1]).float().nan_to_num(0, 0, 0)
        indices = choose(scores, found.indices.reshape(-1, k)).view(found.indices.shape)
        return torch.return_types.topk((input.gather(-1, indices), indices))

    with replaced(torch, "topk", topk), replaced(Tensor, "topk", topk):
        yield


class Routing:
    def __init__(self) -> None:
        self.calls: list[tuple[Tensor, Tensor]] = []

    def recording(self) -> Any:
        def record(scores: Tensor, indices: Tensor) -> Tensor:
            self.calls.append((scores.clone(), indices.clone()))
            return indices

        return choosing(record)

    def repeating(self) -> Any:
        """For a pass over the same rows in the same layout, whatever its scores are."""
        choices = (indices for _, indices in self.calls)

        def repeat(_: Tensor, found: Tensor) -> Tensor:
            recorded = next(choices, found)
            return recorded if recorded.shape == found.shape else found

        return choosing(repeat)

    def matching(self) -> Any:
        """For a pass in any layout. A token is known by its scores, which rounding hardly moves."""
        alike = defaultdict(list)
        for scores, indices in self.calls:
            alike[scores.shape[1], indices.shape[1]].append((scores, indices))
        tables = {sizes: [torch.cat(parts) for parts in zip(*calls, strict=True)] for sizes, calls in alike.items()}

        def nearest(scores: Tensor, found: Tensor) -> Tensor:
            if not (table := tables.get((scores.shape[1], found.shape[1]))):
                return found
            return table[1][torch.cdist(scores, table[0], compute_mode="donot_use_mm_for_euclid_dist").argmin(1)]

        return choosing(nearest)
