"""One loaded transformer. Any number of adapters take turns on it."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline.console import say
from pipeline.distributed.launch import launched_with
from pipeline.distributed.world import World
from pipeline.engine import cpu_tuning, layouts, memory
from pipeline.engine.adapters import ROWS, Adapter, adaptable, embeddings, read_adapter
from pipeline.engine.head import Head
from pipeline.engine.layouts import TokenRow, Tokens
from pipeline.engine.source import ModelSource
from pipeline.engine.weights import layers_of, load_model, load_sharded, local
from pipeline.errors import UserError, first_line
from pipeline.settings.parts import Hardware

T = TypeVar("T")


class Backbone:
    """With `full`, the origin's adapter is merged in and the weights are fp32, ready to be trained."""

    plain = ""  # for a kind of model that has no shared layout, what it has instead

    def __init__(
        self, origin: ModelSource, hardware: Hardware, world: World, full: bool = False, classifier: bool = False
    ) -> None:
        self.origin, self.hardware, self.world = origin, hardware, world
        self.quantize = "none" if full else origin.quantization(hardware.quantize)
        self.sharded = world.sharded and origin.form == "decoder"
        if world.sharded and not self.sharded:
            say(f"{origin.base.name} has an encoder, so it is not sharded: each process holds all of it.")
        stored_quantised = bool(getattr(origin.config, "quantization_config", None))
        if stored_quantised and (full or self.sharded):
            raise UserError(f"{origin.base.name} is stored quantised. For --full or --shard, use its 16-bit original.")
        if self.sharded and self.quantize != "none":
            raise UserError("Quantised weights cannot be sharded. Launch with DDP, or pass --quantize none.")
        self.quantised, self.full = stored_quantised or self.quantize != "none", full
        dtype = torch.float32 if full else world.dtype
        merged = read_adapter(origin)[0] if full and origin.has_adapter else None
        if self.sharded:
            self.model = load_sharded(origin, world, classifier, dtype, merged)
        else:
            self.model = load_model(origin, world.device, classifier, dtype, self.quantize)
            if merged:
                merged.merge_into(self.model)
        if world.dtype == torch.float16 and origin.form != "decoder" and self.model._keep_in_fp32_modules:
            raise UserError(
                f"{origin.base.name} overflows in fp16. Pass --precision fp32, or bf16 where the GPU has it."
            )
        self.config = self.model.config.get_text_config()
        self.body: nn.Module = self.model.base_model
        self.layers = list(layers_of(self.model).values())
        self.active: Adapter | None = None
        self.shared = self.idling = False
        self.checkpointing_choice: bool | None = None
        self.attach()
        if self.sharded:
            self.layers[0].register_forward_pre_hook(self.announce, prepend=True)
        self.head = None if classifier or origin.form == "encoder" else Head(self.model, full)
        self.plan = memory.Plan(memory.BUDGET[world.device.type], False, 1)
        self.layout = self.choose_layout()
        self.fit_memory()

    def attach(self) -> None:
        def lora(name: str) -> tuple[Tensor | None, Tensor | None, float]:
            return self.active.lora(name) if self.active else (None, None, 0)

        def linear(name: str, module: nn.Module, stock: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
            if self.lean:
                return cpu_tuning.project(module, lora(name), inputs).contiguous()
            return self.active.after_linear(name, inputs, stock(inputs)) if self.active else stock(inputs)

        def gated(name: str, module: Any, stock: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
            if not self.lean:
                return stock(inputs)
            parts = ("up_proj", "gate_proj", "down_proj")
            up, gate, down = (
                partial(cpu_tuning.project, getattr(module, part), lora(f"{name}.{part}")) for part in parts
            )
            return down(up(inputs), gate(inputs)).contiguous()

        def norm(module: nn.Module, stock: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
            return cpu_tuning.normalise(module, inputs) if self.lean else stock(inputs)

        def after_embedding(name: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            return self.active.after_embedding(name, module, inputs[0], output) if self.active else output

        def after_head(_: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
            return self.head.replace(logits, self.row_logits(inputs[0]), self.tokens) if self.head else logits

        def recomputing(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
            if not (self.plan.checkpointing and torch.is_grad_enabled()):
                return forward(*inputs, **options)
            adapter = self.active

            def again(*inputs: Any) -> Any:
                self.active = adapter
                return forward(*inputs, **options)

            return checkpoint(again, *inputs, use_reentrant=False, preserve_rng_state=False)

        for name, module in adaptable(self.model).items():
            module.forward = partial(linear, name, module, module.forward)
        for name, module in self.model.named_modules() if self.model.config.model_type in layouts.EXACT_MODELS else ():
            if cpu_tuning.is_gated(module):
                module.forward = partial(gated, name, module, module.forward)
            elif cpu_tuning.is_rms_norm(module):
                module.forward = partial(norm, module, module.forward)
        names = list(embeddings(self.model))
        self.head_rows = names[-1] + ROWS
        self.model.get_input_embeddings().register_forward_hook(partial(after_embedding, names[0]))
        if head := self.model.get_output_embeddings():
            head.register_forward_hook(after_head)
        for layer in self.layers:
            layer.forward = partial(recomputing, layer.forward)

    @property
    def precise(self) -> bool:
        """Whether two ways to compute one thing agree closely enough to stand in for each other."""
        return self.world.dtype == torch.float32 and not self.quantised

    @property
    def lean(self) -> bool:
        """The plain layout keeps the model's own layers, so the probe and the tests hold ours to those."""
        return self.shared and self.precise and not self.full and not self.sharded

    @property
    def tokens(self) -> list[int]:
        """The tokens whose rows in the output head the active adapter replaces."""
        return self.active.tokens if self.active and self.head_rows in self.active.weights else []

    def row_logits(self, hidden: Tensor) -> Tensor:
        """[..., H] to [..., len(tokens)]. Patching these in spares a copy of the whole head."""
        return hidden @ self.active.weights[self.head_rows].T if self.active and self.tokens else hidden[..., :0]

    def announce(self, *_: Any) -> None:
        if not self.idling:
            self.world.any(True)

    @contextmanager
    def in_step(self, idle: Callable[[], object]) -> Iterator[None]:
        """A pass over sharded weights needs every process, so one that is done makes `idle` passes until all are."""
        yield
        self.idling = True
        while self.sharded and self.world.any(False):
            idle()
        self.idling = False

    def lay_out(self, rows: Sequence[TokenRow]) -> tuple[dict[str, Any], Tensor]:
        return layouts.lay_out(rows, self.shared, self.world.device)

    def prompted(self, prompts: Sequence[Tokens]) -> dict[str, Any]:
        """The inputs from which the model's own `generate` continues."""
        return layouts.padded(prompts, self.world.device)

    def probe_row(self, tokens: Tokens) -> TokenRow:
        return TokenRow(tokens, range(len(tokens)))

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

    @torch.no_grad()
    def choose_layout(self) -> str:
        """Check our head and the shared layout against the model's own computation, on a probe batch."""
        drawn = torch.randint(self.config.vocab_size, (20,), generator=torch.Generator().manual_seed(0)).tolist()
        rows = [self.probe_row(tokens) for tokens in (drawn[:9], drawn[:5] + drawn[9:13], drawn[13:])]
        tolerance = 1e-3 if self.precise else 5e-2

        def differ(ours: Tensor, theirs: Tensor) -> bool:
            close = ours.shape == theirs.shape and (ours - theirs).float().norm() <= tolerance * theirs.float().norm()
            return self.world.any(not close)

        with self.world.autocast():
            plain = self.hidden(rows)
            if self.head and (plain.shape[1] != self.head.width or differ(self.head(plain), self.own_logits(rows))):
                self.head.exact = False
                return "plain, with the model's own logits, since its output head is not a known kind"
            if self.plain or self.hardware.layout == "plain":
                return self.plain or "plain, as asked"
            if self.model.config.model_type not in layouts.EXACT_MODELS:
                return f"plain, since sharing is not known to be exact for {self.model.config.model_type} models"
            stock = self.model.config._attn_implementation
            self.model.config._attn_implementation, self.shared = layouts.ATTENTION, True
            try:
                if not differ(self.hidden(rows), plain):
                    return "shared"
                cause = "differed from it"
            except (KeyError, TypeError, RuntimeError) as error:
                cause = f"failed ({first_line(error)})"
        self.model.config._attn_implementation, self.shared = stock, False
        return f"plain, since the shared layout {cause} on a probe"

    def fit_memory(self, trainable: int = 0, longest: int = 0, checkpointing: bool | None = None) -> None:
        """Plan for `trainable` bytes of weights, which need as much again for gradients and twice for Adam."""
        held = sum(local(parameter).nbytes for parameter in self.model.parameters())
        needed = 3 * trainable
        if self.full and not self.sharded and self.world.dtype != torch.float32:
            needed += held // 2  # autocast's copy of the weights
        free = min(self.world.gather(memory.free_bytes(self.world.device, held) - needed))
        if checkpointing is None and launched_with("FSDP_ACTIVATION_CHECKPOINTING"):
            checkpointing = True
        self.plan = memory.plan(
            self.config, self.world.dtype.itemsize, self.world.device.type, free, longest, checkpointing
        )
        if self.hardware.token_budget:
            self.plan.hold_to(self.hardware.token_budget)
        self.checkpointing_choice = checkpointing

    def retrying(self, work: Callable[[], T]) -> T:
        """Repeat `work` in smaller passes if it runs out of memory. The result does not depend on their size."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not memory.is_exhausted(error):
                    raise
            gc.collect()
            if self.world.size > 1:
                lower = f"--token-budget {max(1, self.plan.token_budget // 2)}"
                lower += " --activation-checkpointing" * (torch.is_grad_enabled() and not self.plan.checkpointing)
                # Not a UserError: the other processes may be inside a collective, and only an exit frees them.
                raise SystemExit(
                    f"align: Process {self.world.rank} is out of memory. Run again with {lower}, which resumes. "
                    f"If that is not enough: {memory.SMALLER_WEIGHTS}"
                )
            if not self.plan.shrink(self.checkpointing_choice is not False):
                raise UserError(f"Out of memory on a single prompt. Lower --max-length. Or: {memory.SMALLER_WEIGHTS}")
            recomputing = " and recomputed activations" * self.plan.checkpointing
            say(f"Out of memory. Repeating the work with a token budget of {self.plan.token_budget}{recomputing}.")
