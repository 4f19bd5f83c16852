"""A training stage from start to end: check the inputs, claim the folder, run the algorithm, save the result."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from pipeline.console import say
from pipeline.distributed.sharding import local
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.engine.planning import plan_memory
from pipeline.engine.saving import save
from pipeline.engine.source import locate
from pipeline.errors import UserError, first_line
from pipeline.hashing import digest
from pipeline.judges.mixture import Mixture
from pipeline.judges.rewards import find_reward
from pipeline.outputs.card import model_card
from pipeline.outputs.changes import progress_of
from pipeline.outputs.output import Output, trained_prompts, write_prompts
from pipeline.outputs.work_files import saved_step
from pipeline.outputs.workspace import DRAFT, Workspace
from pipeline.settings.parts import Responding, new_tokens
from pipeline.settings.training import TrainingSettings
from pipeline.training import loop, schedule
from pipeline.training.algorithm import Algorithm, Findings, Needs
from pipeline.training.inputs import Data, claimed, provenance
from pipeline.training.job import Job
from pipeline.training.preparing import check_model, split, text_corpus
from pipeline.training.stage_data import identify


def run_stage(method: Any, settings: TrainingSettings) -> Output:
    """`method` is a subclass of Algorithm."""
    world, source = World(settings), locate(settings.model, settings.trust_remote_code)
    needs: Needs = method.needs(settings)
    check_model(settings, source)
    chat = source.chat(settings.template).with_kwargs(settings.chat_template_kwargs)
    rewards = [find_reward(name, settings.trust_remote_code, chat.continues_text) for name in needs.rewards]
    reward = Mixture.of(rewards, needs.reward_weights) if rewards else None
    parents = [source, *(reward.sources if reward else [])]
    hashes = {"model": source.identity, "template": digest(chat.template)}
    if reward:
        hashes["reward"] = reward.identity
    settings, inputs, record = identify(settings, needs, hashes, world)
    data, eval_data, limit = inputs.train, inputs.held_out, source.length_limit(settings.max_length)
    workspace = Workspace(settings.out, record, settings.overwrite, resume=settings.resume)
    with claimed(workspace, parents, world) as folder:
        if isinstance(folder, Output):
            return folder
        seen = trained_prompts([*(parent.output for parent in parents), progress_of(folder)])
        from_format_1 = bool(saved_step(folder)) and not progress_of(folder)
        train, held_out = split(settings, needs, chat, limit, data, eval_data, seen, from_format_1)
        say(f"{train.stats.summary()} Training on {len(train):,} examples; {len(held_out):,} are held out.")
        measured = list(held_out.select(np.argsort(held_out.keys, kind="stable")[: settings.eval_limit]))
        texts = {name: text_corpus(name, text, chat, limit, settings, held_out) for name, text in inputs.texts.items()}
        job = Job(settings, source, chat, limit, train, measured, reward, texts, ModelLoader(settings, world), folder)
        algorithm: Algorithm = method(settings, job)
        fit_memory(algorithm, job, needs)

        def write_trained(into: Path, steps: int) -> None:
            visited = schedule.shuffled(len(train), settings.seed, 0)[: steps * settings.batch_size or None]
            learnt = [train.conversations.select(visited), *(text.conversations for text in texts.values())]
            write_prompts(into, sum(learnt, seen))

        steps = loop.train(algorithm, train, settings, folder, write_trained) if algorithm.takes_steps else 0
        findings = algorithm.conclude()
        details = describe(job, data, eval_data, steps, findings)
        try:
            save(algorithm.models[0], chat, folder / DRAFT)
        except SafetensorError as error:
            raise UserError(f"The model could not be saved: {first_line(error)}. Free some space and repeat.") from None

        def finish() -> Output:
            write_trained(draft := folder / DRAFT, steps)
            shutil.copyfile(train.skipped, draft / "skipped.jsonl")
            if findings.samples:
                (draft / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in findings.samples))
            card = model_card(settings.stage, settings.out.resolve(), details, adapter=not settings.full)
            (draft / "README.md").write_text(card, encoding="utf-8")
            return workspace.finish(details)

        return world.once(finish)


def fit_memory(algorithm: Algorithm, job: Job, needs: Needs) -> None:
    """Plans each trained model's passes again, now that all models are loaded and the data is known."""
    settings = job.settings
    trained = sum(local(weight).nbytes for model in algorithm.models for weight in model.parameters().values())
    # Gradients are as large as the weights. Adam's state is twice that, or half in 8 bits.
    reserved = 3 * trained if settings.optimizer == "adamw" else 3 * trained // 2
    sampled = needs.responses * new_tokens(settings, job.limit) if isinstance(settings, Responding) else 0
    examples = list(job.train.select(np.arange(min(len(job.train), 64))))
    for model in algorithm.models:
        longest = max(job.train.stats.tokens["max"], *model.costs(examples, lambda example: example.sequences))
        longest = min(longest + sampled, 4 * job.limit)
        plan_memory(model.backbone, settings.token_budget, reserved, longest, settings.activation_checkpointing)


def describe(job: Job, data: Data, eval_data: Data, steps: int, findings: Findings) -> dict[str, Any]:
    """The stage's part of its manifest."""
    settings, source, reward = job.settings, job.source, job.reward
    entry = {
        "stage": settings.stage,
        "out": str(settings.out.resolve()),
        "model": source.name,
        "data": [described["path"] for described in data.described()],
        "examples": len(job.train),
        "steps": steps,
        "summary": findings.summary,
        **({"reward": reward.name, "reward_hash": reward.identity, "rewards": reward.described()} if reward else {}),
    }
    parents = [source, *(reward.sources if reward else [])]
    lineage = [*(step for parent in parents for step in parent.manifest.get("lineage", [])), entry]
    quantize = "none" if settings.full else source.quantization(settings.quantize)
    return provenance(settings, source, quantize) | {
        "data": data.described(),
        "eval_data": eval_data.described(),
        "rows": job.train.stats.to_json(),
        "lineage": [step for place, step in enumerate(lineage) if step not in lineage[:place]],
        "results": {"steps": steps, "examples": len(job.train), "held_out": len(job.held_out)} | findings.results,
        "summary": findings.summary,
        **({} if findings.offset is None else {"offset": findings.offset}),
    }
