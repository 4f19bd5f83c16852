"""Changing an object, a table or the environment for the length of a `with` block."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute. A method that the owner only inherited is inherited again afterwards."""
    earlier = getattr(owner, name)
    is_inherited = callable(earlier) and name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)


@contextmanager
def replaced_entry(table: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    earlier = {key: table[key]} if key in table else {}
    table[key] = value
    try:
        yield
    finally:
        del table[key]
        table.update(earlier)
