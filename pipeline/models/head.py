"""Log-probabilities from hidden states, without ever holding tokens x vocabulary logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint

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

    def replace(self, logits: Tensor, row_logits: Tensor, tokens: Sequence[int]) -> Tensor:
        if tokens:
            bias = 0 if self.layer.bias is None else self.layer.bias[list(tokens)]
            logits[..., list(tokens)] = (row_logits + bias).to(logits.dtype)
        return logits

    def __call__(self, hidden: Tensor, row_logits: Tensor | None = None, tokens: Sequence[int] = ()) -> Tensor:
        """[N, H] to fp32 logits [N, V], in which the columns of `tokens` come from `row_logits`."""
        logits = linear(hidden, self.layer.weight, self.layer.bias).float()
        if row_logits is not None:
            logits = self.replace(logits, row_logits, tokens)
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def logprobs(
        self, hidden: Tensor, row_logits: Tensor, tokens: Sequence[int], targets: Tensor, temperature: float
    ) -> Tensor:
        """log p(targets [N] | hidden [N, H]), as fp32 [N]."""

        def direct(hidden: Tensor, row_logits: Tensor, targets: Tensor) -> Tensor:
            return picked(self(hidden, row_logits, tokens), targets, temperature)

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
    return -cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")
