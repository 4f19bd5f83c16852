"""Adding an adapter to a copy of its weights for one rollout, which spares a decoding step two products in each layer.

Only in fp32. In 16 bits much of an update rounds away, so the samples would not be the policy's.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from peft.tuners import lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from pipeline import internals
from pipeline.engine.adapters.switching import NO_ADAPTER
from pipeline.engine.backbone import Backbone
from pipeline.engine.paths import FastPath
from pipeline.patching import replaced


def mergeable(backbone: Backbone) -> list[Any]:
    """The linear layers on which the active adapter is plain LoRA, and whose weight nothing else uses."""
    is_checked = backbone.paths & {FastPath.DECODING, FastPath.PADDED_DECODING}  # else the self-check never decodes
    if FastPath.MERGED not in backbone.paths or not is_checked or not backbone.adapters.active:
        return []
    name = backbone.adapters.active.name
    uses = Counter(weight for _, weight in backbone.model.named_parameters(remove_duplicate=False))
    layers = [layer for layer in backbone.adapters.tuner_layers if type(layer) is lora.Linear and name in layer.lora_A]
    plain = [layer for layer in layers if not (layer.lora_variant or layer.lora_bias[name])]
    return [layer for layer in plain if type(layer.base_layer) in (nn.Linear, Conv1D) and uses[layer.weight] == 1]


@contextmanager
def merged(layers: list[Any]) -> Iterator[None]:
    """Use it without gradients, while the adapter is `running`. The base's weights are put back, not subtracted."""
    with ExitStack() as changes:
        for layer in layers:
            weight = layer.base_layer.weight
            changes.callback(setattr, weight, "data", weight.data)
            weight.data = layer.get_delta_weight(layer.active_adapters[0]).contiguous().add_(weight.data)
            changes.enter_context(replaced(layer, internals.ACTIVE_ADAPTERS, [NO_ADAPTER]))
        yield
