"""FSDP2 over a model's layers, and keeping the processes in step while they make unequal numbers of passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pipeline.distributed.world import World
from pipeline.patching import replaced


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. Every process must ask for a sharded one together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@contextmanager
def placeholders(model: nn.Module) -> Iterator[None]:
    """Stands ordinary tensors of the same shapes in for sharded weights, for code that cannot handle those."""
    with ExitStack() as changes:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if isinstance(weight, DTensor):
                    is_matrix = isinstance(module, nn.Linear) and name == "weight"  # which may be packed in 4 bits
                    shape: Any = (module.out_features, module.in_features) if is_matrix else weight.shape
                    ones = torch.ones((), dtype=weight.dtype, device=weight.device).expand(shape)
                    changes.enter_context(replaced(module, name, nn.Parameter(ones, requires_grad=False)))
        yield


class Collective:
    """FSDP's all-gather or reduce-scatter, made only if `permitted` says so."""

    def __init__(self, function: Callable[..., Any], permitted: Callable[[], bool]) -> None:
        self.function, self.permitted = function, permitted

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if self.permitted():
            return self.function(output_tensor, input_tensor, **options)
        output_tensor.zero_()
        return None


def library_collective(*names: str) -> Callable[..., Any]:
    """The first of these that this version of torch has."""
    return next(getattr(torch.distributed, name) for name in names if hasattr(torch.distributed, name))


class Sharding:
    """A pass over sharded layers is a fixed series of collectives, all of which every process must join.

    A process with no work left makes idle passes until all are done. One that runs out of memory in the middle of a
    pass makes an idle pass too, in which it leaves out the collectives that it had joined already.
    """

    def __init__(self, world: World, stored: torch.dtype, computed: torch.dtype) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy

        self.world = world
        self.mesh = init_device_mesh(world.device.type, (world.size,))
        # Autocast alone would keep its 16-bit copy of every gathered layer, which is the whole model on each device.
        self.policy = MixedPrecisionPolicy(computed, stored) if stored != computed else MixedPrecisionPolicy()
        self.layers: list[Any] = []
        self.root: Any = None
        self.idling = self.started = False
        self.joined = self.skipping = 0  # collectives of the current pass

    def add_layer(self, layer: Any) -> None:
        from torch.distributed.fsdp import fully_shard

        fully_shard(layer, mesh=self.mesh, reshard_after_forward=True, mp_policy=self.policy)
        gather = library_collective("all_gather_single", "all_gather_into_tensor")
        scatter = library_collective("reduce_scatter_single", "reduce_scatter_tensor")
        layer.set_custom_all_gather(Collective(gather, self.join))
        layer.set_custom_reduce_scatter(Collective(scatter, self.join))
        # FSDP's own prefetching depends on earlier passes. The first layer names itself, and so prefetches nothing.
        layer.set_modules_to_backward_prefetch(self.layers[-1:] or [layer])
        if not self.layers:
            layer.register_forward_pre_hook(self.announce, prepend=True)
        self.layers.append(layer)

    def add_root(self, root: nn.Module) -> None:
        """The weights outside the layers stay whole, since the embeddings and the head are read outside the root."""
        from torch.distributed.fsdp import fully_shard

        outside = {weight for weight in root.parameters() if not isinstance(weight, DTensor)}
        fully_shard(root, mesh=self.mesh, ignored_params=outside)
        self.root = root

    def announce(self, *_: Any) -> None:
        if not self.idling:
            self.started, self.joined = True, 0
            self.world.any(True)

    def join(self) -> bool:
        if self.skipping:
            self.skipping -= 1
            return False
        self.joined += 1
        return True

    @property
    def recovers(self) -> bool:
        """torch 2.11 cannot abandon a pass."""
        return hasattr(self.root, "reset_iter_state")

    def abandon_pass(self) -> None:
        if self.recovers:
            self.root.reset_iter_state()

    def finish(self, idle_pass: Callable[[], object], failed: bool) -> None:
        """Called when this process has made its passes, or has failed in one. Returns when all processes have."""
        self.idling = True
        if failed and self.started:
            self.abandon_pass()
            self.skipping = self.joined
            idle_pass()
        while self.world.any(False):
            idle_pass()
        self.idling = False
