"""What the training stages have in common: check the inputs, split the data, run the loop, save the result."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from pipeline.console import say
from pipeline.errors import UserError, first_line
from pipeline.hashing import digest
from pipeline.models import layouts
from pipeline.models.chat import Chat
from pipeline.models.corpus import Corpus
from pipeline.models.encoding import ENCODERS, Example, Purpose
from pipeline.models.loading import Loader, save
from pipeline.models.origin import ADAPTER_CONFIG, Origin, locate
from pipeline.models.rewards import Reward, find_reward
from pipeline.models.world import World
from pipeline.outputs.card import model_card
from pipeline.outputs.output import Output, write_prompts
from pipeline.outputs.workspace import DRAFT, Workspace
from pipeline.settings.training import PpoSettings, Previewing, TrainingSettings
from pipeline.stages.inputs import Data, claimed, decoding, identity
from pipeline.training import loop
from pipeline.training.loop import Findings, Method
from pipeline.training.record import require_trackers

PURPOSES: dict[str, Purpose] = {"sft": "sft", "reward": "reward", "dpo": "dpo", "ppo": "generate"}
KEYS = 2**63


@dataclass(frozen=True)
class Job:
    origin: Origin
    chat: Chat
    limit: int  # tokens in a prompt and a response
    train: Corpus
    held_out: list[Example]
    loader: Loader
    reward: Reward | None


def check_model(settings: TrainingSettings, origin: Origin) -> None:
    require_trackers(settings.trackers)
    if settings.stage == "reward":
        origin.require_decoder()
    else:
        origin.require_generator()
    if origin.has_adapter:
        own = json.loads(Path(origin.own.find(ADAPTER_CONFIG) or "").read_bytes())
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
        new_tokens = decoding(settings, chat, limit).max_new_tokens
        limit -= new_tokens if isinstance(settings, PpoSettings) else 0
    purpose = PURPOSES[settings.stage]
    corpus = data.corpus(purpose, chat, limit, settings)
    if extra.sources:
        held_out = extra.corpus(purpose, chat, limit, settings)
        held_out = held_out.select(~np.isin(held_out.keys, seen))
    else:
        held_out = corpus.select((corpus.keys < int(settings.held_out * KEYS)) & ~np.isin(corpus.keys, seen))
    train = corpus.select(~np.isin(corpus.keys, held_out.keys))
    if not len(train):
        remedy = "Give --eval-data other prompts than --data" if extra.sources else "Add data, or pass --held-out 0"
        raise UserError(f"Every prompt is held out, so there is nothing to train on. {remedy}.")
    return train, held_out


def as_typed(store: dict[str, Any]) -> str:
    """A store's snapshot as --data would name it."""
    options = (f"{name}={store[name]}" for name in ("limit", "labels", "without", "until") if name in store)
    return ",".join([store["path"], *options])


def run_job(settings: TrainingSettings, build: Callable[[Job], Method]) -> Output:
    world, origin = World(settings), locate(settings.model, settings.trust_remote_code)
    check_model(settings, origin)
    chat, limit = origin.chat(settings.template), origin.length_limit(settings.max_length)
    use = ENCODERS[PURPOSES[settings.stage]][0]
    data, extra = (Data(sources, use, world) for sources in (settings.data, settings.eval_data))
    hashes = {
        "model": origin.identity,
        "data": data.hashes,
        "eval_data": extra.hashes,
        "template": digest(chat.template),
    }
    parents, reward = [origin], None
    if isinstance(settings, PpoSettings):
        reward = find_reward(settings.reward, settings.trust_remote_code, chat.continues_text)
        hashes["reward"] = reward.identity
        parents += [reward.origin] if reward.origin else []
    everything = identity(settings.stage, settings, **hashes, learning_rate=settings.peak_rate)
    stores = [as_typed(source) for source in data.described() if "until" in source]
    workspace = Workspace(
        settings.out, everything, settings.overwrite, f"It read {' '.join(stores)}." if stores else ""
    )
    with claimed(workspace, parents, world) as folder:
        if isinstance(folder, Output):
            return folder
        seen = np.concatenate([parent.trained_prompts() for parent in parents])
        train, held_out = split(settings, chat, limit, data, extra, seen)
        say(f"{train.census.summary()} Training on {len(train):,} examples; {len(held_out):,} are held out.")
        measured = list(held_out.select(np.argsort(held_out.keys, kind="stable")[: settings.eval_limit]))
        job = Job(origin, chat, limit, train, measured, Loader(settings, world), reward)
        method = build(job)
        plan_memory(method, job, settings)
        steps = loop.train(method, train, settings, folder)
        findings = method.conclude()
        visited = loop.shuffled(len(train), settings.seed, 0)[: steps * settings.batch_size]
        details = describe(job, settings, data, extra, steps, findings)
        try:
            save(method.learners[0].network, chat, folder / DRAFT)
        except SafetensorError as error:
            raise UserError(f"The model could not be saved: {first_line(error)}. Free some space and repeat.") from None

        def finish() -> Output:
            draft = folder / DRAFT
            write_prompts(draft, np.concatenate([seen, train.keys[visited]]))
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
            longest += settings.responses * decoding(settings, job.chat, job.limit).max_new_tokens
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
        **({"reward": reward.name, "reward_hash": reward.identity} if reward else {}),
    }
    earlier = origin.manifest.get("lineage", [])
    beside = reward.origin.manifest.get("lineage", []) if reward and reward.origin else []
    quantize = "none" if settings.full else origin.quantization(settings.quantize)
    return {
        "settings": settings.model_dump(mode="json"),
        "base": vars(origin.base) | {"quantize": quantize},
        "parent": {"name": origin.name, "hash": origin.identity},
        "data": data.described(),
        "eval_data": extra.described(),
        "rows": job.train.census.to_json(),
        "lineage": [*earlier, *(step for step in beside if step not in earlier), own],
        "results": {"steps": steps, "examples": len(job.train), "held_out": len(job.held_out)} | findings.results,
        "summary": findings.summary,
        **({} if findings.offset is None else {"offset": findings.offset}),
    }
