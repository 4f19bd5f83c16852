"""Ending a process that was told to stop, when a reward's threads or processes would keep it alive."""

import os
import threading
from contextlib import suppress
from typing import NoReturn

import psutil

PATIENCE = 5  # seconds for an ordinary exit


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
