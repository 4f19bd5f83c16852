"""Token sequences, with the positions at which a model's result is wanted."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

Tokens = list[int]


class TokenRow(NamedTuple):
    tokens: Tokens
    at: Sequence[int]  # the positions that the caller wants a result for


def response_rows(prompt: Tokens, responses: Sequence[Tokens]) -> list[TokenRow]:
    return [TokenRow(prompt + response, range(len(prompt), len(prompt) + len(response))) for response in responses]


def whole_rows(sequences: Sequence[Tokens]) -> list[TokenRow]:
    return [TokenRow(sequence, [len(sequence) - 1]) for sequence in sequences]


def preceding(rows: Sequence[TokenRow]) -> list[TokenRow]:
    """The positions from which the rows' tokens are predicted."""
    return [TokenRow(row.tokens, [position - 1 for position in row.at]) for row in rows]


def common_length(first: Tokens, second: Tokens) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def tree_size(sequences: Sequence[Tokens]) -> int:
    """The number of tokens when each common prefix is counted once."""
    return sum(map(len, sequences)) - sum(common_length(*pair) for pair in pairwise(sorted(sequences)))
