"""The loop that every training stage runs.

All randomness is drawn from the seed and the step's number, so a checkpoint needs no generator's state.
"""

import time
from collections.abc import Callable
from pathlib import Path

from pipeline.console import progress
from pipeline.engine import memory
from pipeline.errors import Interrupted, UserError
from pipeline.judges.functions import RewardFailed
from pipeline.outputs.changes import PROGRESS
from pipeline.outputs.workspace import flush
from pipeline.settings.training import TrainingSettings
from pipeline.tokenization.corpus import Corpus
from pipeline.tokenization.rows import tree_size
from pipeline.training import resuming, schedule
from pipeline.training.algorithm import Algorithm, Step
from pipeline.training.metrics import recording
from pipeline.training.signals import deferred_signals

SHOWN = ("loss", "accuracy", "reward", "kl", "length")

PromptWriter = Callable[[Path, int], None]  # writes into a folder the prompts that so many steps have trained on


def save_prompts(folder: Path, steps: int, write_prompts: PromptWriter) -> None:
    """With --resume the data may change, and what it held before could not be found out then."""
    (draft := folder / PROGRESS / "draft").mkdir(parents=True, exist_ok=True)
    write_prompts(draft, steps)
    for path in list(draft.iterdir()):
        flush(path)
        path.replace(draft.parent / path.name)


def marks_of_training(algorithm: Algorithm) -> object:
    """These differ once a step has changed anything that a checkpoint holds."""
    counts = [(model.optimizer.updates, model.optimizer.dropped) for model in algorithm.models]
    return counts, algorithm.state.model_dump_json()


def train(
    algorithm: Algorithm,
    corpus: Corpus,
    settings: TrainingSettings,
    folder: Path,
    write_prompts: PromptWriter | None = None,
) -> int:
    """Returns the number of steps taken."""
    result, total = algorithm.models[0], schedule.total_steps(len(corpus), settings)
    world, device = result.backbone.world, result.backbone.device
    if not (done := resuming.resume(algorithm, folder)):
        algorithm.begin()
    saved = done

    def save(step: int) -> None:
        nonlocal saved
        if step > saved:
            if write_prompts:
                world.once(lambda: save_prompts(folder, step, write_prompts))
            resuming.save(algorithm, folder, step, settings.keep_checkpoints)
            saved = step

    def stopped(kind: int) -> Interrupted:
        if not saved:
            return Interrupted("Stopped in the first step.", kind)
        return Interrupted(f"Stopped and saved after step {saved} of {total}. The same command continues.", kind)

    memory.reset_peak(device)
    with (
        recording(folder, settings, done, world.is_main) as log,
        progress(settings.stage, total, done) as advance,
        deferred_signals(world) as received,
    ):
        while done < total and not algorithm.state.stopped:
            done, started = done + 1, time.perf_counter()
            indices, share = schedule.batch(len(corpus), done, settings), schedule.rate_share(done, total, settings)
            examples = [corpus[index] for index in indices]
            for model in algorithm.models:
                model.optimizer.set_rate(share)
            before = marks_of_training(algorithm)
            try:
                metrics = {"step": done} | algorithm.step(Step(done, indices, examples))
            except RewardFailed as failure:
                if marks_of_training(algorithm) == before:
                    save(done - 1)
                if kind := received():
                    raise stopped(kind) from None
                if saved:
                    failure.args = (f"{failure} Step {saved} is saved. Mend the reward, and go on with --resume.",)
                raise
            tokens = metrics.pop("tokens", None) or sum(tree_size(example.sequences) for example in examples)
            metrics |= {
                "learning_rate": result.optimizer.peak_rate * share,
                "tokens": tokens,
                "tokens_per_second": round(tokens / (time.perf_counter() - started), 1),
                "peak_memory_gb": round(max(world.gather(memory.peak_bytes(device))) / 1e9, 3),
            }
            log(metrics)
            last = done == total or bool(algorithm.state.stopped)  # measuring the result can take long, too
            if received() or last or done % settings.checkpoint_every == 0:
                save(done)
                if kind := received():
                    raise stopped(kind)
            advance(1, "  ".join(f"{name} {metrics[name]:.3g}" for name in SHOWN if metrics.get(name) is not None))
    if not result.optimizer.updates:
        raise UserError("No update could be applied, for the reasons above, so there is no model to save.")
    return done
