"""The marks that a template puts around reasoning, found by probing it."""

import re
from dataclasses import dataclass
from itertools import product
from os.path import commonprefix

from pipeline.data.group import assistant
from pipeline.tokenization.chat_template import CALL, MARK, TAG, VALUE, WHY, ChatTemplate
from pipeline.tokenization.messages import END_THINK, REASONING, THINK, leading_space, trailing_space

FIELDS = (REASONING, "thinking", "reasoning", "thought", "tool_plan")  # under which templates look for it
CLOSING_TAG = re.compile(r"\s*([<\[]/[^<>\[\]\s]+[>\]])\s*")
HALF_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
SPLITS_AT = re.compile(rf"""split\(\s*['"]({TAG})['"]""")


@dataclass(frozen=True)
class ReasoningMarks:
    """Each mark comes with the white space that usually stands around it."""

    before: str = THINK + "\n"
    after: str = "\n" + END_THINK + "\n\n"
    field: str = REASONING
    native: bool = False  # whether the template writes an answer's reasoning by itself

    @property
    def opening(self) -> str:
        return self.before.strip()

    @property
    def closing(self) -> str:
        return self.after.strip()

    def opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing)

    def spacing(self, opened: bool) -> list[str]:
        return ["" if opened else trailing_space(self.before), leading_space(self.after), trailing_space(self.after)]

    def header(self, cue: str) -> str:
        """A generation prompt's ending, without the marks that open or skip the reasoning."""
        return cue.rstrip().removesuffix(self.closing).rstrip().removesuffix(self.opening).rstrip()

    def without_empty_thought(self, turn: str) -> str:
        inside = turn.lstrip().removeprefix(self.opening).lstrip()
        return inside.removeprefix(self.closing).lstrip() if inside.startswith(self.closing) else turn


def find_marks(template: ChatTemplate) -> ReasoningMarks:
    """A template that knows nothing of reasoning gets <think> tags, the form in which data sets hold it."""
    return written_marks(template) or stripped_marks(template) or named_marks(template) or ReasoningMarks()


def written_marks(template: ChatTemplate) -> ReasoningMarks | None:
    """From a template that writes reasoning before an answer, or only before a tool call."""
    for message, field in product((assistant(MARK), CALL), FIELDS):
        lead, shown, rest = template.after_question(message | {field: WHY}).partition(WHY)
        if not shown or MARK in lead:
            continue
        native = message is not CALL
        if (closing := CLOSING_TAG.match(rest)) and (opening := closing[1].replace("/", "", 1)) in lead:
            return ReasoningMarks(lead[lead.rindex(opening) :], closing[0], field, native)
        # Otherwise the marks are what reasoning adds to the turn.
        plain = template.after_question(message)
        header = commonprefix([template.cue, template.after_question(assistant(MARK))])  # noqa: RUF071 (not paths)
        header = HALF_TAG.sub("", header)
        before, after = lead.removeprefix(header), rest.removesuffix(plain.removeprefix(header))
        if before in ("", lead) or not after.strip() or after == rest:  # it writes the marks in every turn
            before, after = nearest_marks(lead, rest)
        if before and after:
            return ReasoningMarks(before, after, field, native)
    return None


def nearest_marks(lead: str, rest: str) -> tuple[str, str]:
    """The fewest tags on either side of the reasoning that occur nowhere else before the answer or the call."""
    rest = re.split(f"{MARK}|{VALUE}", rest)[0]
    endings = [lead[tag.start() :] for tag in re.finditer(TAG, lead)][::-1]
    beginnings = [rest[: tag.end()] for tag in re.finditer(rf"{TAG}\s*", rest)]
    before, after = (
        next((mark for mark in marks if (lead + rest).count(mark.strip()) == 1), "") for marks in (endings, beginnings)
    )
    return before, after


def stripped_marks(template: ChatTemplate) -> ReasoningMarks | None:
    """From a template that never writes reasoning, but cuts it out of an answer's text."""
    tags = list(dict.fromkeys(SPLITS_AT.findall(template.text)))
    for closing in tags:
        paired = "/" in closing
        for opening in [closing.replace("/", "", 1)] if paired else [tag for tag in tags if tag != closing]:
            turn = template.after_question(assistant(opening + WHY + closing + MARK))
            if MARK not in turn or WHY in turn:
                continue
            if paired:
                return ReasoningMarks(f"{opening}\n", f"\n{closing}\n\n")
            labelled = re.search(rf"{re.escape(opening)}\w+\s+", template.cue)  # as in <|channel>thought
            return ReasoningMarks(labelled[0] if labelled else opening, f"\n{closing}")
    return None


def named_marks(template: ChatTemplate) -> ReasoningMarks | None:
    """From a template that only mentions a pair of tags, such as [THINK] and [/THINK], by what they are called."""
    for closing in CLOSING_TAG.findall(template.text):
        opening = closing.replace("/", "", 1)
        if opening == THINK:
            break
        if re.search("think|thought", closing, re.IGNORECASE) and opening in template.text:
            return ReasoningMarks(opening, closing)
    return None
