"""All of the GPU's path that a CPU can check: the fused kernels' inputs, their probes, and that no pass waits."""

from itertools import pairwise

import pytest
import torch
from torch.nn.attention import varlen

from pipeline.algorithms.preference import preference_terms
from pipeline.data.group import Comparison
from pipeline.engine import head, kernels, layouts
from pipeline.tokenization.examples import Example
from tests.engine.families import pair
from tests.engine.test_layouts import assert_equals_stock, some_rows


def flash_by_hand(
    query, key, value, query_starts, key_starts, most_queries, most_keys, *, scale, window_size, late=True
):
    """FlashAttention's contract: in each run, the mask is aligned with the last query and the last key."""
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (most_queries, most_keys) == (query_starts.diff().max(), key_starts.diff().max())
    results = []
    for (a, b), (c, d) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        behind = torch.arange(b - a)[:, None] + ((d - c) - (b - a)) * late - torch.arange(d - c)
        visible = (behind >= -window_size[1]) & ((behind <= window_size[0]) | (window_size[0] < 0))
        inputs = (each.transpose(0, 1) for each in (query[a:b], key[c:d], value[c:d]))
        mixed = torch.nn.functional.scaled_dot_product_attention(*inputs, visible, scale=scale, enable_gqa=True)
        results.append(mixed.transpose(0, 1))
    return torch.cat(results)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(kernels, "fusable", lambda _: True)
    layouts.runs_work.cache_clear()
    yield
    layouts.runs_work.cache_clear()


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2"])
def test_runs_over_gathered_keys_are_exact(tmp_path, monkeypatch, family):
    monkeypatch.setattr(varlen, "varlen_attn", flash_by_hand)
    monkeypatch.setattr(layouts, "runs_work", lambda *_: True)
    monkeypatch.delattr(layouts.Tree, "attend_in_blocks")
    network, stock = pair(tmp_path, family)
    assert network.backbone.layout == "shared"
    assert_equals_stock(network, stock)


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        (flash_by_hand, ""),
        (lambda *inputs, **options: flash_by_hand(*inputs, **options, late=False), "differs"),
        (lambda query, *inputs, **options: flash_by_hand(query.detach() + 0 * query, *inputs, **options), "differs"),
        (varlen.varlen_attn, "does not run here"),
    ],
    ids=["right", "wrong mask", "wrong gradient", "no card"],
)
def test_fused_attention_is_used_only_if_it_passes_its_probe(as_on_a_gpu, monkeypatch, capsys, kernel, complaint):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    assert layouts.runs_work(torch.device("cpu"), torch.bfloat16, 4, 2, 8) == (not complaint)
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("heeds_temperature", [True, False])
def test_fused_logprobs_are_used_only_if_they_pass_their_probe(as_on_a_gpu, monkeypatch, tmp_path, heeds_temperature):
    def kernel(logits, targets, temperature):
        return (logits / temperature**heeds_temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]

    monkeypatch.setattr(kernels, "fused_logprobs", kernel)
    network, stock = pair(tmp_path, "llama")
    assert (network.backbone.head.picked is kernel) == heeds_temperature
    assert_equals_stock(network, stock)


def test_a_training_pass_reads_no_value_back_from_the_device(tmp_path, monkeypatch):
    """A tensor on the meta device has no values, so any read of one fails."""
    network, _ = pair(tmp_path, "llama")
    backbone, meta, rows = network.backbone, torch.device("meta"), some_rows()
    backbone.model.to(meta)
    for name, weight in network.adapter.weights.items():
        network.adapter.weights[name] = weight.detach().to(meta).requires_grad_()
    monkeypatch.setattr(backbone.world, "device", meta)
    monkeypatch.setattr(backbone.world, "autocast", torch.enable_grad)
    for sizes in (layouts.BLOCK, head.CHUNK):
        monkeypatch.setitem(sizes, "meta", 64)
    rewards = torch.stack([own.sum() for own in network.logprobs(rows).split([len(row.at) for row in rows])])
    group = Example([], [row.tokens for row in rows], [Comparison(0, 1, 1), Comparison(1, 2, 0.5)])
    preference_terms(rewards, [group])["loss"].sum().backward()
    assert all(weight.grad.is_meta for weight in network.parameters().values())


@pytest.mark.gpu
def test_both_fused_kernels_pass_their_probes_on_a_card():
    device = torch.device("cuda", 0)
    assert layouts.runs_work(device, torch.bfloat16, 8, 2, 64)
    assert head.fusing_works(torch.empty(50_000, 8, dtype=torch.bfloat16, device=device))
