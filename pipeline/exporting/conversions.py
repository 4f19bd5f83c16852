"""Which tensors on disk make which weights of a model, by the rules that transformers loads with.

Most are only named differently. A mixture's experts lie apart on disk, and are stacked and fused in the model.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import WeightConverter

from pipeline import internals
from pipeline.engine.files.tensor_files import StoredTensor


@dataclass(eq=False)
class Conversion:
    """Tensors on disk that are loaded together."""

    model: Any
    converter: Any  # transformers' WeightConverter, or None for one tensor that is only renamed
    target: str  # the first of the weights that it makes
    stored: dict[str, StoredTensor] = field(default_factory=dict)
    inputs: dict[str, tuple[str, str]] = field(default_factory=dict)  # each one's name and pattern in the converter
    weights: dict[str, str] = field(default_factory=dict)  # by each name in the model, the one in the converter
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by each name in the model

    def convert(self, readers: Mapping[str, Any]) -> dict[str, Tensor]:
        if self.converter is None:
            (reader,) = readers.values()
            return {self.target: reader()}
        converter = deepcopy(self.converter)
        for name, reader in readers.items():
            converter.add_tensor(self.target, name, self.inputs[name][1], reader)
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def read(self, dtype: torch.dtype | None) -> dict[str, Tensor]:
        """The model's weights. With no dtype they are as they are stored."""
        made = self.convert({name: partial(each.read, dtype or each.dtype) for name, each in self.stored.items()})
        return {name: made[converted] for name, converted in self.weights.items()}

    def reverse(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the model's weights to the tensors on disk."""
        if self.converter is None:
            return dict(zip(self.stored, weights.values(), strict=True))
        named = {self.weights[name]: weight for name, weight in weights.items()}
        made = internals.revert_one_conversion(self.model, self.converter, named)
        return {name: made[converted] for name, (converted, _) in self.inputs.items()}


def settled(converter: Any, is_as_in_model: bool) -> Any:
    """A rule that transposes only where the shape asks for it has no reverse. This one always does, or never."""
    step, *others = converter.operations
    if others or not (isinstance(step, internals.Transpose) and step.check_dims):
        return converter
    if is_as_in_model:
        return None
    converter = deepcopy(converter)
    converter.operations[0].check_dims = False
    return converter


def conversions(model: Any, stored: Mapping[str, StoredTensor]) -> list[Conversion]:
    """A tensor that the model has no place for is in none of them."""
    rules, weights = internals.conversion_rules(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, internals.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def in_model(name: str) -> str:
        """A checkpoint may be of the model's body alone, or the other way round."""
        return str(internals.rename_source_key(name, [], [], model.base_model_prefix, weights)[0])

    found: dict[str, Conversion] = {}
    for name in sorted(stored, key=internals.dot_natural_key):
        renamed = internals.rename_source_key(name, renamings, [])[0]
        matches = ((rule, *rule.rename_source_key(renamed)) for rule in converters)
        converter, target, pattern = next((match for match in matches if match[2]), (None, renamed, ""))
        if in_model(target) not in weights and name in weights:
            converter, target = None, name
        if in_model(target) in weights and (converter or target not in found):
            converter = converter and settled(converter, stored[name].shape == weights[in_model(target)].shape)
            conversion = found.setdefault(target, Conversion(model, converter, target))
            conversion.stored[name], conversion.inputs[name] = stored[name], (renamed, pattern)
    for conversion in found.values():
        blanks = {name: partial(torch.empty, each.shape, device="meta") for name, each in conversion.stored.items()}
        for name, blank in conversion.convert(blanks).items():
            conversion.weights[in_model(name)], conversion.shapes[in_model(name)] = name, tuple(blank.shape)
    return list(found.values())
