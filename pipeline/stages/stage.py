"""A training stage from start to end: check the inputs, claim the folder, run the algorithm, save the result."""

from typing import Any

import numpy as np

from pipeline.console import amount, say
from pipeline.distributed.sharding import local
from pipeline.distributed.world import World
from pipeline.engine.files.source import locate
from pipeline.engine.loading import ModelLoader
from pipeline.engine.memory.planning import plan_memory
from pipeline.hashing import digest
from pipeline.judges.mixture import Mixture
from pipeline.judges.rewards import find_reward
from pipeline.outputs.changes import progress_of
from pipeline.outputs.output import CURVES, ROLLOUTS, WATCHED, Output, trained_prompts
from pipeline.outputs.work_files import saved_step
from pipeline.outputs.workspace import Workspace
from pipeline.running.inputs import claimed
from pipeline.settings.parts import Generating
from pipeline.settings.training import TrainingSettings
from pipeline.stages.preparing import check_model, split, text_corpus
from pipeline.stages.publishing import Publisher
from pipeline.stages.stage_data import identify
from pipeline.training import loop
from pipeline.training.algorithm import Algorithm, Needs
from pipeline.training.choices import Choices
from pipeline.training.job import Job
from pipeline.training.watch_plan import WatchPlan, plan_watches
from pipeline.training.watching import Watcher

FEW_STEPS = 12


def run_stage(method: Any, settings: TrainingSettings) -> Output:
    """`method` is a subclass of Algorithm."""
    world, source = World(settings), locate(settings.model, settings.trust_remote_code)
    needs: Needs = method.needs(settings)
    check_model(settings, source)
    chat = source.chat(settings.template).with_defaults(settings.chat_template_kwargs, settings.system_prompt)
    rewards = [find_reward(name, settings.trust_remote_code, chat.continues_text) for name in needs.rewards]
    reward = Mixture.of(rewards, needs.reward_weights) if rewards else None
    parents = [source, *(reward.sources if reward else [])]
    hashes = {"model": source.identity, "template": digest(chat.template)}
    if reward:
        hashes["reward"] = reward.identity
    judge = None
    if needs.watch_judge:
        judge = find_reward(needs.watch_judge, settings.trust_remote_code, chat.continues_text)
        hashes["watch_judge"] = judge.identity
    settings, inputs, record = identify(settings, needs, hashes, world)
    if method.takes_steps:
        record["logs"] = [WATCHED, CURVES, *([ROLLOUTS] if needs.responses else [])]
    data, eval_data, limit = inputs.train, inputs.held_out, source.length_limit(settings.max_length)
    workspace = Workspace(settings.out, record, settings.overwrite, resume=settings.resume)
    models = [*parents, *([judge.source] if judge and judge.source else [])]
    with claimed(workspace, models, world) as folder:
        if isinstance(folder, Output):
            return folder
        seen = trained_prompts([*(parent.output for parent in parents), progress_of(folder)])
        from_format_1 = bool(saved_step(folder)) and not progress_of(folder)
        train, held_out = split(settings, needs, chat, limit, data, eval_data, seen, from_format_1)
        say(f"{train.stats.summary()} Training on {amount(len(train), 'example')}, with {len(held_out):,} held out.")
        measured = list(held_out.select(np.argsort(held_out.keys, kind="stable")[: settings.eval_limit]))
        texts = {name: text_corpus(name, text, chat, limit, settings, held_out) for name, text in inputs.texts.items()}
        loader, choices = ModelLoader(settings, world), Choices(folder, world)
        job = Job(settings, source, chat, limit, train, measured, reward, texts, loader, folder, choices, judge)
        algorithm: Algorithm = method(settings, job)
        fit_memory(algorithm, job, needs)
        publisher = Publisher(job, inputs, workspace, folder, seen)
        if not algorithm.takes_steps:
            return publisher.result(algorithm, 0, algorithm.conclude())

        say(str(job.schedule))
        watcher = new_watcher(algorithm, job)
        steps = loop.train(algorithm, job, watcher, publisher)
        kept = watcher.finish(algorithm.steps_in_weights(steps), job.schedule.steps)
        findings = algorithm.conclude()
        if "kept_step" in findings.results:  # its last measurement made it go back, so the watcher's choice is gone
            kept = kept._replace(summary=[])
        results, summary = kept.results | findings.results, [*findings.summary, *kept.summary, *few_steps(job)]
        return publisher.result(algorithm, steps, findings._replace(results=results, summary=summary))


def new_watcher(algorithm: Algorithm, job: Job) -> Watcher:
    on_cpu, held_out = algorithm.models[0].backbone.device.type == "cpu", job.held_out

    def plan() -> dict[str, int]:
        return plan_watches(job.settings, job.schedule.steps, len(held_out), algorithm.workload(), on_cpu)._asdict()

    chosen = WatchPlan(**job.choices.choose("watching", plan))
    rewards = digest([getattr(judge, "identity", None) for judge in (job.reward, job.watch_judge)])
    return Watcher(algorithm, chosen, job.settings.keep == "best", job.held_out_hash, rewards)


def few_steps(job: Job) -> list[str]:
    if job.schedule.steps >= FEW_STEPS:
        return []
    return [f"A run of fewer than {FEW_STEPS} steps may be too short to change a model. Add data or steps."]


def fit_memory(algorithm: Algorithm, job: Job, needs: Needs) -> None:
    """Plans each trained model's passes again, now that all models are loaded and the data is known."""
    settings = job.settings
    trained = sum(local(weight).nbytes for model in algorithm.models for weight in model.parameters().values())
    # Gradients are as large as the weights. Adam's state is twice that, or half in 8 bits.
    reserved = 3 * trained if settings.optimizer == "adamw" else 3 * trained // 2
    sampled = needs.responses * job.decoding(settings).max_new_tokens if isinstance(settings, Generating) else 0
    examples = list(job.train.select(np.arange(min(len(job.train), 64))))
    for model in algorithm.models:
        longest = max(job.train.stats.tokens["max"], *model.costs(examples, lambda example: example.sequences))
        longest = min(longest + sampled, 4 * job.limit)
        plan_memory(model.backbone, settings.token_budget, reserved, longest, settings.activation_checkpointing)
