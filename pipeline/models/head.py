"""Log-probabilities from hidden states, without ever holding tokens x vocabulary logits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint

from pipeline.models import kernels

CHUNK = {"cpu": 1 << 23, "cuda": 1 << 27}  # logits held at once


class Head:
    """A model's output layer, with the bias, scale and soft cap that its forward pass applies."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.layer = model.get_output_embeddings()
        self.width: int = self.layer.weight.shape[1]
        self.scale: float = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.softcap: float | None = getattr(config, "final_logit_softcapping", None)
        self.exact = True
        self.picked = kernels.fused_logprobs if fusing_works(self.layer.weight) else picked

    def replace(self, logits: Tensor, row_logits: Tensor, tokens: Sequence[int]) -> Tensor:
        if tokens:
            columns = kernels.to_device(tokens, logits.device)
            bias = 0 if self.layer.bias is None else self.layer.bias[columns]
            logits[..., columns] = (row_logits + bias).to(logits.dtype)
        return logits

    def __call__(self, hidden: Tensor, row_logits: Tensor | None = None, tokens: Sequence[int] = ()) -> Tensor:
        """[N, H] to logits [N, V], in which the columns of `tokens` come from `row_logits`."""
        logits = linear(hidden, self.layer.weight, self.layer.bias)
        if row_logits is not None:
            logits = self.replace(logits, row_logits, tokens)
        if self.scale != 1:
            logits = logits.float() * self.scale
        return torch.tanh(logits.float() / self.softcap) * self.softcap if self.softcap else logits

    def logprobs(
        self, hidden: Tensor, row_logits: Tensor, tokens: Sequence[int], targets: Tensor, temperature: float
    ) -> Tensor:
        """log p(targets [N] | hidden [N, H]), as fp32 [N]."""

        def direct(hidden: Tensor, row_logits: Tensor, targets: Tensor) -> Tensor:
            return self.picked(self(hidden, row_logits, tokens), targets, temperature)

        def linearised(hidden: Tensor, row_logits: Tensor, targets: Tensor) -> Tensor:
            # Each result depends on its own token's state alone, so its gradient can be taken while the logits
            # exist. The backward pass then only scales it, and the product with the head is not repeated.
            inputs = [hidden, row_logits] if tokens else [hidden]
            leaves = [each.detach().requires_grad_() for each in inputs]
            result = direct(leaves[0], leaves[-1], targets)
            slopes = torch.autograd.grad(result.sum(), leaves)
            zero = sum(((each - each.detach()) * slope).sum(1) for each, slope in zip(inputs, slopes, strict=True))
            return result.detach() + zero

        def recomputed(*chunk: Tensor) -> Tensor:
            result: Tensor = checkpoint(direct, *chunk, use_reentrant=False, preserve_rng_state=False)
            return result

        method: Any = recomputed if self.layer.weight.requires_grad else linearised
        size = max(64, CHUNK[hidden.device.type] // len(self.layer.weight))
        chunks = zip(hidden.split(size), row_logits.split(size), targets.split(size), strict=True)
        return torch.cat([(method if torch.is_grad_enabled() else direct)(*chunk) for chunk in chunks])


def picked(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """logits [N, V] and targets [N] to log-probabilities [N]."""
    logits = logits.float()
    return -cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")


def fusing_works(weight: Tensor) -> bool:
    if not kernels.fusable(weight.device):
        return False
    targets = kernels.to_device([0, len(weight) - 1], weight.device)
    fused, portable = (partial(each, targets=targets, temperature=0.7) for each in (kernels.fused_logprobs, picked))
    return kernels.passes_probe("log-probability kernel", fused, portable, [(2, len(weight))], weight)
