"""A model in fp32 whose large weights stay on disk. Each is read when it is used, and dropped afterwards."""

import copy
import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline import internals
from pipeline.engine import structure
from pipeline.engine.adapters import experts
from pipeline.engine.files.architecture import CLASSIFIER, empty_model, model_class, needed_attention
from pipeline.engine.files.source import ModelSource
from pipeline.engine.files.weights import OUR_HEADS
from pipeline.errors import UserError
from pipeline.exporting.conversions import conversions
from pipeline.exporting.dequantizing import plain_tensors, roundings

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def stand_in(weight: Tensor) -> Tensor:
    """It has the weight's shape, and takes no memory."""
    return torch.ones(()).expand(weight.shape)


def skeleton(source: ModelSource, auto_class: str) -> Any:
    config = copy.deepcopy(source.config)
    vars(config).pop("quantization_config", None)
    if auto_class == CLASSIFIER:
        config.num_labels = 1
    model = empty_model(source, auto_class, config, dtype=torch.float32, attn_implementation=needed_attention(source))
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(stand_in(weight), requires_grad=False))
    return model.eval()


class Announcing(dict[str, Any]):
    """A module's table of parameters, which says when one is asked for.

    A hook on the module would not do, since some code reads a layer's weight without calling the layer.
    """

    def __init__(self, parameters: dict[str, Any], announce: Callable[[Tensor], None]) -> None:
        super().__init__(parameters)
        self.announce = announce

    def __getitem__(self, name: str) -> Any:
        self.announce(weight := super().__getitem__(name))
        return weight


class LazyModel:
    """The base of a source, rounded as it was in training."""

    def __init__(self, source: ModelSource, device: torch.device) -> None:
        """`device` is where weights are rounded."""
        self.source, self.auto_class = source, model_class(source, source.is_classifier)
        self.model = skeleton(source, self.auto_class)
        self.stored = plain_tensors(source)
        self.conversions = conversions(self.model, self.stored)
        self.conversion_of = {name: conversion for conversion in self.conversions for name in conversion.weights}
        self.roundings = roundings(source, self.auto_class, device)
        # Stacks are by far the largest weights, and are used an expert at a time, so they need not be widened whole.
        stacks = structure.expert_stacks(self.model)
        self.stacks = {name for name, stack in stacks.items() if experts.is_groupable(stack.module)}
        # An adapter's wrappers change the names of modules, but not the modules themselves.
        owners = {name: name.rpartition(".") for name in self.model.state_dict()}
        self.places = {name: (self.model.get_submodule(owner), part) for name, (owner, _, part) in owners.items()}
        self.tie()
        self.readers: dict[Tensor, Callable[[], Tensor]] = {}  # of the weights that are not in memory
        self.scopes: list[dict[Tensor, Callable[[], Tensor]]] = []
        for name, conversion in self.conversion_of.items():
            if conversion.shapes[name] != self.weight(name).shape:
                raise UserError(f"{source.base.name} does not load: its {name} has another shape than its config says.")
            self.readers[self.weight(name)] = partial(self.read, name)
        missing = (name for name in self.places if self.weight(name) not in self.readers)
        ignored = (*OUR_HEADS, *(internals.optional_weights(self.model) or ()))
        if lacking := next((name for name in missing if not name.startswith(ignored)), None):
            raise UserError(f"{source.base.name} lacks weights, such as {lacking}. Give a whole checkpoint.")
        for weight in list(self.readers):
            if weight.ndim < 2 or not isinstance(weight, nn.Parameter):
                self.keep(weight)

    def close(self) -> None:
        """Frees the adapter and the small weights now. The model is in reference cycles, and may linger."""
        for weight in self.model.parameters():
            weight.data = torch.empty(0)

    def weight(self, name: str) -> Tensor:
        weight: Tensor = getattr(*self.places[name])
        return weight

    def read(self, name: str) -> Tensor:
        conversion = self.conversion_of[name]
        as_stored = name in self.stacks or not all(each.dtype.is_floating_point for each in conversion.stored.values())
        weight = conversion.read(None if as_stored else torch.float32)[name]
        return self.roundings[name](weight) if name in self.roundings else weight

    def tie(self) -> None:
        """As in transformers, two weights that the config ties stay apart if the files hold two different ones."""
        for name, other in self.model.all_tied_weights_keys.items():
            if name in self.places and other in self.places:
                stored = [self.conversion_of[each].read(None)[each] for each in {name, other} & {*self.conversion_of}]
                if len(stored) < 2 or torch.equal(*stored):
                    setattr(*self.places[name], self.weight(other))

    def keep(self, weight: Tensor) -> None:
        """From now on the weight is in memory."""
        if weight in self.readers:
            weight.data = self.readers.pop(weight)().clone()

    def fetch(self, weight: Tensor) -> None:
        """It is in memory until the innermost `scope` ends."""
        if self.scopes and weight in self.readers:
            self.scopes[-1][weight] = reader = self.readers.pop(weight)
            weight.data = reader()

    @contextmanager
    def scope(self) -> Iterator[dict[Tensor, Callable[[], Tensor]]]:
        """Yields the weights that are fetched in it, with what will read each again."""
        fetched: dict[Tensor, Callable[[], Tensor]] = {}
        self.scopes.append(fetched)
        try:
            yield fetched
        finally:
            self.readers |= self.scopes.pop()
            for weight in fetched:
                weight.data = stand_in(weight)
            if fetched and GLIBC:  # it would keep the freed pages, and memory would grow with every layer
                GLIBC.malloc_trim(0)

    def make_callable(self) -> None:
        """Each module's call is a scope, in which the weights that it asks for are fetched."""

        def scoped(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
            with self.scope():
                return forward(*inputs, **options)

        for module in self.model.modules():
            internals.wrap_parameter_table(module, partial(Announcing, announce=self.fetch))
            module.forward = partial(scoped, module.forward)
