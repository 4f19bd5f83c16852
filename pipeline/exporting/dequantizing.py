"""The weights that an adapter really learnt beside: a quantised base's, unpacked one tensor at a time."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from pipeline import internals
from pipeline.engine import structure
from pipeline.engine.files.architecture import empty_model
from pipeline.engine.files.source import LINEAR_ONLY, ModelSource
from pipeline.engine.files.tensor_files import SINGLE, StoredTensor, stored_tensors
from pipeline.engine.files.weights import load_model
from pipeline.engine.libraries import bitsandbytes, loading_weights
from pipeline.engine.memory import packed_experts, quantization
from pipeline.errors import UserError

Tensors = dict[str, StoredTensor]


def unpacked(codes: StoredTensor, shape: tuple[int, ...], unpack: Callable[[], Tensor]) -> StoredTensor:
    return StoredTensor(codes.shard, shape, torch.float32, lambda dtype: unpack().to(dtype))


def from_4_bits(codes: StoredTensor, scales: Tensors) -> Tensor:
    functional = bitsandbytes().functional
    state = functional.QuantState.from_dict({name: part.load() for name, part in scales.items()}, torch.device("cpu"))
    weight: Tensor = functional.dequantize_4bit(codes.load().view(torch.uint8), state)
    return weight


def from_8_bits(codes: StoredTensor, scales: StoredTensor) -> Tensor:
    return codes.load() * (scales.load()[:, None] / 127)


def from_fp8(codes: StoredTensor, scales: StoredTensor) -> Tensor:
    weight: Tensor = internals.unpack_fp8(codes.load(), scales.load(), torch.float32)
    return weight


def from_mxfp4(blocks: StoredTensor, scales: StoredTensor, dtype: torch.dtype) -> Tensor:
    experts, outputs, groups, width = blocks.shape
    stack = torch.empty(experts, 2 * groups * width, outputs, dtype=dtype)
    for expert, parts in enumerate(zip(blocks.load().split(1), scales.load().split(1), strict=True)):
        stack[expert] = internals.unpack_mxfp4(*parts)[0]
    return stack


def unpacking_bitsandbytes(stored: Tensors) -> Tensors:
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(".weight_format")}
    for name in stored:
        weight, is_4_bits, _ = name.partition(".quant_state.bitsandbytes__")
        if is_4_bits:
            shape = tuple(json.loads(stored[name].load().numpy().tobytes())["shape"])
            scales = {part: tensors.pop(part) for part in stored if part.startswith(f"{weight}.")}
            tensors[weight] = unpacked(stored[weight], shape, partial(from_4_bits, stored[weight], scales))
        elif name.endswith(".SCB"):
            codes = stored[weight := name.removesuffix("SCB") + "weight"]
            tensors[weight] = unpacked(codes, codes.shape, partial(from_8_bits, codes, tensors.pop(name)))
    return tensors


def unpacking_fp8(stored: Tensors) -> Tensors:
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith("activation_scale")}
    for name, codes in stored.items():
        if scales := tensors.pop(f"{name}_scale_inv", None):
            values_per_code = 2 if codes.dtype == torch.int8 else 1
            shape = (*codes.shape[:-1], codes.shape[-1] * values_per_code)
            tensors[name] = unpacked(codes, shape, partial(from_fp8, codes, scales))
    return tensors


def unpacking_mxfp4(stored: Tensors) -> Tensors:
    """Every value of this format is one of bf16 too."""
    tensors = dict(stored)
    for name in (name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")):
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        experts, outputs, groups, width = blocks.shape
        shape = experts, 2 * groups * width, outputs
        tensors[name] = StoredTensor(blocks.shard, shape, torch.bfloat16, partial(from_mxfp4, blocks, scales))
    return tensors


UNPACKERS = {
    "bitsandbytes": unpacking_bitsandbytes,
    "fp8": unpacking_fp8,
    "mxfp8": unpacking_fp8,
    "mxfp4": unpacking_mxfp4,
}


def plain_tensors(source: ModelSource) -> Tensors:
    """The base's tensors, with the names and shapes that they had before they were quantised."""
    stored_format = quantization.stored_format(source)
    if stored_format is None:
        return stored_tensors(source.base)
    if stored_format in UNPACKERS:
        return UNPACKERS[stored_format](stored_tensors(source.base))
    if quantization.stays_packed(source):
        raise UserError(
            f"{source.base.name} is stored in {stored_format}, which cannot be unpacked. Serve the adapter beside it."
        )
    model = load_model(source, None, False, torch.bfloat16, "none")  # only transformers unpacks it, and only whole
    return {
        name: StoredTensor(SINGLE, tuple(tensor.shape), tensor.dtype, partial(tensor.to, copy=True))
        for name, tensor in internals.revert_weight_conversion(model, model.state_dict()).items()
    }


def rounded_layer(weight: Tensor, bits: str, device: torch.device, is_transposed: bool) -> Tensor:
    if is_transposed:
        return rounded_layer(weight.T.contiguous(), bits, device, False).T.contiguous()
    return rounded_stack(weight[None], bits, device)[0]


def rounded_stack(stack: Tensor, bits: str, device: torch.device) -> Tensor:
    """In the parts that training packs, since the scales of a part are themselves rounded together."""
    rows = stack.float().flatten(0, 1)
    for part in rows.split(packed_experts.LARGEST_PART // rows.shape[1]):
        codes, state = packed_experts.pack_part(part.to(device), bits, torch.uint8)
        part.copy_(packed_experts.Packing(part.shape, part.dtype, [state], [len(codes)]).unpack(codes))
    return rows.view(stack.shape)


def roundings(source: ModelSource, auto_class: str, device: torch.device) -> dict[str, Callable[[Tensor], Tensor]]:
    """For each weight that `--quantize` packed, by its name in the model: what packing and unpacking does to it."""
    quantize = source.quantization("auto")
    if quantize == "none" or quantization.stored_format(source):
        return {}
    model: Any = empty_model(source, auto_class)
    model.tie_weights()
    layers: dict[str, nn.Module] = dict(model.named_modules())
    config = quantization.loading_options(source, auto_class, quantize, torch.float32)["quantization_config"]
    with loading_weights():  # transformers chooses the layers, as it did in training
        AutoHfQuantizer.from_config(config, pre_quantized=False).preprocess_model(model, device_map=None)
    how: dict[str, Any] = {"bits": quantize.removesuffix(LINEAR_ONLY), "device": device}
    found: dict[str, Callable[[Tensor], Tensor]] = {
        f"{name}.weight": partial(rounded_layer, **how, is_transposed=isinstance(layer, Conv1D))
        for name, layer in layers.items()
        if model.get_submodule(name) is not layer
    }
    stacks = {} if quantize.endswith(LINEAR_ONLY) else structure.expert_stacks(model)
    return found | dict.fromkeys(stacks, partial(rounded_stack, **how))
