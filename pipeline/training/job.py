"""What the training stages have in common: check the inputs, split the data, run the loop, save the result."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors import SafetensorError

from pipeline.console import say
from pipeline.data.uses import USE_FOR
from pipeline.distributed.world import World
from pipeline.engine import layouts
from pipeline.engine.loading import ModelLoader, save
from pipeline.engine.source import ModelSource, locate, trained_prompts
from pipeline.errors import UserError, first_line
from pipeline.hashing import digest
from pipeline.judges.mixture import Mixture
from pipeline.judges.rewards import find_reward
from pipeline.outputs.card import model_card
from pipeline.outputs.output import Output, write_prompts
from pipeline.outputs.workspace import DRAFT, Workspace
from pipeline.settings.parts import new_tokens
from pipeline.settings.training import PpoSettings, Previewing, TrainingSettings
from pipeline.tokenization.corpus import Corpus
from pipeline.tokenization.examples import Example
from pipeline.tokenization.renderer import Chat
from pipeline.training import loop
from pipeline.training.inputs import Data, claimed, identity, provenance
from pipeline.training.loop import Findings, Method
from pipeline.training.metrics import require_trackers

KEYS = 2**63
TEXT_PIECE = 512  # tokens


@dataclass(frozen=True)
class Job:
    origin: ModelSource
    chat: Chat
    limit: int  # tokens in a prompt and a response
    train: Corpus
    held_out: list[Example]
    loader: ModelLoader
    reward: Mixture | None
    text: Corpus | None  # for PPO-ptx


def check_model(settings: TrainingSettings, origin: ModelSource) -> None:
    require_trackers(settings.trackers)
    if settings.stage != "reward":
        origin.require_generator()
    if origin.has_adapter:
        own = origin.adapter_config
        for name, theirs in (("lora_rank", own.get("r")), ("lora_alpha", own.get("lora_alpha"))):
            if getattr(settings, name) not in (None, theirs):
                raise UserError(
                    f"This stage continues the adapter in {origin.name}, whose {name} is {theirs}. Drop {name}."
                )


def split(
    settings: TrainingSettings, chat: Chat, limit: int, data: Data, extra: Data, seen: np.ndarray
) -> tuple[Corpus, Corpus]:
    """Training and held-out examples. A prompt that an earlier stage has `seen` is never counted as held out."""
    if isinstance(settings, PpoSettings | Previewing):
        reserved = new_tokens(settings, limit)
        limit -= reserved if isinstance(settings, PpoSettings) else 0
    corpus = data.corpus(settings.stage, chat, limit, settings)
    if extra.sources:
        held_out = extra.corpus(settings.stage, chat, limit, settings)
        held_out = held_out.select(~np.isin(held_out.keys, seen))
    else:
        held_out = corpus.select((corpus.keys < int(settings.held_out * KEYS)) & ~np.isin(corpus.keys, seen))
    train = corpus.select(~np.isin(corpus.keys, held_out.keys))
    if not len(train):
        remedy = "Give --eval-data other prompts than --data" if extra.sources else "Add data, or pass --held-out 0"
        raise UserError(f"Every prompt is held out, so there is nothing to train on. {remedy}.")
    return train, held_out


def text_corpus(data: Data, chat: Chat, limit: int, settings: TrainingSettings, held_out: Corpus) -> Corpus:
    text = data.corpus("text", chat, min(limit, TEXT_PIECE), settings)
    if not (unseen := text.select(~np.isin(text.keys, held_out.keys))):
        raise UserError("--ptx-data holds only held-out prompts. Give it other text.")
    say(f"Mixing in {len(unseen):,} pieces of text. {text.census.summary()}")
    return unseen


def as_typed(store: dict[str, Any]) -> str:
    """A store's snapshot as --data would name it."""
    options = (f"{name}={store[name]}" for name in ("limit", "labels", "without", "flag", "until") if name in store)
    return ",".join([store["path"], *options])


def run_job(settings: TrainingSettings, build: Callable[[Job], Method]) -> Output:
    world, origin = World(settings), locate(settings.model, settings.trust_remote_code)
    check_model(settings, origin)
    chat, limit = origin.chat(settings.template), origin.length_limit(settings.max_length)
    data, extra = (Data(sources, USE_FOR[settings.stage], world) for sources in (settings.data, settings.eval_data))
    hashes = {
        "model": origin.identity,
        "data": data.hashes,
        "eval_data": extra.hashes,
        "template": digest(chat.template),
    }
    parents, reward, ptx = [origin], None, None
    if isinstance(settings, PpoSettings):
        found = [find_reward(each, settings.trust_remote_code, chat.continues_text) for each in settings.reward]
        reward = Mixture.of(found, settings.reward_weights)
        hashes["reward"] = reward.identity
        parents += reward.origins
        if settings.ptx_data:
            ptx = Data(settings.ptx_data, USE_FOR["text"], world)
            hashes["ptx_data"] = ptx.hashes
    everything = identity(settings.stage, settings, **hashes, learning_rate=settings.peak_rate)
    stores = [as_typed(source) for source in data.described() if "until" in source]
    workspace = Workspace(
        settings.out, everything, settings.overwrite, f"It read {' '.join(stores)}." if stores else ""
    )
    with claimed(workspace, parents, world) as folder:
        if isinstance(folder, Output):
            return folder
        seen = trained_prompts(parents)
        train, held_out = split(settings, chat, limit, data, extra, seen)
        say(f"{train.census.summary()} Training on {len(train):,} examples; {len(held_out):,} are held out.")
        measured = list(held_out.select(np.argsort(held_out.keys, kind="stable")[: settings.eval_limit]))
        text = text_corpus(ptx, chat, limit, settings, held_out) if ptx else None
        job = Job(origin, chat, limit, train, measured, ModelLoader(settings, world), reward, text)
        method = build(job)
        plan_memory(method, job, settings)
        steps = loop.train(method, train, settings, folder)
        findings = method.conclude()
        visited = loop.shuffled(len(train), settings.seed, 0)[: steps * settings.batch_size or None]
        details = describe(job, settings, data, extra, steps, findings)
        try:
            save(method.learners[0].network, chat, folder / DRAFT)
        except SafetensorError as error:
            raise UserError(f"The model could not be saved: {first_line(error)}. Free some space and repeat.") from None

        def finish() -> Output:
            draft = folder / DRAFT
            write_prompts(draft, np.concatenate([seen, train.keys[visited], *([text.keys] if text else [])]))
            shutil.copyfile(train.skipped, draft / "skipped.jsonl")
            if findings.samples:
                (draft / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in findings.samples))
            card = model_card(settings.stage, settings.out.resolve(), details, adapter=not settings.full)
            (draft / "README.md").write_text(card, encoding="utf-8")
            return workspace.finish(details)

        return world.once(finish)


def plan_memory(method: Method, job: Job, settings: TrainingSettings) -> None:
    trained = sum(learner.size for learner in method.learners)
    some = job.train.select(np.arange(min(len(job.train), 64)))
    for backbone in dict.fromkeys(learner.network.backbone for learner in method.learners):
        longest = max(job.train.census.tokens["max"], *(layouts.cost(each.sequences, backbone.shared) for each in some))
        if isinstance(settings, PpoSettings):
            longest += settings.responses * new_tokens(settings, job.limit)
        backbone.fit_memory(trained, min(longest, 4 * job.limit), settings.activation_checkpointing)


def describe(
    job: Job, settings: TrainingSettings, data: Data, extra: Data, steps: int, findings: Findings
) -> dict[str, Any]:
    """The stage's part of its manifest."""
    origin, reward = job.origin, job.reward
    own = {
        "stage": settings.stage,
        "out": str(settings.out.resolve()),
        "model": origin.name,
        "data": [source["path"] for source in data.described()],
        "examples": len(job.train),
        "steps": steps,
        "summary": findings.summary,
        **({"reward": reward.name, "reward_hash": reward.identity, "rewards": reward.described()} if reward else {}),
    }
    earlier = origin.manifest.get("lineage", [])
    beside = [step for each in (reward.origins if reward else []) for step in each.manifest.get("lineage", [])]
    lineage = [*earlier, *beside, own]
    quantize = "none" if settings.full else origin.quantization(settings.quantize)
    return provenance(settings, origin, quantize) | {
        "data": data.described(),
        "eval_data": extra.described(),
        "rows": job.train.census.to_json(),
        "lineage": [step for place, step in enumerate(lineage) if step not in lineage[:place]],
        "results": {"steps": steps, "examples": len(job.train), "held_out": len(job.held_out)} | findings.results,
        "summary": findings.summary,
        **({} if findings.offset is None else {"offset": findings.offset}),
    }
