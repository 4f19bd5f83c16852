"""The loop that every training stage runs.

All randomness is drawn from the seed and the step's number, so a checkpoint needs no generator's state.
"""

import time
from typing import Any

from pipeline.console import progress
from pipeline.engine import memory
from pipeline.errors import Interrupted, UserError
from pipeline.judges.functions import RewardFailed
from pipeline.outputs.snapshots import remove_snapshots
from pipeline.running.signals import deferred_signals
from pipeline.tokenization.rows import tree_size
from pipeline.training import resuming
from pipeline.training.algorithm import Algorithm, Step
from pipeline.training.job import Job
from pipeline.training.metrics import recording, shown
from pipeline.training.watching import Watcher


def marks_of_training(algorithm: Algorithm) -> object:
    """These differ once a step has changed anything that a checkpoint holds."""
    counts = [(model.optimizer.updates, model.optimizer.dropped) for model in algorithm.models]
    return counts, algorithm.state.model_dump_json()


def take_step(algorithm: Algorithm, job: Job, number: int) -> dict[str, Any]:
    """Returns the step's metrics."""
    result, started = algorithm.models[0], time.perf_counter()
    indices, share = job.schedule.batch(number), job.schedule.rate_share(number)
    examples = [job.train[index] for index in indices]
    for model in algorithm.models:
        model.optimizer.set_rate(share)
    metrics = {"step": number} | algorithm.step(Step(number, indices, examples))
    tokens = metrics.pop("tokens", None) or sum(tree_size(example.sequences) for example in examples)
    return metrics | {
        "learning_rate": result.optimizer.peak_rate * share,
        "tokens": tokens,
        "tokens_per_second": round(tokens / (time.perf_counter() - started), 1),
        "peak_memory_gb": round(max(job.loader.world.gather(memory.peak_bytes(result.backbone.device))) / 1e9, 3),
    }


def train(algorithm: Algorithm, job: Job, watcher: Watcher, publisher: Any) -> int:
    """Returns the number of steps taken."""
    settings, total, world, folder = job.settings, job.schedule.steps, job.loader.world, publisher.folder
    if not (done := resuming.resume(algorithm, watcher, folder)):
        algorithm.state.begun_on = job.held_out_hash
        algorithm.begin()
    saved = done

    def save() -> None:
        nonlocal saved
        if done > saved:
            world.once(lambda: publisher.save_prompts(done))
            resuming.save(algorithm, watcher, folder, done, settings.keep_checkpoints)
            saved = done

    def obey_signals() -> None:
        if kind := received():
            save()
            if not saved:
                raise Interrupted("Stopped in the first step.", kind) from None
            raise Interrupted(f"Stopped and saved after step {saved} of {total}. The same command continues.", kind)

    def is_over() -> bool:
        return done >= total or bool(algorithm.state.stopped) or watcher.gave_up

    def watch() -> None:
        step, started = algorithm.steps_in_weights(done), time.perf_counter()
        if watcher.is_due(step, is_over()):
            seen = watcher.watch(step, is_over())
            log.watched(seen, done, time.perf_counter() - started)
            if step and settings.snapshots:
                publisher.snapshot(algorithm, seen)
            if done:
                obey_signals()

    memory.reset_peak(algorithm.models[0].backbone.device)
    world.once(lambda: remove_snapshots(folder, but=[watch.step for watch in watcher.state.history]))
    with (
        recording(folder, settings, done, len(watcher.state.history), world.is_main) as log,
        progress(settings.stage, total, done) as advance,
        deferred_signals(world) as received,
    ):
        while True:
            before = marks_of_training(algorithm)
            try:
                watch()
                if is_over():
                    break
                metrics = take_step(algorithm, job, done + 1)
            except RewardFailed as failure:
                if marks_of_training(algorithm) != before:
                    done = saved  # half a step cannot be saved
                save()
                obey_signals()
                if saved:
                    failure.args = (f"{failure} Step {saved} is saved. Mend the reward, and go on with --resume.",)
                raise
            done += 1
            log.step(metrics)
            if is_over() or done % settings.checkpoint_every == 0:  # measuring the result can take long, too
                save()
            obey_signals()
            advance(1, shown(metrics))
        save()
    if not algorithm.models[0].optimizer.updates:
        raise UserError("No update could be applied, for the reasons above, so there is no model to save.")
    return done
