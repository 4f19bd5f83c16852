"""Big models on small cards: fewer bits, recomputed activations, and running out of memory."""

import math
import weakref

import pytest
import torch
import transformers

from pipeline import UserError
from pipeline.distributed.world import World
from pipeline.engine import memory
from pipeline.engine.backbone import Backbone
from pipeline.engine.layouts import TokenRow
from pipeline.engine.loading import ModelLoader
from pipeline.engine.source import locate
from pipeline.settings.training import SftSettings
from pipeline.training import checkpoints
from pipeline.training.optimizer import Optimizer
from tests import tiny
from tests.scaling.runs import STAGES, TRAINING, assert_close, outcome

LLAMA_8B = transformers.LlamaConfig(
    hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8
)
ROW = TokenRow(list(range(5, 45)), range(1, 40))


def trainable(model, **changes):
    settings, origin = SftSettings(model=model, data="-", out="-", device="cpu", **changes), locate(str(model))
    return ModelLoader(settings, World(settings)).trainable(origin, settings, origin.chat())


def assert_starts_at_the_reference(stage, first):
    if stage in ("reward", "dpo"):
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    if stage == "ppo":
        assert first["kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_runs_on_a_quantised_base(runs, tmp_path, stage, bits, capsys):
    runs[stage].but(quantize=bits, **({"max_steps": 2} if stage in TRAINING else {}))(tmp_path / "out")
    loaded = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Loaded")]
    assert len(loaded) == 1 and f"over {bits} weights. Layout: shared" in loaded[0]
    result = outcome(tmp_path / "out")
    if stage in TRAINING:
        assert_starts_at_the_reference(stage, result["metrics"][0])
        assert all(0 < row["grad_norm"] < math.inf for row in result["metrics"])
    else:
        assert len(result["items" if stage == "sample" else "samples"]) == 7


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_a_quantised_base_gives_the_gradients_of_its_unpacked_weights(base, bits, monkeypatch):
    import bitsandbytes

    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)  # where it has a shortcut without any
    ours, theirs = trainable(base, quantize=bits), trainable(base)
    layers = [
        (name, each)
        for name, each in ours.backbone.model.named_modules()
        if isinstance(each, bitsandbytes.nn.Linear4bit if bits == "4bit" else bitsandbytes.nn.Linear8bitLt)
    ]
    assert len(layers) == 14
    for name, layer in layers:
        weight = theirs.backbone.model.get_submodule(name).weight
        assert layer.weight.nbytes == weight.numel() * int(bits[0]) // 8
        if bits == "4bit":
            weight.copy_(bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state))
        else:
            weight.copy_(bitsandbytes.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB))
    for network in (ours, theirs):
        network.logprobs([ROW]).mean().backward()
    for name, parameter in theirs.parameters().items():
        torch.testing.assert_close(ours.parameters()[name].grad, parameter.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"quantize": "4bit", "optimizer": "adamw8bit", "lora_rank": 128}, {"quantize": "8bit", "precision": "bf16"}],
    ids=str,
)
def test_the_task_is_learnt_in_few_bits_and_the_next_stage_keeps_them(stage, base, changes, capsys):
    sft = stage("sft", base, max_steps=60, learning_rate=3e-3, activation_checkpointing=True, **changes)
    assert sft.results["loss_before"] > 5 and sft.results["loss"] < 0.7
    capsys.readouterr()
    assert stage("dpo", sft, max_steps=15, learning_rate=3e-4).results["accuracy"] == 1
    assert f"over {changes['quantize']} weights" in capsys.readouterr().err


def test_a_base_that_is_stored_quantised_is_not_trained_in_full(runs, base, tmp_path):
    stored = tmp_path / "stored"
    trainable(base, quantize="4bit").backbone.model.save_pretrained(stored)
    tiny.tiny_tokenizer().save_pretrained(stored)
    assert not trainable(stored).backbone.precise
    with pytest.raises(UserError, match="is stored quantised"):
        trainable(stored, full=True)


def test_the_8bit_optimiser_keeps_bytes_and_follows_adamw(runs, alone, tmp_path, monkeypatch):
    save, states = checkpoints.save, []
    monkeypatch.setattr(checkpoints, "save", lambda *given: (states.append(given[2]), save(*given)))
    ours = runs["sft"].but(full=True, optimizer="adamw8bit")(tmp_path / "out").metrics
    moments = states[0]["learners"][0]["moments"]["lm_head.weight"]
    (packed,) = [each for each in moments.values() if isinstance(each, dict)]
    assert packed["state1"].dtype == packed["state2"].dtype == torch.uint8
    for own, exact in zip(ours, outcome(alone("sft", full=True))["metrics"], strict=True):
        assert own["loss"] == pytest.approx(exact["loss"], rel=0.01)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("stage", TRAINING)
@pytest.mark.parametrize("full", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_half_precision_starts_where_fp32_does(runs, alone, tmp_path, stage, precision, full):
    changes = {"full": True, "learning_rate": 3e-4} if full else {}
    first = runs[stage].but(precision=precision, max_steps=2, **changes)(tmp_path / "out").metrics[0]
    assert {each.dtype for each in tiny.weights(tmp_path / "out").values()} == {torch.float32}
    assert_starts_at_the_reference(stage, first)
    if stage != "ppo":  # whose samples differ
        exact = outcome(alone(stage, **changes))["metrics"][0]
        assert first["loss"] == pytest.approx(exact["loss"], rel=0.02)
        assert first["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.1)


def test_an_fp16_overflow_lowers_the_scale_and_loses_no_step(runs, alone, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.training.optimizer.FP16_SCALE", 2.0**20)
    combine, norms = Optimizer.combine, []
    monkeypatch.setattr(Optimizer, "combine", lambda *given: (norms.append(combine(*given)), norms[-1])[1])
    ours = runs["sft"].but(precision="fp16")(tmp_path / "out").metrics
    assert not math.isfinite(norms[0])
    for own, exact in zip(ours, outcome(alone("sft"))["metrics"], strict=True):
        assert own["loss"] == pytest.approx(exact["loss"], rel=0.01)


@pytest.mark.parametrize("stage", ["ppo", *(pytest.param(each, marks=pytest.mark.slow) for each in TRAINING[:3])])
def test_activation_checkpointing_changes_no_result(runs, alone, tmp_path, stage):
    runs[stage].but(activation_checkpointing=True)(tmp_path / "out")
    assert_close(tmp_path / "out", alone(stage))


@pytest.mark.parametrize("bits", ["none", "4bit", "8bit"])
def test_activation_checkpointing_frees_what_is_inside_a_layer(base, bits):
    network, inner = trainable(base, quantize=bits), []
    layer = network.backbone.layers[-1].mlp
    layer.register_forward_pre_hook(lambda _, inputs: inner.append(weakref.ref(inputs[0].untyped_storage())))
    for checkpointing in (False, True):
        network.backbone.plan.checkpointing = checkpointing
        logprobs = network.logprobs([ROW])
        assert logprobs.requires_grad and (inner[-1]() is None) == checkpointing


def test_the_plan_follows_the_free_memory():
    """The figures of docs/scaling.md."""
    assert memory.token_bytes(LLAMA_8B, 2) == (7_340_032, 983_040, 131_072)
    plans = [memory.plan(LLAMA_8B, 2, "cuda", int(free * 1e9), 2048, None) for free in (4, 7, 63, 200)]
    assert [(plan.token_budget, plan.checkpointing) for plan in plans] == [
        (1024, True),
        (4096, True),
        (4096, False),
        (16384, False),
    ]
    assert memory.plan(LLAMA_8B, 2, "cuda", int(63e9), 8192, None).checkpointing


@pytest.mark.parametrize(("precision", "least", "most"), [("fp32", 0.5, 0.6), ("bf16", 0.7, 1)])
def test_the_estimate_covers_what_a_pass_really_keeps(tmp_path, precision, least, most):
    """On a model in Llama's proportions. In fp32 the lean layers keep less."""
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8, "head_dim": 32}
    network, kept = trainable(tiny.save_model(tmp_path, **sizes), precision=precision), {}
    backbone = network.backbone
    weights = {each.data_ptr() for each in (*backbone.model.parameters(), *network.parameters().values())}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), network.active():
        hidden = backbone.hidden([TokenRow([5] * 256, range(256))])
    measured = sum(size for address, size in kept.items() if address not in weights) / len(hidden)
    assert least < measured / memory.token_bytes(backbone.config, backbone.world.dtype.itemsize)[0] <= most


def limit_passes(monkeypatch, fits):
    """The allocator's error, in the middle of a backward pass, after it has added to some gradients."""
    hidden = Backbone.hidden

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def limited(backbone, rows):
        def watch(_, inputs, output):
            if output.requires_grad and not fits(backbone, rows):
                output.register_hook(fail)

        with backbone.layers[0].register_forward_hook(watch):
            return hidden(backbone, rows)

    monkeypatch.setattr(Backbone, "hidden", limited)


def test_running_out_of_memory_repeats_the_step_with_the_same_result(runs, alone, tmp_path, monkeypatch, capsys):
    expected = alone("sft")
    limit_passes(monkeypatch, lambda backbone, rows: len(rows) == 1 and backbone.plan.checkpointing)
    runs["sft"](tmp_path / "out")
    assert "token budget of 1 and recomputed activations" in capsys.readouterr().err
    assert_close(tmp_path / "out", expected)


def test_running_out_of_memory_while_sampling_draws_fewer_rows(runs, alone, tmp_path, monkeypatch):
    from pipeline.sampling import local as sampling

    expected, decode = alone("sample"), sampling.decode_shared

    def limited(network, prompts, drawing):
        decode(network, prompts, drawing)
        if len(prompts) > 2:
            torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr(sampling, "decode_shared", limited)
    runs["sample"](tmp_path / "out")
    assert_close(tmp_path / "out", expected)


def test_a_prompt_that_never_fits_says_what_to_change(runs, tmp_path, monkeypatch):
    limit_passes(monkeypatch, lambda *_: False)
    with pytest.raises(UserError, match=r"single prompt\. Lower --max-length.*--quantize 4bit"):
        runs["sft"](tmp_path / "out")


@pytest.mark.parametrize("place", ["transformers.AutoModelForCausalLM.from_pretrained", "torch.optim.AdamW.step"])
def test_weights_that_do_not_fit_say_what_to_change(runs, tmp_path, monkeypatch, place):
    monkeypatch.setattr(place, lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(UserError, match=r"Out of memory .*--quantize 4bit, or --shard"):
        runs["sft"](tmp_path / "out")
