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

import transformers

from pipeline import internals
from pipeline.console import is_main_process
from pipeline.patching import replaced, replaced_entry


@contextmanager
def without_messages(logger: logging.Logger, *phrases: str) -> Iterator[None]:
    """Drops the messages that contain any of these phrases. All others still reach the user."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not any(phrase in record.getMessage() for phrase in phrases)

    with ExitStack() as filters:
        for place in (logger, *logger.handlers):  # a child logger's messages pass only the handlers
            place.addFilter(is_wanted)
            filters.callback(place.removeFilter, is_wanted)
        yield


@contextmanager
def progress_bars_on_a_terminal() -> Iterator[None]:
    with ExitStack() as changes:
        if transformers.logging.is_progress_bar_enabled() and not (sys.stderr.isatty() and is_main_process()):
            transformers.logging.disable_progress_bar()
            changes.callback(transformers.logging.enable_progress_bar)
        yield


def refuse_kernel(*_: Any, **__: Any) -> None:
    raise FileNotFoundError("align fetches no kernel")


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Some modules download and run a kernel as they are imported or built, whatever `use_kernels` says."""
    with ExitStack() as patches:
        if find_spec("kernels"):
            _ = internals.hub_kernels  # imported first, since it would keep the stand-in for good
            patches.enter_context(replaced(import_module("kernels"), "get_kernel", refuse_kernel))
        patches.enter_context(replaced_entry(os.environ, "USE_HUB_KERNELS", "0"))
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
