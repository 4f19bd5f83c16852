"""The sampler draws from exactly the distribution that the trainer computes."""

import json
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from pipeline.distributed.world import World
from pipeline.engine.files.source import locate
from pipeline.engine.loading import ModelLoader
from pipeline.sampling.local import LocalSampler
from pipeline.sampling.sampler import Decoding, Request
from pipeline.settings.parts import Hardware
from pipeline.tokenization.rows import response_rows
from tests import tiny
from tests.engine.families import PLAIN, SHARED, pair, stock_logprobs

REQUESTS = [
    Request(list(range(10, 23)), [1, 2, 3]),
    Request([40, 41], [4, 5]),
    Request([*range(10, 18), 90], [6, 7, 8]),
]
STOPS = list(range(0, 300, 8))  # so that rows finish at many different steps


@pytest.mark.parametrize("family", SHARED | PLAIN)
def test_samples_have_the_probabilities_that_the_stock_model_gives_them(tmp_path, family):
    loaded, stock = pair(tmp_path, family)
    groups = LocalSampler(loaded).sample(REQUESTS, Decoding(12, STOPS, temperature=1.5))
    assert len({len(drawn.tokens) for group in groups for drawn in group}) > 1
    for request, group in zip(REQUESTS, groups, strict=True):
        for drawn, row in zip(group, response_rows(request.prompt, [each.tokens for each in group]), strict=True):
            assert drawn.logprobs == pytest.approx(stock_logprobs(stock, row, 1.5).tolist(), abs=2e-4)
            assert not set(drawn.tokens[:-1]) & set(STOPS)
            assert drawn.tokens[-1] in STOPS or len(drawn.tokens) == 12


def test_a_sample_depends_on_its_seed_and_not_on_its_batch_or_layout(tmp_path):
    def tokens(loaded, requests):
        return [
            drawn.tokens for group in LocalSampler(loaded).sample(requests, Decoding(12, STOPS, 1.5)) for drawn in group
        ]

    shared, plain = pair(tmp_path / "a", "mistral")[0], pair(tmp_path / "b", "mistral", layout="plain")[0]
    together = tokens(shared, REQUESTS)
    assert len(set(map(tuple, together))) > 5
    assert together == tokens(plain, REQUESTS)
    assert together == [tokens(shared, [Request(each.prompt, [seed])])[0] for each in REQUESTS for seed in each.seeds]


def test_temperature_zero_is_greedy(tmp_path):
    loaded, stock = pair(tmp_path, "llama")
    prompt = REQUESTS[0].prompt
    greedy = {"do_sample": False, "use_cache": False}  # the stock cache would obey a window that Llama's layers ignore
    expected = stock.generate(input_ids=torch.tensor([prompt]), max_new_tokens=8, eos_token_id=0, **greedy)
    ((drawn,),) = LocalSampler(loaded).sample([Request(prompt, [0])], Decoding(8, [0], temperature=0))
    assert prompt + drawn.tokens == expected[0].tolist()


@pytest.mark.parametrize("layout", ["auto", "plain"])
@pytest.mark.parametrize("top_p", [1, 0.5])
def test_frequencies_follow_the_model_whatever_its_generation_config_says(tmp_path, layout, top_p):
    tiny.save_model(tmp_path)
    biased = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "suppress_tokens": list(range(100))}
    (tmp_path / "generation_config.json").write_text(json.dumps(biased))
    hardware = Hardware(device="cpu", layout=layout)
    loaded, prompt, count = ModelLoader(hardware, World(hardware)).frozen(locate(str(tmp_path))), [10, 11, 12], 1000
    (group,) = LocalSampler(loaded).sample([Request(prompt, range(count))], Decoding(1, [0], 1.3, top_p))
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([prompt])).logits[0, -1]
    chances, order = (logits / 1.3).softmax(-1).sort(descending=True)
    kept = int((chances.cumsum(0) < top_p).sum()) + 1
    expected = dict(zip(order[:kept].tolist(), (chances[:kept] / chances[:kept].sum()).tolist(), strict=True))
    seen = Counter(drawn.tokens[0] for drawn in group)
    assert seen.keys() <= expected.keys()
    assert all(abs(seen[token] - count * p) <= 4 * (count * p) ** 0.5 + 2 for token, p in expected.items())
