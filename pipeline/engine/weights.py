"""Reading a model's weights: whole, quantised, or a layer at a time into shards."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pipeline.distributed.world import World
from pipeline.engine import memory
from pipeline.engine.adapters import Adapter, body_modules
from pipeline.engine.source import Files, ModelSource
from pipeline.errors import UserError

LOADERS = {"decoder": "AutoModelForCausalLM", "encoder": "AutoModel", "encoder-decoder": "AutoModelForSeq2SeqLM"}
STORED = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def load_model(
    origin: ModelSource, device: torch.device | None, classifier: bool, dtype: torch.dtype, quantize: str
) -> Any:
    """With no device, the weights stay views of their files."""
    options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
    if quantize != "none":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=quantize == "8bit",
            load_in_4bit=quantize == "4bit",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    if device:
        options["device_map"] = {"": device}
    if getattr(origin.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA leaves the cap out
    loader = getattr(transformers, LOADERS[origin.form])
    if classifier and origin.form == "decoder":
        loader, options["num_labels"] = transformers.AutoModelForSequenceClassification, 1
    try:
        model, report = origin.load(loader, origin.base, **options)
    except UserError as error:
        if error.__cause__ and memory.is_exhausted(error.__cause__):
            raise UserError(f"Out of memory while loading {origin.base.name}. {memory.SMALLER_WEIGHTS}") from None
        raise
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(("score.", "pooler."))):
        raise UserError(f"{origin.base.name} lacks weights, such as {missing[0]}. Give a whole checkpoint.")
    if (
        origin.form == "encoder-decoder"
        and model.get_output_embeddings().weight is not model.get_input_embeddings().weight
    ):
        model.config.tie_word_embeddings = False  # transformers says True of every T5, and would save it so
    if hasattr(model, "pooler"):  # it is never read, and many checkpoints leave it random
        model.pooler = None
    if getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False):
        make_trainable_through(model)
    model.generation_config = transformers.GenerationConfig()  # a checkpoint's top-k or penalties would bias samples
    return model.eval().requires_grad_(False)  # it stays in eval mode: that is what keeps dropout off


class Int8Product(torch.autograd.Function):
    """inputs [..., I] times the weights codes [O, I] * scales [O] / 127, which are unpacked anew for the gradient.

    bitsandbytes' own product rounds the inputs too, and spares the outliers that it finds across the batch, so a row
    would depend on its neighbours. It also keeps its inputs where activation checkpointing cannot free them.
    """

    @staticmethod
    def unpacked(codes: Tensor, scales: Tensor, like: Tensor) -> Tensor:
        return (codes * (scales[:, None] / 127)).to(like.dtype)

    @staticmethod
    def forward(context: Any, inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        context.packed = codes, scales
        return nn.functional.linear(inputs, Int8Product.unpacked(codes, scales, inputs))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        codes, scales = context.packed
        return gradient @ Int8Product.unpacked(codes, scales, gradient), None, None


def make_trainable_through(model: nn.Module) -> None:
    import bitsandbytes

    def int8(layer: Any, inputs: Tensor) -> Tensor:
        output: Tensor = Int8Product.apply(inputs, layer.weight.data, layer.weight.SCB)
        return output if layer.bias is None else output + layer.bias.to(output.dtype)

    for layer in model.modules():
        if isinstance(layer, bitsandbytes.nn.Linear8bitLt):
            layer.forward = partial(int8, layer)
        elif isinstance(layer, bitsandbytes.nn.Linear4bit):
            layer.support_avx512bf16_for_cpu = False  # in eval mode it would repack for a kernel that has no gradient


def layers_of(model: Any) -> dict[str, nn.Module]:
    """The language model's blocks, by name: the units of sharding and of recomputation."""
    inside = body_modules(model) - {model.get_input_embeddings()}
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        kind = type(module).__name__.removeprefix("FSDP")
        if kind in (model._no_split_modules or ()) and module in inside:
            found[name] = module
            inside -= set(module.modules())
    return found


def stored_dtype(files: Files) -> torch.dtype | None:
    """The one dtype in which the weights lie on disk, if there is one. A config may claim another."""
    kinds = set()
    try:
        index = files.find("model.safetensors.index.json")
        for name in set(json.loads(index.read_bytes())["weight_map"].values()) if index else ["model.safetensors"]:
            with safe_open(files.find(name) or "", "pt") as file:
                kinds |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118 (it is no dict)
    except (OSError, ValueError, KeyError, SafetensorError):
        return None
    kinds &= STORED.keys()
    return STORED[kinds.pop()] if len(kinds) == 1 else None


def load_sharded(
    origin: ModelSource, world: World, classifier: bool, dtype: torch.dtype, merged: Adapter | None
) -> Any:
    """FSDP2 over the layers. The embeddings and the head stay whole, since they are read outside the body.

    Weights that are loaded in their stored dtype are views of the file, which a node's processes share through the
    page cache. Only one layer at a time is copied, converted and cut up, so no process ever holds the whole model.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = load_model(origin, None, classifier, stored_dtype(origin.base) or dtype, "none")
    if not (layers := layers_of(model)):
        raise UserError(f"{origin.name} does not name its layers, so it cannot be sharded. Launch with DDP.")
    with init_empty_weights(include_buffers=False):
        blank = type(model)._from_config(model.config, dtype=dtype)
    stored = model.state_dict().keys()
    for name, buffer in blank.named_buffers():  # those that a model computes were rounded to the stored dtype
        owner, _, own = name.rpartition(".")
        setattr(model.get_submodule(owner), own, model.get_buffer(name).to(buffer.dtype) if name in stored else buffer)
    updates = dict(merged.weights) if merged else {}

    def place(parameters: list[nn.Parameter], prefix: str) -> None:
        for parameter in parameters:
            parameter.data = parameter.data.to(world.device, dtype, copy=True)
        if merged:
            own = {name: updates.pop(name) for name in list(updates) if name.startswith(prefix)}
            replace(merged, weights=own).merge_into(model)

    mesh = init_device_mesh(world.device.type, (world.size,))
    # Autocast alone would keep its 16-bit copy of every gathered layer, which is the whole model on each device.
    mixed = MixedPrecisionPolicy(world.dtype, dtype) if dtype != world.dtype else MixedPrecisionPolicy()
    for name, layer in layers.items():
        place(list(layer.parameters()), f"{name}.")
        fully_shard(layer.requires_grad_(), mesh=mesh, reshard_after_forward=True, mp_policy=mixed)
    inside = {parameter for layer in layers.values() for parameter in layer.parameters()}
    place([parameter for parameter in model.parameters() if parameter not in inside], "")
    for buffer in model.buffers():
        buffer.data = buffer.data.to(world.device)
    fully_shard(model.base_model, mesh=mesh, ignored_params=set(model.base_model.parameters()) - inside)
    with torch.no_grad(), world.autocast():  # the first pass fixes the gradients' dtype, for the weights then trainable
        model.base_model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=world.device), use_cache=False)
    return model.requires_grad_(False)
