"""The page's script and style, which the server and the notebook's widget share."""

import hashlib
from base64 import b64encode
from functools import cache
from html import escape
from pathlib import Path

PAGE = Path(__file__).with_name("page")
PARTS = ("ranking.js", "memory.js", "view.js", "panes.js", "keys.js", "page.js")


def script(entry: str) -> str:
    """One module, as anywidget needs it: the parts, and then the entry that connects them to Python."""
    return "\n".join((PAGE / name).read_text("utf-8") for name in (*PARTS, entry))


@cache
def style() -> str:
    return "\n".join((PAGE / name).read_text("utf-8") for name in ("widget.css", "markup.css"))


def content_policy(*scripts: str) -> str:
    """A browser runs these inline scripts and no others, and loads nothing from anywhere."""
    hashes = [f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'" for text in scripts]
    allowed = " ".join(hashes) or "'none'"
    return (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )


def shell(body: str) -> str:
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8"><title>Which answer is better?</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1, interactive-widget=resizes-content">'
        '<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,">'
        f"<style>body {{ margin: 0; }}{style()}</style></head>{body}</html>"
    )


def document(script: str, project: str, role: str) -> str:
    return shell(
        f'<body data-project="{project}" data-role="{role}"><noscript>This page needs JavaScript.</noscript>'
        f'<script type="module">{script}</script></body>'
    )


def notice(text: str) -> str:
    return shell(f'<body><div class="align alone"><p class="panel notice">{escape(text)}</p></div></body>')
