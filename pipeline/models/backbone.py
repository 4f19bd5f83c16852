"""One loaded transformer. Any number of adapters take turns on it."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline.console import say
from pipeline.errors import UserError, first_line
from pipeline.models import layouts, memory
from pipeline.models.adapter import ROWS, Adapter, adaptable, embeddings, read_adapter
from pipeline.models.head import Head
from pipeline.models.layouts import Row
from pipeline.models.origin import Origin
from pipeline.models.world import World
from pipeline.settings.parts import Hardware

T = TypeVar("T")


def load_model(origin: Origin, world: World, classifier: bool, dtype: torch.dtype, quantize: str) -> Any:
    options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
    if quantize != "none":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=quantize == "8bit",
            load_in_4bit=quantize == "4bit",
            llm_int8_threshold=0.0,  # outliers are found across a batch, so they would make a row depend on others
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    if not world.sharded:
        options["device_map"] = {"": world.device}
    if getattr(origin.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA leaves the cap out
    loader = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    model, report = origin.load(loader, origin.base, **options, **({"num_labels": 1} if classifier else {}))
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("score.")):
        raise UserError(f"{origin.base.name} lacks weights, such as {missing[0]}, that would be left random.")
    model.generation_config = transformers.GenerationConfig()  # a checkpoint's top-k or penalties would bias samples
    return model.eval().requires_grad_(False)  # it stays in eval mode: that is what keeps dropout off


class Backbone:
    """With `full`, the origin's adapter is merged in and the weights are fp32, ready to be trained."""

    def __init__(
        self, origin: Origin, hardware: Hardware, world: World, full: bool = False, classifier: bool = False
    ) -> None:
        self.origin, self.hardware, self.world = origin, hardware, world
        self.quantize = "none" if full else origin.quantization(hardware.quantize)
        if world.sharded and self.quantize != "none":
            raise UserError("Quantised weights cannot be sharded. Launch with DDP, or pass --quantize none.")
        self.model = load_model(origin, world, classifier, torch.float32 if full else world.dtype, self.quantize)
        if full and origin.has_adapter:
            read_adapter(origin)[0].merge_into(self.model)
        self.config = self.model.config.get_text_config()
        self.body: nn.Module = self.model.base_model
        kinds = self.model._no_split_modules or ()
        self.layers = [module for module in self.body.modules() if type(module).__name__ in kinds]
        self.active: Adapter | None = None
        self.shared = self.idling = False
        self.checkpointing_choice: bool | None = None
        self.attach()
        if world.sharded:
            self.shard()
        self.head = None if classifier else Head(self.model)
        self.plan = memory.Plan(memory.BUDGET[world.device.type], False, 1)
        self.layout = self.choose_layout()
        self.fit_memory()

    def attach(self) -> None:
        def after_linear(name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            return self.active.after_linear(name, inputs[0], output) if self.active else output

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
            module.register_forward_hook(partial(after_linear, name))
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
        return self.world.dtype == torch.float32 and self.quantize == "none"

    @property
    def tokens(self) -> list[int]:
        """The tokens whose rows in the output head the active adapter replaces."""
        return self.active.tokens if self.active and self.head_rows in self.active.weights else []

    def row_logits(self, hidden: Tensor) -> Tensor:
        """[..., H] to [..., len(tokens)]. Patching these in spares a copy of the whole head."""
        return hidden @ self.active.weights[self.head_rows].T if self.active and self.tokens else hidden[..., :0]

    def shard(self) -> None:
        """FSDP2 over the layers. The embeddings and the head stay whole, since they are read outside the body."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if not self.layers:
            raise UserError(f"{self.origin.name} does not name its layers, so it cannot be sharded. Launch with DDP.")
        mesh = init_device_mesh(self.world.device.type, (self.world.size,))
        for layer in self.layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        self.model.to(self.world.device)
        inside = {parameter for layer in self.layers for parameter in layer.parameters()}
        fully_shard(self.body, mesh=mesh, ignored_params=set(self.body.parameters()) - inside)
        self.body.register_forward_pre_hook(self.announce, prepend=True)

    def announce(self, *_: Any) -> None:
        if not self.idling:
            self.world.any(True)

    @contextmanager
    def in_step(self, idle: Callable[[], object]) -> Iterator[None]:
        """A pass over sharded weights needs every process, so one that is done makes `idle` passes until all are."""
        yield
        self.idling = True
        while self.world.sharded and self.world.any(False):
            idle()
        self.idling = False

    def hidden(self, rows: Sequence[Row]) -> Tensor:
        """The last hidden state at each wanted position, [N, H]."""
        inputs, wanted = layouts.lay_out(rows, self.shared, self.world.device)
        states: Tensor = self.body(**inputs, use_cache=False)[0]
        return states.flatten(0, 1).index_select(0, wanted)

    def own_logits(self, rows: Sequence[Row]) -> Tensor:
        """The same positions' logits as the model itself computes them, [N, V]."""
        inputs, wanted = layouts.lay_out(rows, self.shared, self.world.device)
        logits: Tensor = self.model(**inputs, use_cache=False).logits
        return logits.flatten(0, 1)[wanted].float()

    @torch.no_grad()
    def choose_layout(self) -> str:
        """Check our head and the shared layout against the model's own computation, on a probe batch."""
        drawn = torch.randint(self.config.vocab_size, (20,), generator=torch.Generator().manual_seed(0)).tolist()
        sequences = [drawn[:9], drawn[:5] + drawn[9:13], drawn[13:]]
        rows = [Row(sequence, range(len(sequence))) for sequence in sequences]
        tolerance = 1e-3 if self.precise else 5e-2

        def differ(ours: Tensor, theirs: Tensor) -> bool:
            close = ours.shape == theirs.shape and (ours - theirs).float().norm() <= tolerance * theirs.float().norm()
            return self.world.any(not close)

        with self.world.autocast():
            plain = self.hidden(rows)
            if self.head and (plain.shape[1] != self.head.width or differ(self.head(plain), self.own_logits(rows))):
                self.head.exact = False
                return "plain, with the model's own logits, since its output head is not a known kind"
            if self.hardware.layout == "plain":
                return "plain, as asked"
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
        held = sum(parameter.nbytes for parameter in self.model.parameters())
        free = min(self.world.gather(memory.free_bytes(self.world.device, held) - 3 * trainable))
        self.plan = memory.plan(
            self.config, self.world.dtype.itemsize, self.world.device.type, free, longest, checkpointing
        )
        self.plan.token_budget = self.hardware.token_budget or self.plan.token_budget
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
                # Not a UserError: the other processes may be inside a collective, and only an exit frees them.
                raise SystemExit(
                    f"align: Out of memory. Run again with {lower} --activation-checkpointing; it resumes."
                )
            if not self.plan.shrink(self.checkpointing_choice is not False):
                raise UserError("Out of memory on a single prompt. Use --quantize 4bit or a lower --max-length.")
            recomputing = " and recomputed activations" * self.plan.checkpointing
            say(f"Out of memory. Repeating the work with a token budget of {self.plan.token_budget}{recomputing}.")
