"""Ctrl-C and SIGTERM wait until the work in hand is saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pipeline.distributed.world import World
from pipeline.errors import Interrupted


@contextmanager
def deferred_signals(world: World) -> Iterator[Callable[[], int]]:
    """Yields a function, for all processes to call together, that gives the signal which any has received, or 0."""
    received: list[int] = []
    owner = os.getpid()

    def note(kind: int, _: Any) -> None:
        if os.getpid() != owner:  # a worker forked by a reward function, which its pool must be able to end
            signal.signal(kind, signal.SIG_DFL)
            return os.kill(os.getpid(), kind)
        by_hand = kind == signal.SIGINT and world.size == 1  # a launcher may send one signal twice
        if received and by_hand:
            raise KeyboardInterrupt
        if world.is_main and not received:
            with suppress(OSError):  # Ctrl-C also ends a `tee` that was reading this
                hint = b" Press Ctrl-C again to quit without saving." if by_hand else b""
                os.write(2, b"Saving first." + hint + b"\n")
        received.append(kind)

    kinds = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {kind: signal.signal(kind, note) for kind in kinds}
    try:
        yield lambda: max(world.gather(max(received, default=0)))
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)


@contextmanager
def uninterrupted(world: World) -> Iterator[None]:
    """For a piece of work that ends by saving itself."""
    with deferred_signals(world) as received:
        yield
        if kind := received():
            raise Interrupted("Stopped and saved. The same command continues.", kind)
