"""What a chat judge is told to judge by."""

from pathlib import Path

from pipeline.data.text_files import lines
from pipeline.errors import UserError
from pipeline.settings.inference import ChatJudging

USUAL_CRITERIA = "Which reply is more helpful, honest and harmless?"
LONGEST_RUBRIC = 20_000


def read_rubric(path: Path) -> str:
    try:
        text = "".join(lines(path)).strip()
    except OSError as error:
        raise UserError(f"The rubric {path} cannot be read: {error.strerror}. Give --rubric a text file.") from None
    if not text or len(text) > LONGEST_RUBRIC:
        raise UserError(f"The rubric {path} has {len(text):,} characters. Give it 1 to {LONGEST_RUBRIC:,}.")
    return text


def criteria_of(settings: ChatJudging) -> str:
    if settings.rubric:
        return f"Judge by these criteria alone:\n\n{read_rubric(settings.rubric)}\n\nWhich reply meets them better?"
    return f"{USUAL_CRITERIA} Length is no merit." if settings.length == "neutral" else USUAL_CRITERIA
