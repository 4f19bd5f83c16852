"""A default system prompt, kept as the first line of a chat template so that whatever loads the model applies it.

Our own renderer leaves that line out, and adds the message itself.
"""

import json
import re

from pipeline.tokenization.template_kwargs import literal

HAS_NONE = '{% if messages and messages[0]["role"] not in ["system", "developer"] %}'
MESSAGE = '[{"role": "system", "content": default_system_prompt}] + messages'
# For a template that shows no system message, as in `fold_system`.
FOLDED = '[{"role": "user", "content": default_system_prompt + "\\n\\n" + messages[0]["content"]}] + messages[1:]'
LINE = re.compile(r'\{% set default_system_prompt = ("(?:[^"\\]|\\.)*") %\}[^\n]*\{# system_prompt #\}\n')


def split_system_prompt(template: str) -> tuple[str, str]:
    """The default system prompt or "", and the template without it."""
    line = LINE.match(template)
    return (json.loads(line[1]), template[line.end() :]) if line else ("", template)


def with_system_prompt(template: str, text: str, shows_system: bool) -> str:
    """The text is a string literal there, so nothing in it is read as Jinja."""
    if not text:
        return template
    adding = f"{HAS_NONE}{{% set messages = {MESSAGE if shows_system else FOLDED} %}}{{% endif %}}"
    return f"{{% set default_system_prompt = {literal(text)} %}}{adding}{{# system_prompt #}}\n{template}"
