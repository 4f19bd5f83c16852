"""Episodes against the stock model, also where tokens that the model did not write stand between and after its own."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from pipeline.data.group import Group, Response, user
from pipeline.distributed.world import World
from pipeline.engine.files.source import locate
from pipeline.engine.loading import ModelLoader
from pipeline.episodes.episode import Ending
from pipeline.episodes.rolling_out import LocalActor, Reference, Task, roll_out
from pipeline.sampling.local import LocalSampler
from pipeline.sampling.sampler import Decoding, Request
from pipeline.settings.parts import Hardware
from tests import tiny

RESULT = [7, 8, 9]  # the tokens of a tool's turn


def with_result(episode):
    tool = Response({"role": "tool", "content": "42"})
    return replace(episode, turns=[*episode.turns, tool], tokens=episode.tokens + RESULT)


def stock_logprobs(folder, row, temperature):
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([row.tokens])).logits[0].detach()
    return torch.stack([(logits[at - 1] / temperature).log_softmax(-1)[row.tokens[at]] for at in row.at])


@pytest.fixture
def models(base, tmp_path):
    """An actor, and another model as its reference, with that one's folder."""
    hardware, other = Hardware(device="cpu"), tiny.save_model(tmp_path, seed=1)
    loader, source = ModelLoader(hardware, World(hardware)), locate(str(base))
    model, chat = loader.frozen(source), source.chat()
    decoding = Decoding(5, chat.stop_tokens, temperature=0.7)
    actor = LocalActor(model=model, sampler=LocalSampler(model), chat=chat, decoding=decoding)
    return actor, loader.frozen(locate(str(other))), other


def test_an_episode_of_two_turns_has_the_stock_models_logprobs_at_just_the_written_tokens(models, base, monkeypatch):
    actor, reference, other = models
    take_turns = LocalActor.take_turns

    def two_turns(actor, tasks):
        ((first,),) = take_turns(actor, tasks)
        ((sample,),) = actor.sampler.sample([Request((so_far := with_result(first)).tokens, [1])], actor.decoding)
        return [[with_result(so_far.answered(actor.chat.response(so_far.tokens, sample.tokens), sample))]]

    monkeypatch.setattr(LocalActor, "take_turns", two_turns)
    group, system = Group([user("What is 3?")]), actor.chat.with_defaults({}, "Be brief.")
    ((episode,),) = roll_out(actor, [Task([0], group)], Reference(reference, system))
    first, _, second, _ = episode.turns
    assert episode.response is second and episode.ending is Ending.CUT_OFF
    assert episode.tokens == [*actor.chat.prompt(group.prompt), *first.tokens, *RESULT, *second.tokens, *RESULT]
    assert [episode.tokens[at] for at in episode.written] == [*first.tokens, *second.tokens]
    assert (episode.prompt, episode.length) == (actor.chat.prompt(group.prompt), 10)

    own = stock_logprobs(base, episode.row, 0.7)
    torch.testing.assert_close(episode.logprobs, own, atol=1e-4, rtol=0)
    start = len(longer := system.prompt(group.prompt))
    written = [*range(start, start + 5), *range(start + 8, start + 13)]
    read = episode.row._replace(tokens=longer + episode.tokens[len(episode.prompt) :], at=written)
    assert episode.kl == pytest.approx(float((own - stock_logprobs(other, read, 0.7)).sum()), abs=1e-3)


def test_an_episode_says_how_it_ended(models):
    actor, *_ = models
    task = Task([0], Group([user("What is 3?")]))
    ((cut,),) = roll_out(actor, [task])
    actor.chat.stop_tokens.append(cut.response.tokens[1])
    ((stopped,),) = roll_out(actor, [task])
    assert [(each.ending, each.length) for each in (cut, stopped)] == [(Ending.CUT_OFF, 5), (Ending.STOPPED, 2)]


@pytest.mark.fp32
@pytest.mark.parametrize("advantages", ["grpo", "gae"])
def test_tokens_after_a_response_change_nothing_in_ppo(stage, sft, monkeypatch, advantages):
    settings = {"reward": tiny.says_yes, "advantages": advantages, "max_steps": 2, "batch_size": 4, "eval_limit": 2}
    plain, take_turns = stage("ppo", sft, **settings), LocalActor.take_turns
    monkeypatch.setattr(
        LocalActor, "take_turns", lambda *given: [list(map(with_result, group)) for group in take_turns(*given)]
    )
    followed = stage("ppo", sft, **settings)
    for name in ("loss", "kl", "reward", "length", "grad_norm"):
        expected = [row[name] for row in plain.metrics]
        assert [row[name] for row in followed.metrics] == pytest.approx(expected, rel=1e-3, abs=1e-5), name
    assert followed.metrics[0]["tokens"] > plain.metrics[0]["tokens"]
    assert (followed.path / "samples.jsonl").read_text() == (plain.path / "samples.jsonl").read_text()
