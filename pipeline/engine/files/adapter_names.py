"""The names in an adapter's file, where they differ from those of the model's layers.

As PEFT loads an adapter, it renames the weights by the rules that transformers has for the publisher's checkpoint. For
a few families those rules garble a name that is right already, and PEFT would then leave that layer out.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig

from pipeline.internals import WeightRenaming, checkpoint_rules, conversion_rules, peft_conversion, rename_source_key
from pipeline.patching import replaced

PREFIX = "base_model.model."


def has_rules(config: Any) -> bool:
    return checkpoint_rules(config.model_type) is not None


@contextmanager
def without_conversion() -> Iterator[None]:
    """For an adapter whose names are known to be the model's. PEFT would also read `down_proj` as the fused experts."""
    same_config = replaced(peft_conversion, "convert_peft_config_for_transformers", lambda *_, **__: None)
    converts_weights = "convert_peft_adapter_state_dict_for_transformers"
    with same_config, replaced(peft_conversion, converts_weights, lambda adapter_state_dict, **_: adapter_state_dict):
        yield


def as_peft_reads(names: Iterable[str], model: Any) -> dict[str, str]:
    """Of each name in a file, the weight that PEFT takes it for. Empty if PEFT does more than rename them."""
    marks = {name: torch.zeros(1, 1) for name in names}
    try:
        found = peft_conversion.convert_peft_adapter_state_dict_for_transformers(
            model, LoraConfig(), {PREFIX + name: mark for name, mark in marks.items()}
        )
    except (ValueError, RuntimeError):  # it tried to fuse the weights of separate experts
        return {}
    read = {mark: name.removeprefix(PREFIX) for name, mark in found.items()}
    return {name: read[mark] for name, mark in marks.items()} if all(mark in read for mark in marks.values()) else {}


def spelled_for_peft(names: list[str], model: Any) -> dict[str, str]:
    """How to write each name so that PEFT reads it rightly: as it is, or else as the publisher's checkpoint would."""
    rules = [rule for rule in conversion_rules(model, add_legacy=False) if type(rule) is WeightRenaming]
    backwards, read = [rule.reverse_transform() for rule in reversed(rules)], as_peft_reads(names, model)
    return {name: name if read.get(name, name) == name else rename_source_key(name, backwards, [])[0] for name in names}
