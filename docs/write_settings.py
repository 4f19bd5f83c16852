"""Writes settings.md from the settings models: python docs/write_settings.py"""

import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from pipeline.api import COMMANDS
from pipeline.cli import flag
from pipeline.settings import inference, parts

PAGE = Path(__file__).with_name("settings.md")
GROUPS = {
    "Model and data": parts.ModelAndData,
    "Output": parts.Writing,
    "Optimising": parts.Optimising,
    "Adapting": parts.Adapting,
    "Rendering": parts.Rendering,
    "Answering": inference.Answering,
    "Hardware": parts.Hardware,
}
OPENING = """\
# Settings

`python docs/write_settings.py` writes this page from the settings models, as `align COMMAND --help` does its text.
In Python, a recipe or a `--config` file, `--max-steps` is `max_steps`."""


def row(name: str, field: FieldInfo, positional: bool = False) -> str:
    default = "Required" if field.is_required() else "" if field.default in (None, [], {}) else f"`{field.default}`"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f" One of {', '.join(choices)}." if choices else ""
    return f"| `{name.upper() if positional else flag(name)}` | {default} | {field.description}{listed} |"


def table(rows: list[str]) -> str:
    return "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows])


def page() -> str:
    sections = [OPENING]
    for words, command in COMMANDS.items():
        groups = {title: group for title, group in GROUPS.items() if issubclass(command.settings, group)}
        common = {row(*each) for group in groups.values() for each in group.model_fields.items()}
        fields = command.settings.model_fields.items()
        rows = [row(name, field, name == command.settings.positional) for name, field in fields]
        links = ", ".join(f"[{title.lower()}](#{title.lower().replace(' ', '-')})" for title in groups)
        about = (inspect.getdoc(command.settings) or "") + f" It also takes: {links}." * bool(links)
        sections += [f"## align {words}", about, table([each for each in rows if each not in common])]
    for title, group in GROUPS.items():
        sections += [f"## {title}", table([row(*each) for each in group.model_fields.items()])]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
