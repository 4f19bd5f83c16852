"""One loaded transformer, on which any number of adapters take turns, and the fast paths that are switched on in it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline.distributed.sharding import Sharding
from pipeline.distributed.world import World
from pipeline.engine import cpu_tuning, kernels, layouts, structure, token_rows, tree
from pipeline.engine.adapter_files import StoredAdapter
from pipeline.engine.adapters import Adapter, Adapters
from pipeline.engine.head import Head, picked
from pipeline.engine.memory import MemoryPlan, MemoryUse
from pipeline.engine.paths import STOCK, FastPath, Paths, usable
from pipeline.engine.placement import Placement
from pipeline.engine.source import ModelSource
from pipeline.tokenization.rows import TokenRow, Tokens


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while. If it was the class's, it is the class's again afterwards."""
    inherited, earlier = name not in vars(owner) and callable(getattr(owner, name)), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)


class Backbone:
    own_layout = ""  # for a kind of model that has no shared layout, what it has instead

    def __init__(
        self,
        model: Any,
        source: ModelSource,
        world: World,
        placement: Placement,
        full: bool = False,
        quantize: str = "none",
        sharding: Sharding | None = None,
    ) -> None:
        """With `full` the weights are fp32, ready to be trained."""
        self.model, self.source, self.world, self.placement = model, source, world, placement
        self.full, self.quantize, self.sharding, self.device = full, quantize, sharding, placement.device
        self.config = model.config.get_text_config()
        self.body: nn.Module = model.base_model
        self.blocks = list(structure.blocks(model).values())
        self.adapters = Adapters(model)
        self.paths, self.patches = STOCK, ExitStack()
        self.plan = MemoryPlan(token_budget=256, checkpointing=False, cache_tokens=1)  # until it is measured
        self.memory_use: MemoryUse | None = None

    @property
    def precise(self) -> bool:
        """Whether two ways to compute one thing agree closely enough to stand in for each other."""
        quantised = self.quantize != "none" or getattr(self.model, "is_quantized", False)
        return self.placement.precision == "fp32" and not quantised

    @property
    def shared(self) -> bool:
        return FastPath.SHARED in self.paths

    @property
    def can_share(self) -> bool:
        return not self.own_layout and self.model.config.model_type in tree.EXACT_MODELS

    def candidate_paths(self, sharing: bool) -> Paths:
        """Those that apply to this model and device. The self-check has the last word."""
        paths = {FastPath.RECOMPUTE, FastPath.ADAPTER}
        if self.adapters.head_name:
            paths.add(FastPath.HEAD)
        if sharing and self.can_share:
            paths |= {FastPath.SHARED, FastPath.DECODING}
        if kernels.fusable(self.device):
            paths.add(FastPath.FUSED_LOGPROBS)
            if self.placement.precision != "fp32":
                paths.add(FastPath.FUSED_ATTENTION)
        if self.device.type == "cpu" and self.precise and not self.full:
            paths.add(FastPath.CPU_HEAD)
            if FastPath.SHARED in paths and not self.sharding:
                paths.add(FastPath.CPU_LAYERS)
        return usable(paths)

    def use(self, paths: Paths) -> None:
        """With no paths, nothing of ours is left in the model."""
        self.patches.close()
        self.paths = paths
        for owner, name, value in self.replacements():
            self.patches.enter_context(replaced(owner, name, value))

    @contextmanager
    def using(self, paths: Paths) -> Iterator[None]:
        earlier = self.paths
        self.use(paths)
        try:
            yield
        finally:
            self.use(earlier)

    def replacements(self) -> Iterator[tuple[Any, str, Any]]:
        """All that the current paths change in the model: an object, its attribute and the new value."""
        if self.shared:
            yield self.model.config, "_attn_implementation", tree.ATTENTION
        for module in self.model.modules() if FastPath.ADAPTER in self.paths else ():
            if isinstance(module, TrainableTokensLayer):
                yield module, "forward", partial(token_rows.patched_forward, module)
            elif isinstance(module, LoraLayer) and not module.lora_variant:
                yield module, "cast_input_dtype_enabled", False  # PEFT casts to fp32, and autocast straight back
        if FastPath.CPU_LAYERS in self.paths:
            inside = [pair for block in self.blocks for pair in cpu_tuning.replacements(block)]
            for module, forward in (*inside, *cpu_tuning.head_replacement(self.model)):
                yield module, "forward", forward
        for block in self.blocks if FastPath.RECOMPUTE in self.paths else ():
            yield block, "forward", partial(self.recomputing, block.forward)

    def recomputing(self, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        """transformers' own checkpointing works only in training mode, which would turn dropout on."""
        if not (self.plan.checkpointing and torch.is_grad_enabled()):
            return forward(*inputs, **options)
        adapter = self.adapters.active

        def with_adapter(*inputs: Any) -> Any:
            with self.running(adapter):
                return forward(*inputs, **options)

        return checkpoint(with_adapter, *inputs, use_reentrant=False, preserve_rng_state=False)

    def attach(self, stored: StoredAdapter, title: str, trained: bool = False) -> Adapter:
        with self.using(STOCK):  # PEFT wraps and copies modules
            return self.adapters.attach(stored, title, trained)

    @contextmanager
    def running(self, adapter: Adapter | None) -> Iterator[None]:
        self.adapters.activate(adapter)
        with self.placement.computing():
            yield

    def lay_out(self, rows: Sequence[TokenRow]) -> tuple[dict[str, Any], Tensor]:
        return layouts.lay_out(rows, self.paths, self.device)

    def prompted(self, prompts: Sequence[Tokens]) -> dict[str, Any]:
        """The inputs from which the model's own `generate` continues."""
        return layouts.padded(prompts, self.device)

    def probe_row(self, tokens: Tokens) -> TokenRow:
        """A row that this kind of model can read, with as many wanted positions as it allows."""
        return TokenRow(tokens, range(1, len(tokens)))

    def hidden(self, rows: Sequence[TokenRow]) -> Tensor:
        """The last hidden state at each wanted position, [N, H]."""
        inputs, wanted = self.lay_out(rows)
        states: Tensor = self.body(**inputs, use_cache=False)[0]
        return states.flatten(0, 1).index_select(0, wanted)

    def own_logits(self, rows: Sequence[TokenRow]) -> Tensor:
        """The same positions' logits as the model itself computes them, [N, V]."""
        inputs, wanted = self.lay_out(rows)
        logits: Tensor = self.model(**inputs, use_cache=False).logits
        return logits.flatten(0, 1)[wanted].float()

    def logprobs(self, rows: Sequence[TokenRow], targets: Tensor, temperature: float) -> Tensor:
        """Of targets [N] as the tokens that follow the wanted positions, as fp32 [N]."""
        if FastPath.HEAD not in self.paths:
            return picked(self.own_logits(rows), targets, temperature)
        head, hidden = Head(self.model), self.hidden(rows)
        if FastPath.CPU_HEAD in self.paths and cpu_tuning.can_stream(head):
            return cpu_tuning.streamed_logprobs(head, hidden, targets, temperature)
        pick = kernels.fused_logprobs if FastPath.FUSED_LOGPROBS in self.paths else picked
        return head.logprobs(hidden, targets, temperature, pick)
