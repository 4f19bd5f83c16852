"""Keeping transformers and bitsandbytes from fetching code, and from remarking on what we asked of them."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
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
def no_hub_kernels() -> Iterator[None]:
    """Some modules download and run a kernel as they are imported or built, whatever `use_kernels` says."""
    with ExitStack() as patches:
        if find_spec("kernels"):
            import_module("transformers.integrations.hub_kernels")  # which would otherwise keep the stand-in for good
            patches.enter_context(patch("kernels.get_kernel", side_effect=FileNotFoundError("align fetches no kernel")))
        patches.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="0"))
        yield


@contextmanager
def loading_weights() -> Iterator[None]:
    """The report on missing and unused weights is dropped because our callers read it themselves."""
    bitsandbytes()
    report = without_messages(transformers.logging.get_logger(), "LOAD REPORT", "USE_HUB_KERNELS")
    with no_hub_kernels(), report, progress_bars_on_a_terminal():
        yield


@cache
def bitsandbytes() -> Any:
    """The module. On some CPUs importing it fetches a kernel, and PEFT imports it for every adapter."""
    with no_hub_kernels(), without_messages(logging.getLogger("bitsandbytes.backends.cpu.ops"), "kernels-community"):
        return import_module("bitsandbytes")
