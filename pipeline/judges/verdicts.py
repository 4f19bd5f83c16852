"""What a judge says of a pair, and how that is read from a chat model's reply."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Verdict:
    share: float | None  # what the first response wins: 1, 0, 0.5 for a tie, or between. None if there is no verdict.
    confidence: float | None = None  # a chat model's, from 0.5 to 1
    reason: str = ""  # the judge's own, or why there is no verdict

    @property
    def lead(self) -> float:
        """The probability that the first response is the better, less a half."""
        side = 0 if self.share in (None, 0.5) else 1 if (self.share or 0) > 0.5 else -1
        return side * ((self.confidence or 1) - 0.5)


SHARES = {"a": 1.0, "b": 0.0, "tie": 0.5}
CONFIDENCES = {"low": 0.6, "medium": 0.75, "high": 0.95}
# The reason comes first, so that the verdict can follow from it.
SCHEMA = {
    "type": "object",
    "properties": {
        "reason": {"type": "string", "maxLength": 400},
        "verdict": {"type": "string", "enum": ["A", "B", "tie"]},
        "confidence": {"type": "string", "enum": list(CONFIDENCES)},
    },
    "required": ["reason", "verdict", "confidence"],
    "additionalProperties": False,
}

NOUN = r"(?i:(?:reply|response|answer|option) )?"
SIDE = rf"{NOUN}(A|B|(?i:(?:a )?tie))"
ENDS = (
    r"(?=[ \t]*(?:$|[.,;:!)\]\"'(\u2013\u2014-]|(?:because|since|as|is|over|wins)\b))"  # "A good reply" names no side
)
SENTENCE = r"(?:^|(?<=[.!:;] )|(?<=, )(?=but|while|though))"
OPENS = rf"{SENTENCE}(?i:(?:overall|therefore|thus|so|hence|in conclusion|but|while|though|however|i think),? )?"
BETTER = r"(?i:(?:clearly |slightly |much |the )*(?:better|best|preferable|superior|winner|more helpful))\b"
LABEL = r"(?i:verdict|winner|final (?:answer|choice)|^answer|^choice)\"?(?: is:?|:)"
CHOOSES = r"(?i:(?:better|best|preferred) (?:reply|response|answer|one|option) is:?|\bI (?:prefer|choose|pick))"
LETTER = rf"[^\w\n]*{NOUN}((?i:a|b|tie))[.!)\]\"']*"

LABELLED = rf"\[\[{SIDE}\]\]|{LABEL}\s*[\"'(\[]?{SIDE}{ENDS}"
ALONE = rf"\A{LETTER}$|^{LETTER}\Z"  # on the first or the last line
STATED = rf"{CHOOSES}\s+{SIDE}{ENDS}|{OPENS}{SIDE} is {BETTER}|{OPENS}(?i:it is|it's) ((?i:a tie))\b"
OPENING = rf"\A{NOUN}([AB])(?:[.,)]| -) "
WORDINGS = LABELLED, ALONE, STATED, OPENING  # the plainest first, and the first that a reply uses decides
# A line that is about one reply. Where each has such a line, they are headings or a list, and no verdict.
HEADING = re.compile(rf"^\W*{NOUN}([AB])(?:[.:)]| -|$)", re.MULTILINE)


def side_named(text: str) -> str:
    return text.split()[-1].lower()


def objects_in(text: str) -> Iterator[dict[str, Any]]:
    """JSON objects, also in a code fence or among words. One inside another's text is not found by itself."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        end = start + 1
        with suppress(ValueError, RecursionError):
            found, end = json.JSONDecoder(strict=False).raw_decode(text, start)
            yield {name.lower(): value for name, value in found.items()}


def structured(text: str) -> Verdict | None:
    for found in reversed(list(objects_in(text))):
        if match := re.fullmatch(rf"\W*{SIDE}\W*", str(found.get("verdict")), re.IGNORECASE):
            confidence = CONFIDENCES.get(str(found.get("confidence")).lower(), CONFIDENCES["medium"])
            return Verdict(SHARES[side_named(match[1])], confidence, str(found.get("reason") or ""))
    return None


def in_words(text: str) -> Verdict | None:
    """Nothing is guessed: a reply that names both sides in the same way has no verdict."""
    plain = "\n".join(filter(None, (line.strip() for line in re.sub(r"[*_`#]", "", text).splitlines())))
    headings = HEADING.findall(plain)
    for wording in WORDINGS:
        sides = set()
        for match in re.finditer(wording, plain, re.MULTILINE):
            side = next(filter(None, match.groups()))
            is_heading = sorted(headings) == ["A", "B"]
            if not (is_heading and wording in (ALONE, OPENING)):
                sides.add(side_named(side))
        if sides:
            return Verdict(SHARES[sides.pop()], CONFIDENCES["medium"], text) if len(sides) == 1 else None
    return None


def read_verdict(reply: str) -> Verdict:
    text = reply.rpartition("</think>")[2].strip()
    if not reply.strip():
        return Verdict(None, reason="Its reply was empty.")
    verdict = None if text.startswith("<think>") else structured(text) or in_words(text)
    return verdict or Verdict(None, reason=f"Its reply could not be read: {reply.strip()[:2000]}")
