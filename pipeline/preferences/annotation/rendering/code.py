"""Code in colours."""

import re
from collections.abc import Iterator
from functools import lru_cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from pipeline.preferences.annotation.rendering.spans import Span, styled

# A lexer may take quadratic time or worse on odd input. So only tried ones are used, on short code of a usual form.
LANGUAGES = frozenset(
    "bash c c# c++ cpp cs csharp css diff go html java javascript js json jsx kotlin php py python r ruby rust sh "  # noqa: SIM905
    "shell sql swift toml ts typescript xml yaml yml".split()
)
CODE_CHARACTERS = 6_000  # of one text's code, this much is coloured
UNLIKE_CODE = re.compile(r"^.{200}|\s{80}", re.MULTILINE)

STYLES = (
    (Token.Comment, "comment"),
    (Token.String, "string"),
    (Token.Generic.Inserted, "string"),
    (Token.Number, "number"),
    (Token.Generic.Deleted, "number"),
    (Token.Keyword, "keyword"),
    (Token.Operator.Word, "keyword"),
    *((kind, "name") for kind in (Token.Name.Function, Token.Name.Class, Token.Name.Builtin, Token.Name.Tag)),
)


@lru_cache(maxsize=len(LANGUAGES))
def lexer(language: str) -> Lexer:
    return get_lexer_by_name(language)


def colours(code: str, language: str, start: int) -> Iterator[Span]:
    """For code that stands at `start` in its text."""
    if language not in LANGUAGES or UNLIKE_CODE.search(code):
        return
    for offset, kind, token in lexer(language).get_tokens_unprocessed(code):
        style = next((style for family, style in STYLES if kind in family), None)
        if style and code.startswith(token, offset):
            yield styled(start + offset, start + offset + len(token), f"code-{style}")
