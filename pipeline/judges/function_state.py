"""Which variables a function changes as it runs, such as a counter, a log or a memo. They are read from its source."""

import ast
import inspect
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType
from typing import NamedTuple

ADDING = {"append", "appendleft", "extend", "insert", "add", "update", "write"}
ADDING_AND_READING = {"setdefault", "pop", "popleft", "popitem", "clear"}


class Usage(NamedTuple):
    """Variables as they are written in the source: `calls`, or `self.calls`."""

    read: set[str]
    changed: set[str]


def definitions(function: FunctionType) -> list[ast.AST]:
    """The function's syntax tree. There are none if its source is lost, and several if lambdas share its line."""
    with suppress(OSError, TypeError, SyntaxError):
        return [
            node
            for node in ast.walk(ast.parse("".join(inspect.findsource(function.__code__)[0])))
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
            and min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            == function.__code__.co_firstlineno
        ]
    return []


def container(node: ast.expr) -> ast.expr:
    """`table` of `table[a][b]`."""
    return container(node.value) if isinstance(node, ast.Subscript) else node


def usage(trees: Iterable[ast.AST]) -> Usage:
    nodes = [node for tree in trees for node in ast.walk(tree)]
    written: list[ast.expr] = []
    also_read: list[ast.expr] = []
    for node in nodes:
        match node:
            case ast.Name(ctx=context) | ast.Attribute(ctx=context) | ast.Subscript(ctx=context):
                if not isinstance(context, ast.Load):
                    written.append(container(node))
            case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in ADDING:
                written.append(container(target))
            case ast.Call(ast.Attribute(target, method)) if method in ADDING | ADDING_AND_READING:
                also_read.append(container(target))
    variables = [node for node in nodes if isinstance(node, ast.Name | ast.Attribute)]
    read = {ast.unparse(node) for node in variables if node not in written}
    return Usage(read, {ast.unparse(node) for node in written + also_read})
