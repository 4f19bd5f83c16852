"""One optimiser update, whose result depends neither on the token budget nor on the number of processes."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from pipeline.console import say
from pipeline.engine.adapters import ROWS
from pipeline.engine.layouts import Tokens
from pipeline.engine.loading import unsharded
from pipeline.engine.model import Model
from pipeline.engine.weights import local
from pipeline.errors import UserError
from pipeline.settings.training import TrainingSettings

T = TypeVar("T")
# Named values, [units] each. A step reports each one's mean over all its units, and minimises that of "loss".
Terms = dict[str, Tensor]


class Objective(NamedTuple):
    items: Sequence[Any]
    sequences: Callable[[Any], Sequence[Tokens]]
    terms: Callable[[list[Any]], Terms]  # makes one pass of the network over some of the items
    minimised: str = "loss"  # another term joins the summed loss, and adds nothing to its count of units


PATIENCE = 3  # updates in a row that may be dropped as non-finite
BUCKET = 1 << 24  # gradient elements in one all-reduce
FP16_SCALE, FP16_GROWTH = 64.0, 200  # the loss is a sum, so it needs far less scaling than a mean


def placed_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """A copy; of this process's part alone, if the parameter is sharded."""
    if isinstance(parameter, DTensor) and tensor.shape == parameter.shape:
        tensor = distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return tensor.clone()


def build_optimizer(parameters: dict[str, Tensor], settings: TrainingSettings) -> Any:
    kinds = defaultdict(list)
    for name, each in parameters.items():  # norms and biases are not decayed, and no kernel mixes sharded with whole
        kinds[each.ndim > 1, name.endswith(ROWS), isinstance(each, DTensor)].append(each)
    groups = [
        {"params": own, "weight_decay": settings.weight_decay * matrix, "rows": rows}
        for (matrix, rows, _), own in kinds.items()
    ]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, fused=True)
    if any(sharded for *_, sharded in kinds):
        raise UserError("The 8-bit optimiser cannot hold sharded weights. Use --optimizer adamw.")
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(groups)


class Optimizer:
    def __init__(self, network: Model, settings: TrainingSettings, peak_rate: float, row_rate: float = 0) -> None:
        self.row_rate = max(row_rate, peak_rate)  # for embedding rows that an adapter replaces
        self.network, self.peak_rate, self.max_norm = network, peak_rate, settings.max_grad_norm
        self.world = network.backbone.world
        self.parameters = network.parameters()
        self.optimizer = build_optimizer(self.parameters, settings)
        self.scale = FP16_SCALE if self.world.dtype == torch.float16 else 1.0
        self.updates = self.dropped = 0

    @property
    def size(self) -> int:
        """Bytes of trained weights on this process."""
        return sum(local(parameter).nbytes for parameter in self.parameters.values())

    def set_rate(self, share: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = (self.row_rate if group["rows"] else self.peak_rate) * share

    def update(
        self,
        items: Sequence[T],
        sequences: Callable[[T], Sequence[Tokens]],
        terms: Callable[[list[T]], Terms],
        *more: Objective,
    ) -> dict[str, float]:
        """Every process gives all of the step's items."""
        mine = [
            own._replace(items=[own.items[i] for i in self.world.share(self.network.costs(own.items, own.sequences))])
            for own in (Objective(items, sequences, terms), *more)
        ]
        while True:
            tallies = self.world.gather(self.network.backbone.retrying(lambda: self.backward(mine)))
            totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
            for tally in tallies:
                for name, pair in tally.items():
                    totals[name] += torch.tensor(pair, dtype=torch.float64)
            means = {name: float(total / count) for name, (total, count) in totals.items() if count}
            norm = self.combine(float(totals["loss"][1]) * self.scale)
            overflow = self.world.dtype == torch.float16 and math.isfinite(means["loss"]) and not math.isfinite(norm)
            if not overflow or self.scale < 2**-16:
                break
            self.scale /= 2
        if math.isfinite(means["loss"]) and math.isfinite(norm):
            self.optimizer.step()
            self.updates, self.dropped = self.updates + 1, 0
            if self.world.dtype == torch.float16 and self.updates % FP16_GROWTH == 0:
                self.scale *= 2
        else:
            self.drop("the loss or its gradient is not finite", "Lower --learning-rate, or use bf16 or fp32")
        self.optimizer.zero_grad()
        return means | {"grad_norm": norm}

    def drop(self, cause: str, remedy: str) -> None:
        self.dropped += 1
        if self.dropped >= PATIENCE:
            raise UserError(f"Stopped after {PATIENCE} updates in a row were left out: {cause}. {remedy}.")
        say(f"An update is left out: {cause}.")

    def backward(self, objectives: Sequence[Objective]) -> dict[str, tuple[float, int]]:
        """Accumulate the gradient of the summed loss. Returns each term's sum and count."""
        self.optimizer.zero_grad()
        seen = defaultdict(list)
        for items, sequences, terms, minimised in objectives:
            for batch in self.network.passes(items, sequences):
                values = terms(batch)
                (values[minimised].sum() * self.scale).backward()
                for name, value in values.items():
                    seen[name].append(value.detach())
        return {
            name: (sum(float(each.double().sum()) for each in own), sum(map(len, own))) for name, own in seen.items()
        }

    @torch.no_grad()
    def combine(self, divisor: float) -> float:
        """Sum the gradients over processes, divide, and clip. Returns the norm before clipping."""
        whole: list[Tensor] = []
        sharded: list[Tensor] = []
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            (sharded if isinstance(parameter, DTensor) else whole).append(local(parameter.grad))
        bucket: list[Tensor] = []
        pieces = [piece for each in whole for piece in each.view(-1).split(BUCKET)] if self.world.size > 1 else []
        for gradient in pieces:
            bucket.append(gradient)
            if gradient is pieces[-1] or sum(each.numel() for each in bucket) >= BUCKET:
                total = self.world.sum(torch.cat(bucket))
                for each, part in zip(bucket, total.split([each.numel() for each in bucket]), strict=True):
                    each.copy_(part)
                bucket = []
        for gradient in sharded:
            gradient.mul_(self.world.size)  # FSDP has averaged these already
        squares = torch.nn.utils.get_total_norm(whole).double() ** 2
        if sharded:
            squares += self.world.sum(torch.nn.utils.get_total_norm(sharded).double() ** 2)
        norm = math.sqrt(squares) / divisor
        torch._foreach_mul_(whole + sharded, min(1, self.max_norm / (norm + 1e-6)) / divisor)
        return norm

    def weights(self) -> dict[str, Tensor]:
        """A copy on the main process's CPU. Every process must ask together."""
        return {name: unsharded(each, self.world.is_main).clone() for name, each in self.parameters.items()}

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Every process takes the main one's `weights`."""
        for name, parameter in self.parameters.items():
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=self.world.device)
            if self.world.is_main:
                whole.copy_(weights[name])
            parameter.copy_(placed_like(parameter, self.world.from_main(whole)))

    def state(self) -> dict[str, Any]:
        """Whole tensors, which any number of processes can resume from. Only the main process keeps them."""

        def kept(value: Any) -> Any:
            return unsharded(value, self.world.is_main) if isinstance(value, Tensor) else value

        saved = self.optimizer.state_dict()["state"]
        return {
            "weights": {name: kept(parameter) for name, parameter in self.parameters.items()},
            "moments": {
                name: {k: kept(v) for k, v in saved[i].items()} for i, name in enumerate(self.order()) if i in saved
            },
            "counts": [self.scale, self.updates, self.dropped],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.load_weights(state["weights"])
        self.scale, self.updates, self.dropped = state["counts"]
        moments = {
            index: {
                key: placed_like(self.parameters[name], value) if isinstance(value, Tensor) else value
                for key, value in state["moments"][name].items()
            }
            for index, name in enumerate(self.order())
            if name in state["moments"]
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def order(self) -> list[str]:
        """The parameters' names, as the optimiser numbers them."""
        names = {parameter: name for name, parameter in self.parameters.items()}
        return [names[parameter] for group in self.optimizer.param_groups for parameter in group["params"]]
