"""Python functions as rewards, called as TRL calls them."""

import asyncio
import copy
import importlib
import importlib.util
import inspect
import math
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.data.group import Group
from pipeline.data.values import show
from pipeline.errors import UserError, first_line, suggest
from pipeline.hashing import digest, digest_files

PLAIN = str | int | float | bool | tuple | None


def names_function(name: str) -> bool:
    if name.endswith(".py"):
        raise UserError(f"Name the function in {name}, as in {name}:my_reward.")
    return bool(re.fullmatch(r"(.+\.py|[\w.]+):\w+", name)) and not os.path.isdir(name)


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Report a failure by its last place in the user's code. Its prints must not mix with our results."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:  # an exit would otherwise end the run with status 0 and no model
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        user_frames = [
            frame for frame in frames if not frame.filename.startswith(("<frozen", sys.prefix, sys.base_prefix))
        ]
        place = f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""
        raise UserError(f"{what}: {type(error).__name__}: {first_line(error)}{place}.") from error


def find(name: str) -> Callable[..., Any]:
    place, _, attribute = name.rpartition(":")
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise UserError(f"The reward's file {place} does not exist. Check the path.")
    folder = str(Path(place).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    with users_code(f"The reward {name} does not load"):
        if is_file:
            spec: Any = importlib.util.spec_from_file_location(f"reward_{digest(os.path.abspath(place))[:12]}", place)
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            exec(compile(Path(place).read_bytes(), place, "exec"), vars(module))  # a cached .pyc can miss a quick edit
        else:
            module = importlib.import_module(place)
    function = getattr(module, attribute, None)
    if not callable(function):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"{place} has no function '{attribute}'. {suggest(attribute, known) if known else ''}".strip())
    return function


def identity(function: Any) -> str:
    """Changes with the function's source file, and with the plain values that it was built from."""
    if isinstance(function, partial):
        return digest(identity(function.func), function.args, function.keywords)
    code = inspect.unwrap(function) if inspect.isroutine(function) else type(function)
    values = [cell.cell_contents for cell in getattr(code, "__closure__", None) or ()]
    values += getattr(getattr(function, "__self__", function), "__dict__", {}).values()
    source = body = None
    with suppress(OSError, TypeError):
        body = inspect.getsource(code)
    with suppress(OSError, TypeError):
        source = digest_files([Path(inspect.getfile(code))])
    if body is None and (compiled := getattr(code, "__code__", None)):  # no source: defined in the REPL
        values += [compiled.co_code.hex(), *compiled.co_consts, *compiled.co_names]
    return digest(code.__qualname__, source, body, [value for value in values if isinstance(value, PLAIN)])


def call(name: str, function: Callable[..., Any], groups: Sequence[Group]) -> list[list[float | None]]:
    """Prompts and completions are strings where the data gave plain text, and lists of messages otherwise."""
    pairs = [(group, response) for group in groups for response in group.responses]
    columns = dict.fromkeys(column for group in groups for column in group.columns)
    arguments = {column: [group.columns.get(column) for group, _ in pairs] for column in columns} | {
        "prompts": [group.prompt if group.conversational else group.prompt[0]["content"] for group, _ in pairs],
        "completions": [[response.message] if group.conversational else response.text for group, response in pairs],
        "completion_ids": [list(response.tokens) for _, response in pairs],
    }
    with users_code(f"The reward {name} failed"):
        accepted = inspect.signature(function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
            arguments = {key: value for key, value in arguments.items() if key in accepted}
        result = function(**copy.deepcopy(arguments))
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
                result = thread.submit(asyncio.run, result).result()
    try:
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise UserError(
            f"The reward {name} returned {show(result)}. Return a number or None for each completion."
        ) from None
    if len(values) != len(pairs):
        raise UserError(
            f"The reward {name} returned {len(values)} values for {len(pairs)} completions. Return one each."
        )
    scores = (value if value is not None and math.isfinite(value) else None for value in values)
    return [[next(scores) for _ in group.responses] for group in groups]
