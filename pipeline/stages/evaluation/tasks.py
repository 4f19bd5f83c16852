"""Standard benchmarks, through lm-eval."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, first_line, suggest
from pipeline.hashing import digest_files
from pipeline.models.loading import Loader
from pipeline.models.world import World
from pipeline.settings.parts import Hardware
from pipeline.settings.using import EvalSettings
from pipeline.stages.evaluation.journal import Journal
from pipeline.stages.prompts import Speaker


def task_files(settings: EvalSettings) -> str | None:
    folder = settings.task_folder
    if folder and not folder.is_dir():
        raise UserError(f"The task folder {folder} does not exist. Check --task-folder.")
    found = [path for path in sorted(folder.rglob("*")) if "__pycache__" not in path.parts] if folder else []
    return digest_files(filter(Path.is_file, found)) if folder else None


def find_tasks(settings: EvalSettings, world: World) -> Any:
    if not find_spec("lm_eval"):
        raise UserError('--tasks needs lm-eval. Install it with `pip install ".[tasks]"` in the checkout.')
    if world.sharded:
        raise UserError("lm-eval cannot run a sharded model. Launch --tasks with one process, or with DDP.")
    from lm_eval.tasks import TaskManager

    folder = settings.task_folder and str(settings.task_folder)
    # Indexing the tasks that come with lm-eval takes seconds, so one's own are tried alone first.
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(settings.tasks) <= set(manager.all_tasks):
        manager = TaskManager(include_path=folder)
    for name in settings.tasks:
        if name not in manager.all_tasks:
            raise UserError(f"lm-eval has no task '{name}'. {suggest(name, manager.all_tasks)[:300]}")
    return manager


def run_tasks(speaker: Speaker, settings: EvalSettings, manager: Any, journal: Journal) -> dict[str, Any]:
    """Each figure by "task metric", with its standard error. The model answers through its chat template."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    world, origin = journal.world, speaker.origin
    hardware = Hardware(**{name: getattr(settings, name) for name in Hardware.model_fields} | {"layout": "plain"})
    loader = Loader(hardware, world)

    def evaluate(task: str) -> dict[str, Any]:
        model = loader.frozen(origin).backbone.model
        model.generation_config.eos_token_id = speaker.chat.stop_tokens
        try:
            with loader.frozen(origin).active():
                found = simple_evaluate(
                    HFLM(model, backend="causal", tokenizer=speaker.chat.tokenizer, batch_size=8),
                    tasks=[task],
                    task_manager=manager,
                    num_fewshot=settings.fewshot,
                    limit=settings.task_limit,
                    system_instruction=settings.system_prompt,
                    apply_chat_template=not speaker.chat.continues_text,
                    fewshot_as_multiturn=not speaker.chat.continues_text,
                    log_samples=False,
                )["results"]
        except Exception as error:  # a task brings its own data, code and dependencies
            raise UserError(f"The task {task} failed: {type(error).__name__}: {first_line(error)}") from error
        figures = {}
        for name, metrics in ({task: found[task]} if task in found else found).items():
            for key, value in metrics.items():
                metric, _, kind = key.partition(",")
                if kind and not metric.endswith("_stderr") and isinstance(value, int | float):
                    error_bar = metrics.get(f"{metric}_stderr,{kind}")
                    label = f"{name} {metric}" + f" ({kind})" * (kind != "none")
                    figures[label] = {"value": value, "stderr": error_bar if isinstance(error_bar, float) else None}
        return figures

    how = settings.fewshot, settings.task_limit, settings.system_prompt, task_files(settings)
    key = origin.identity, loader.key(origin), speaker.chat.fingerprint, how
    one_by_one = Journal(world, 1)
    parts = one_by_one.map(
        f"tasks of {origin.name}",
        key,
        settings.tasks,
        lambda own: world.spread(own, [1], lambda mine: list(map(evaluate, mine))),
    )
    return {label: figure for part in parts for label, figure in part.items()}
