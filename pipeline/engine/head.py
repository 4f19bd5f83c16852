"""Log-probabilities from hidden states, without ever holding tokens x vocabulary logits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint

from pipeline.engine import cpu_tuning, kernels

CHUNK = {"cpu": 1 << 23, "cuda": 1 << 27}  # logits held at once
STREAMED = 1 << 21  # the same, where the vocabulary is what is cut


class Head:
    """A model's output layer, with the bias, scale and soft cap that its forward pass applies."""

    def __init__(self, model: Any, full: bool) -> None:
        config = model.config.get_text_config()
        self.layer = model.get_output_embeddings()
        self.width: int = self.layer.weight.shape[1]
        self.scale: float = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        if getattr(config, "scale_decoder_outputs", False):  # the first T5
            self.scale = self.width**-0.5
        self.softcap: float | None = getattr(config, "final_logit_softcapping", None)
        self.exact = True
        weight = self.layer.weight  # a frozen reference must round as its fully trained policy does
        self.streams = weight.dtype == torch.float32 and not full and not self.softcap
        self.picked = kernels.fused_logprobs if fusing_works(self.layer.weight) else picked

    def replace(self, logits: Tensor, row_logits: Tensor, tokens: Sequence[int]) -> Tensor:
        """Overwrites the columns of `tokens` in logits [..., V] from row_logits [..., len(tokens)]."""
        if tokens:
            columns = kernels.to_device(tokens, logits.device)
            bias = 0 if self.layer.bias is None else self.layer.bias[columns]
            logits[..., columns] = (row_logits + bias).to(logits.dtype)
        return logits

    def __call__(self, hidden: Tensor, row_logits: Tensor | None = None, tokens: Sequence[int] = ()) -> Tensor:
        """[N, H] to logits [N, V], in which the columns of `tokens` come from `row_logits`."""
        weight, bias = self.layer.weight, self.layer.bias
        logits = cpu_tuning.product(hidden, weight) if bias is None else linear(hidden, weight, bias)
        if row_logits is not None:
            logits = self.replace(logits, row_logits, tokens)
        if self.scale != 1:
            logits = logits.float() * self.scale
        return torch.tanh(logits.float() / self.softcap) * self.softcap if self.softcap else logits

    def logprobs(
        self, hidden: Tensor, row_logits: Tensor, tokens: Sequence[int], targets: Tensor, temperature: float
    ) -> Tensor:
        """log p(targets [N] | hidden [N, H]), as fp32 [N]."""
        if self.streams and hidden.is_cpu:
            return self.streamed(hidden, row_logits, tokens, targets, self.scale / temperature)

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

    def streamed(
        self, hidden: Tensor, row_logits: Tensor, tokens: Sequence[int], targets: Tensor, scale: float
    ) -> Tensor:
        """All rows meet one slice of the vocabulary at a time, so products are large and logits stay in the cache."""
        weight, queries = self.layer.weight, hidden * scale
        bias = weight.new_zeros(len(weight)) if self.layer.bias is None else self.layer.bias * scale
        replaced = row_logits * scale + bias[list(tokens)]
        chosen = (queries * weight[targets]).sum(1) + bias[targets]
        matches = targets[:, None] == targets.new_tensor(tokens)
        chosen = torch.where(matches.any(1), (replaced * matches).sum(1), chosen)
        bias[list(tokens)] = -torch.inf
        # The gradient of a log-sum-exp is the mean of the head's rows under the softmax, which is summed on the way.
        with torch.no_grad():
            top, total = torch.full((len(hidden), 1), -1e30), torch.zeros(len(hidden), 1)
            slope, size = torch.zeros_like(hidden), max(64, STREAMED // len(hidden))
            for rows, own in zip(weight.split(size), bias.split(size), strict=True):
                logits = (queries @ rows.T).add_(own)
                earlier, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
                kept, odds = (earlier - top).exp_(), logits.sub_(top).exp_()
                total.mul_(kept).add_(odds.sum(1, keepdim=True))
                if hidden.requires_grad:
                    slope.mul_(kept).addmm_(odds, rows)
        rest = top + total.log() + ((queries - queries.detach()) * slope / total).sum(1, keepdim=True)
        return chosen - torch.cat([rest, replaced], 1).logsumexp(1)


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
