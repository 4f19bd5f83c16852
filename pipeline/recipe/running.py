"""Run a recipe's stages, here or through `accelerate launch`."""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml

from pipeline.addresses import Address
from pipeline.console import OUTCOME, Result, say
from pipeline.distributed.parents import RECIPE_PROCESS
from pipeline.errors import Interrupted, Refused, UserError, Waiting, suggest
from pipeline.outputs.output import read_output
from pipeline.outputs.ownership import owned
from pipeline.preferences.store.waiting import require_rankings
from pipeline.recipe.checking import check
from pipeline.recipe.ownership import ownership
from pipeline.recipe.reading import Stage, about, read_recipe
from pipeline.settings.inference import RunSettings
from pipeline.settings.parsing import read_yaml
from pipeline.settings.training import TrainingSettings

LAUNCHED = ("sft", "reward", "dpo", "kto", "ppo", "sample", "eval")
# Seconds that the launcher waits after a signal before it kills a stage. Its default, 30, is less than one step of a
# large model.
SAVING_TIME = 600


def launcher(options: dict[str, Any]) -> list[str]:
    from accelerate.commands.launch import launch_command_parser

    known = vars(launch_command_parser().parse_args(["script"]))
    flags = []
    for name, value in options.items():
        if name not in known:
            raise UserError(f"`accelerate launch` has no option '{name}'. {suggest(name, known)}")
        if value is not False:
            flags += [f"--{name}"] if value is True and isinstance(known[name], bool) else [f"--{name}", str(value)]
    if "config_file" in options and not os.path.isfile(options["config_file"]):
        raise UserError(f"The launch's config_file {options['config_file']} does not exist. Check the path.")
    if not isinstance(processes := options.get("num_processes", 1), int):
        raise UserError(f"The launch's num_processes must be a whole number, not {processes!r}.")
    configured = read_yaml(Path(options["config_file"])) if "config_file" in options else {}
    if (configured | options).get("num_machines", 1) != 1:
        raise UserError("A recipe runs on one machine. On several, launch each stage as docs/scaling.md shows.")
    if processes > 1 and (options.get("cpu") or configured.get("distributed_type") == "MULTI_CPU"):
        raise UserError("With `cpu`, Accelerate starts one process only. Put `device: cpu` under `shared` instead.")
    if processes > 1 and not options.keys() & {"config_file", "multi_gpu", "use_fsdp"}:
        flags.append("--multi_gpu")  # which means several processes, with or without GPUs
    if "main_process_port" not in configured | options:
        flags += ["--main_process_port", "0"]  # a free one, so that two recipes can share a machine
    if "quiet" in known and "quiet" not in options:
        flags.append("--quiet")  # no traceback of the launcher's after a stage's own message
    return [sys.executable, "-m", "accelerate.commands.launch", *flags, "-m", "pipeline"]


def with_secrets(value: Any) -> Any:
    """Settings as plain values, with each address whole."""
    if isinstance(value, dict):
        return {name: with_secrets(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_secrets(item) for item in value]
    return value.whole if isinstance(value, Address) else os.fspath(value) if isinstance(value, Path) else value


def launch(stage: Stage, command: list[str]) -> Any:
    """Settings go through a private file, since a command line would show a store's password to everyone."""
    values = with_secrets(stage.settings.model_dump(exclude_unset=True))
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "stage.yaml")).write_text(yaml.safe_dump(values))
        note_file = Path(folder, "outcome.json")
        environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SAVING_TIME), **os.environ, OUTCOME: str(note_file)}
        environment[RECIPE_PROCESS] = str(os.getpid())
        arguments = [*command, stage.command.words, "--config", str(config)]
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, env=environment)
        received = []

        def note(kind: int, _: Any) -> None:
            """Ctrl-C reaches the launcher from the terminal. SIGTERM is passed on. Both wait for the stage to save."""
            received.append(kind)
            if kind == signal.SIGTERM:
                process.terminate()

        previous = {kind: signal.signal(kind, note) for kind in (signal.SIGINT, signal.SIGTERM)}
        try:
            process.wait()
        finally:
            for kind, handler in previous.items():
                signal.signal(kind, handler)
        outcome = json.loads(note_file.read_bytes()) if note_file.exists() else {}
    if outcome.get("status") == Waiting.status:
        raise Waiting("it waits for people, as said above.")
    if outcome.get("status") == Refused.status:
        raise Refused("its --require is not met, as said above.", read_output(Path(values["out"])))
    if received:
        raise Interrupted("stopped. The same command continues.", received[0])
    if process.returncode:
        raise UserError("the launch did not finish, for the reason above. The same command continues from there.")
    return (read_output(Path(values["out"])) if "out" in values else None) or Result(**outcome)


def left_to_people(stage: Stage, earlier: list[Stage]) -> list[str]:
    """The stores whose rankings this stage learns from, where the last stage to touch them only sampled."""
    if not isinstance(stage.settings, TrainingSettings) or stage.settings.stage == "ppo":
        return []
    last = {previous.result: previous.command.words for previous in earlier}
    return [source.path for source in stage.settings.data if last.get(source.path) == "sample" and source.until is None]


def run_stage(recipe: Path, stage: Stage, earlier: list[Stage], later: list[Stage], command: list[str] | None) -> Any:
    with about(stage.name), owned(ownership(recipe, stage, later)):
        for store in left_to_people(stage, earlier):
            require_rankings(store, any_will_do=not stage.round)
        if command and stage.command.words in LAUNCHED:
            result = launch(stage, command)
        else:
            result = stage.command.run(stage.settings)
    gc.collect()  # hooks keep a model in a reference cycle, and the next stage needs its memory
    return result


def run(settings: RunSettings) -> Result:
    recipe = read_recipe(settings)
    command = launcher(recipe.launch) if recipe.launch else None
    if "RANK" in os.environ:
        raise UserError(
            "align run starts the processes itself. Run it without a launcher, and give the recipe `launch:`."
        )
    check(recipe)
    names = [stage.name for stage in recipe.stages]
    if settings.check:
        return Result(f"{settings.recipe} is valid: {', '.join(names)}.", {"stages": names})
    if not command and (cards := torch.cuda.device_count()) > 1:
        say(f"One of {cards} GPUs is used. For all: --set launch.num_processes={cards}")
    results: dict[str, Any] = {}
    closing: list[str] = []  # verdicts are kept for the end, where they are seen
    for place, stage in enumerate(recipe.stages, 1):
        say(f"\n[{place}/{len(names)}] {stage.name}")
        try:
            result = run_stage(settings.recipe, stage, recipe.stages[: place - 1], recipe.stages[place:], command)
        except Waiting:
            for text in closing:
                say(f"\n{text}\n")
            raise
        except Refused as refusal:
            results[stage.name] = refusal.result.to_json()
            so_far = Result("\n\n".join([*closing, str(refusal.result)]), results)
            not_run = f" Not run: {', '.join(names[place:])}." if names[place:] else ""
            raise Refused(f"{refusal}{not_run}", so_far) from None
        results[stage.name] = result.to_json()
        if stage.command.words in ("eval", "export") or place == len(names):
            closing.append(str(result))
        else:
            say(str(result))
    say("")
    return Result("\n\n".join(closing), results)
