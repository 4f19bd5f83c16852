"""Keeping transformers and bitsandbytes from fetching code, and from remarking on what we asked of them."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import transformers

from pipeline.console import is_main_process


@contextmanager
def without_messages(logger: logging.Logger, *phrases: str) -> Iterator[None]:
    """Drops the messages that contain any of these phrases. All others still reach the user."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not any(phrase in record.getMessage() for phrase in phrases)

    places: list[logging.Filterer] = [logger, *logger.handlers]  # a child logger's messages pass only the handlers
    for place in places:
        place.addFilter(is_wanted)
    try:
        yield
    finally:
        for place in places:
            place.removeFilter(is_wanted)


@contextmanager
def progress_bars_on_a_terminal() -> Iterator[None]:
    hidden = transformers.logging.is_progress_bar_enabled() and not (sys.stderr.isatty() and is_main_process())
    if hidden:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if hidden:
            transformers.logging.enable_progress_bar()


@contextmanager
def loading_weights() -> Iterator[None]:
    """Some layers fetch a kernel from the Hub as they are built, whatever `use_kernels` says.

    The report on missing and unused weights is dropped because our callers read it themselves.
    """
    bitsandbytes()
    with (
        patch.dict(os.environ, USE_HUB_KERNELS="0"),
        without_messages(transformers.logging.get_logger(), "LOAD REPORT", "USE_HUB_KERNELS"),
        progress_bars_on_a_terminal(),
    ):
        yield


def bitsandbytes() -> Any:
    """The module. On some CPUs importing it downloads and runs a kernel, and PEFT imports it for every adapter."""
    if "bitsandbytes" not in sys.modules:
        kernels = sys.modules.get("kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            with without_messages(logging.getLogger("bitsandbytes.backends.cpu.ops"), "kernels-community"):
                __import__("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            if kernels:
                sys.modules["kernels"] = kernels
    return sys.modules["bitsandbytes"]
