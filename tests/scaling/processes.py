"""Real processes that cost no imports: each is forked from a server that has loaded torch and the stages."""

import gc
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import psutil

PATIENCE = 240  # seconds, after which a process is taken to hang
ROOT = Path(__file__).parents[2]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *(f"pipeline.algorithms.{name}" for name in ("sft", "reward", "dpo", "ppo")),
        *("pipeline.stages.stage", "pipeline.commands.sample", "pipeline.commands.evaluate"),
        *("pipeline.recipe.running", "accelerate.commands.launch"),
        *("peft", "transformers.models.llama.modeling_llama", "torch.distributed.fsdp", "pytest"),
    ]
)


class Ended(NamedTuple):
    status: int  # negative for a signal
    output: str
    value: Any


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def child(folder, environment, function, arguments):
    from pipeline import UserError

    gc.freeze()  # a collection would copy every page that it shares with the server
    os.environ.clear()
    os.environ.update(environment)
    with open(folder / "output", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        value = function(*arguments)
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(error.status)
    (folder / "value").write_bytes(pickle.dumps(value))


@contextmanager
def started(function, *arguments, count=1, environment=None):
    """Yields the processes, and a function that waits for them. Several are the ranks of one job, on loopback."""
    job = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with tempfile.TemporaryDirectory() as scratch:
        folders, processes = [Path(scratch, str(rank)) for rank in range(count)], []

        def wait():
            for process in processes:
                process.join(PATIENCE)
                assert process.exitcode is not None, "It hangs:\n" + "".join(map(output, folders))
            return [
                Ended(process.exitcode, output(folder), pickle.loads(path.read_bytes()) if path.exists() else None)
                for process, folder in zip(processes, folders, strict=True)
                for path in [folder / "value"]
            ]

        def output(folder):
            return (folder / "output").read_text() if (folder / "output").exists() else ""

        try:
            for rank, folder in enumerate(folders):
                folder.mkdir()
                own = (job | {"RANK": rank, "LOCAL_RANK": rank} if count > 1 else {}) | (environment or {})
                variables = dict(os.environ) | {name: str(value) for name, value in own.items()}
                processes.append(FORKS.Process(target=child, args=(folder, variables, function, arguments)))
                processes[-1].start()
            yield processes, wait
        finally:
            for process in processes:
                process.kill()


def forked(function, *arguments, **options):
    with started(function, *arguments, **options) as (_, wait):
        return wait()


def succeeded(function, *arguments, **options):
    """Each process's value."""
    ended = forked(function, *arguments, **options)
    assert not any(each.status for each in ended), "\n".join(each.output for each in ended)
    return [each.value for each in ended]


def signal_at(target, call, kind, rank=0):
    """Make this process send itself a real signal as it enters `module:Class.function` for the `call`th time."""
    place, _, name = target.replace(":", ":.", 1).rpartition(".")
    owner, calls = resolve_name(place.replace(":.", ":")), []
    original = getattr(owner, name)

    @wraps(original)
    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == call and int(os.environ.get("RANK", 0)) == rank:
            os.kill(os.getpid(), kind)
        return original(*arguments, **options)

    setattr(owner, name, counted)


@contextmanager
def command(*arguments, log):
    """`python -m ...` with its messages in the file `log`. Neither it nor its children outlast the block."""
    with open(log, "w") as errors:
        words = [sys.executable, "-m", *map(str, arguments)]
        process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, text=True, cwd=ROOT)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()
        process.stdout.close()
