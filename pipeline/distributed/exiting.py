"""Ending a process that would live on: one that a reward's threads keep alive, or whose parent was killed."""

import os
import threading
import time
from contextlib import suppress
from typing import NoReturn

import psutil

PATIENCE = 5  # seconds for an ordinary exit
RECIPE_PROCESS = "ALIGN_RECIPE_PID"  # set by `align run` for the stages that it launches


def exit_at_once(status: int) -> NoReturn:
    """The processes that this one started end with it."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(status)


def exit_soon(status: int) -> None:
    """Python waits at exit for threads and worker processes, for ever if one of them hangs."""
    timer = threading.Timer(PATIENCE, exit_at_once, [status])
    timer.daemon = True
    timer.start()


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def exit_with(pid: int) -> None:
    """End this process when that one ends. Otherwise it would keep its GPU and its output folder."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while is_alive(process):
                time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def exit_with_recipe() -> None:
    if pid := os.environ.get(RECIPE_PROCESS):
        exit_with(int(pid))
