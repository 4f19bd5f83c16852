"""An adapter merged into its base, one weight at a time, under the base's own names and in its own shards."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from safetensors.torch import save_file
from torch import Tensor

from pipeline import internals
from pipeline.console import progress
from pipeline.engine import structure
from pipeline.engine.adapters import token_rows
from pipeline.engine.adapters.switching import attach_for_merging
from pipeline.engine.files.adapter_files import SCORE, read_adapter
from pipeline.engine.files.architecture import CLASSIFIER, empty_model
from pipeline.engine.files.tensor_files import CHUNK, ShardWriter, TensorSpec, read_safetensor
from pipeline.errors import UserError
from pipeline.exporting.lazy_model import LazyModel


def attach(lazy: LazyModel, scratch: Path) -> None:
    """Puts the source's adapter, if it has one, on the model. `scratch` is for weights that PEFT rewrites."""
    source, model = lazy.source, lazy.model
    if not source.has_adapter:
        return
    adapter, score = read_adapter(source)
    if adapter.config.layer_replication:
        raise UserError(f"{source.name} repeats layers of its base. Merge it with PEFT's merge_and_unload.")
    ends = {*structure.embeddings(model), structure.head_name(model)} - {None}
    if not adapter.is_ordinary and any(name.startswith(f"{end}.") for name in adapter.weights for end in ends):
        for end in ends:  # PEFT may copy them, or overwrite them from the adapter's file
            lazy.keep(model.get_submodule(end).weight)

    @contextmanager
    def read_and_set_aside(layer: Any) -> Iterator[None]:
        with lazy.scope() as fetched:
            for weight in layer.parameters():
                lazy.fetch(weight)
            yield
            for weight in fetched:
                save_file({"weight": weight.data.contiguous()}, path := scratch / uuid4().hex)
                fetched[weight] = partial(read_safetensor, path, "weight", weight.dtype)

    with internals.around_adapting(read_and_set_aside) if adapter.rewrites_base else nullcontext():
        attach_for_merging(model, adapter, source.name)
    if score is not None and lazy.auto_class == CLASSIFIER:
        lazy.keep(lazy.weight(SCORE))
        lazy.weight(SCORE).data = score.float()


@dataclass
class Rounding:
    """How much of an adapter's update is left once the merged weights are rounded.

    An update under half a step of the dtype vanishes without moving the logits much, so they alone would not show it.
    """

    dtype: torch.dtype
    along: float = 0  # the product of the rounded update with the exact one
    whole: float = 0  # that of the exact one with itself

    def add(self, before: Tensor, after: Tensor) -> None:
        if self.dtype != torch.float32:
            for old, new in zip(before.reshape(-1).split(CHUNK), after.reshape(-1).split(CHUNK), strict=True):
                update = new - old
                self.along += float(update @ (new.to(self.dtype).float() - old.to(self.dtype).float()))
                self.whole += float(update @ update)

    @property
    def kept(self) -> float:
        return self.along / self.whole if self.whole else 1.0


class MergedWeights:
    """For a model that its adapter is attached to."""

    def __init__(self, lazy: LazyModel, dtype: torch.dtype) -> None:
        self.lazy, self.dtype, self.rounding = lazy, dtype, Rounding(dtype)
        self.layers: dict[Tensor, Any] = {}  # PEFT's, by the weight that each changes
        self.copies: dict[Tensor, Tensor] = {}  # weights that the adapter holds whole
        for module in lazy.model.modules():
            if isinstance(module, ModulesToSaveWrapper):
                (trained,) = module.modules_to_save.values()
                originals = module.original_module.state_dict(keep_vars=True)
                self.copies |= {originals[name]: copy for name, copy in trained.state_dict(keep_vars=True).items()}
            elif isinstance(module, BaseTunerLayer):
                self.layers[getattr(module.get_base_layer(), getattr(module, "parameter_name", "weight"))] = module

    def merged(self, name: str) -> Tensor:
        weight = self.lazy.weight(name)
        if weight in self.copies:
            return self.copies[weight].data
        with self.lazy.scope():
            self.lazy.fetch(weight)
            layer, before = self.layers.get(weight), weight.data
            if isinstance(layer, TrainableTokensLayer):  # PEFT would copy the whole matrix
                tokens, rows = token_rows.active_rows(layer)
                return before if rows is None else before.index_put_((torch.tensor(tokens),), rows)
            if isinstance(layer, ParamWrapper) and layer.num_experts > 1:
                return self.merged_stack(before, layer)
            if layer is not None and not layer.merged:
                weight.data = before.to(torch.float32, copy=True)
                layer.merge()
                self.rounding.add(before.float(), weight.data)
            return weight.data

    def merged_stack(self, stack: Tensor, layer: Any) -> Tensor:
        """An expert at a time. PEFT holds all experts' A as [experts * rank, I], and their B as [O, rank * experts]."""
        (adapter,) = layer.active_adapters
        down = layer.lora_A[adapter].weight.unflatten(0, (len(stack), -1))
        up = layer.lora_B[adapter].weight.unflatten(1, (-1, len(stack)))
        is_transposed = getattr(layer.get_base_layer(), "is_transposed", False)
        result = stack if stack.dtype == self.dtype else torch.empty(stack.shape, dtype=self.dtype)
        for expert, weight in enumerate(stack):
            update = up[..., expert] @ down[expert] * layer.scaling[adapter]
            after = weight + (update.T if is_transposed else update)
            self.rounding.add(weight.float(), after)
            result[expert] = after
        return result

    def is_changed(self, name: str) -> bool:
        """A weight that is in memory may have been, as a bias is."""
        weight = self.lazy.weight(name)
        adapted = weight in self.layers or weight in self.copies
        return adapted or name in self.lazy.roundings or weight not in self.lazy.readers

    def new_weights(self) -> list[str]:
        """Those that the base's files lack: a score head, or an output head that the adapter has untied."""
        lazy = self.lazy
        stored = {lazy.weight(name) for name in lazy.conversion_of}
        names = SCORE, *lazy.model.all_tied_weights_keys
        return [name for name in names if name in lazy.places and lazy.weight(name) not in stored]

    def unused_tensors(self) -> list[str]:
        """Servers may read what transformers does not, such as layers that predict further tokens."""
        lazy = self.lazy
        used = {name for conversion in lazy.conversions for name in conversion.stored}
        head = structure.head_name(empty_model(lazy.source)) if lazy.auto_class == CLASSIFIER else None
        return [name for name in lazy.stored if name not in used and str(head) not in name.split(".")]

    def stored_name(self, name: str) -> str:
        if name == SCORE:
            return name
        (renamed,) = internals.revert_weight_conversion(self.lazy.model, {name: torch.empty(0)})
        return str(renamed)

    def specs(self) -> dict[str, TensorSpec]:
        lazy = self.lazy
        # Some small weights, such as a router's bias, are published in fp32 since 16 bits would change the model.
        is_mixed = any(tensor.dtype in (torch.bfloat16, torch.float16) for tensor in lazy.stored.values())
        delicate = tuple(internals.always_in_fp32(lazy.model) or ())

        def spec(name: str) -> TensorSpec:
            stored = lazy.stored[name]
            is_delicate = (is_mixed and len(stored.shape) < 2) or any(part in name for part in delicate)
            stays = is_delicate and stored.dtype == torch.float32
            dtype = self.dtype if stored.dtype.is_floating_point and not stays else stored.dtype
            return TensorSpec(stored.shard, stored.shape, dtype)

        names = [*(name for conversion in lazy.conversions for name in conversion.stored), *self.unused_tensors()]
        last = max(lazy.stored[name].shard for name in names)
        return {name: spec(name) for name in names} | {
            self.stored_name(name): TensorSpec(last, tuple(lazy.weight(name).shape), self.dtype)
            for name in self.new_weights()
        }

    def parts(self) -> Iterator[Any]:
        """Functions that each give a few tensors. Biases come last, since merging a layer may change its bias."""
        lazy = self.lazy

        def converted(conversion: Any) -> dict[str, Tensor]:
            if not any(map(self.is_changed, conversion.weights)):
                return {name: stored.load() for name, stored in conversion.stored.items()}
            tensors: dict[str, Tensor] = conversion.reverse({name: self.merged(name) for name in conversion.weights})
            return tensors

        for name in self.new_weights():
            yield lambda name=name: {self.stored_name(name): self.merged(name)}
        for conversion in sorted(lazy.conversions, key=lambda each: min(map(len, each.shapes.values())) < 2):
            yield partial(converted, conversion)
        for name in self.unused_tensors():
            yield lambda name=name: {name: lazy.stored[name].load()}

    @torch.no_grad()
    def write(self, folder: Path) -> None:
        writer, parts = ShardWriter(folder, self.specs()), list(self.parts())
        with progress("merging", len(parts)) as advance:
            for part in parts:
                tensors = part()
                while tensors:  # so that no name holds on to one while the next part is made
                    writer.write(*tensors.popitem())
                advance()
