"""Prompts and responses as a report quotes them."""

from collections.abc import Sequence

from pipeline.console import Json
from pipeline.data.group import Group, Response
from pipeline.tokenization.messages import answer_text, reasoning


def shown_response(response: Response) -> Json:
    shown = {"text": answer_text(response.message), "finished": response.finished}
    return shown | ({"reasoning": thought} if (thought := reasoning(response.message)) else {})


def shown_pair(group: Group, order: Sequence[int] = (0, 1), note: str = "") -> Json:
    shown = {"prompt": group.prompt, "responses": [shown_response(group.responses[index]) for index in order]}
    return shown | ({"note": note} if note else {})
