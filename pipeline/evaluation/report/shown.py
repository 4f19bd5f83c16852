"""Prompts and responses as a report quotes them."""

from collections.abc import Sequence

from pipeline.data.group import Group
from pipeline.outputs.report import ShownAnswer, ShownPair
from pipeline.tokenization.messages import answer_text, reasoning


def shown_pair(group: Group, order: Sequence[int] = (0, 1), note: str = "") -> ShownPair:
    responses = [group.responses[index] for index in order]
    shown = [ShownAnswer(answer_text(each.message), each.finished, reasoning(each.message)) for each in responses]
    return ShownPair(group.prompt, shown, note)
