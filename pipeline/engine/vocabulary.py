"""Tokens that a tokenizer has and its model has no row for, as when one is added without resizing the model."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from pipeline.errors import UserError
from pipeline.hashing import digest
from pipeline.tokenization.renderer import Chat


class BoundedChat(Chat):
    """It refuses such a token where it is used. Some published tokenizers have one that never is, for images."""

    def __init__(self, rows: int, tokenizer: Any, *given: Any, **options: Any) -> None:
        self.rows = rows
        super().__init__(tokenizer, *given, **options)
        self.require_rows([self.pad, *(token for token in self.stop_tokens if token < len(tokenizer))])

    def require_rows(self, tokens: Iterable[int]) -> None:
        if (last := max(tokens, default=0)) >= self.rows:
            raise UserError(
                f"The tokenizer of {self.tokenizer.name_or_path} gives {self.backend.id_to_token(last)} the id "
                f"{last:,}, but the model has embeddings for only {self.rows:,} tokens. Save the model after "
                "resize_token_embeddings(len(tokenizer)), or use its original tokenizer."
            )

    def encode(self, text: str) -> list[int]:
        self.require_rows(tokens := super().encode(text))
        return tokens

    @cached_property
    def fingerprint(self) -> str:
        """Data that was tokenised for a resized model is not taken from the cache."""
        return digest(super().fingerprint, self.rows)
