"""The hashes by which earlier releases recorded a plain function. Any other kind of function counts as changed.

Up to 0.2.0 (format 1), the hash covered only the function's own file. Where that left out helper modules or defaults,
0.3.0 (format 2) wrote a pair, `FULL-OWN`. Both take the function to compute, so they are noted when it is found, which
is before any record is compared with it.
"""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from pipeline.hashing import digest

earlier: dict[str, tuple[str, str]] = {}  # by today's hash: OWN and FULL


def note_function(identity: str, function: FunctionType, own_file: str, helpers: Sequence[str]) -> None:
    name, source = function.__qualname__, inspect.getsource(function)
    own = full = digest(name, own_file, source, [])
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    if helpers or defaults:
        simple = {key: digest(value) for key, value in defaults.items() if isinstance(value, str | int | float | None)}
        code = [name, ast.unparse(ast.parse(textwrap.dedent(source))), simple]
        full = digest([digest("function", code)], sorted([own_file, *helpers]))
    note(identity, own, full)
    note(digest(identity), digest(own), digest(full))  # as the judge of a comparison


def note_mixture(identity: str, parts: Sequence[str], weights: Sequence[float]) -> None:
    own, full = zip(*(earlier.get(part, (part, part)) for part in parts), strict=True)
    note(identity, digest(own, weights), digest(full, weights))


def note(identity: str, own: str, full: str) -> None:
    earlier.pop(identity, None)  # versions that differ only in a helper share OWN, and the latest must come last
    earlier[identity] = own, full


def in_format_2(identity: str) -> str:
    own, full = earlier.get(identity, (identity, identity))
    return own if own == full else f"{full}-{own}"


def with_todays_hashes(record: dict[str, Any]) -> Any:
    todays = {own if record["format"] == 1 else full: identity for identity, (own, full) in earlier.items()}
    hashes = re.compile(r'"([0-9a-f]{64})(-[0-9a-f]{64})?"')
    return json.loads(hashes.sub(lambda found: f'"{todays.get(found[1], found[1])}"', json.dumps(record)))
