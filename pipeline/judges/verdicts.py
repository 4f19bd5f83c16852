"""What a judge says of a pair, and the two fixed forms in which a chat model may say it."""

import json
from dataclasses import dataclass

from pipeline.tokenization.messages import END_THINK, THINK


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


SHARES = {"A": 1.0, "B": 0.0, "tie": 0.5}
LAST_LINES = {f"verdict: {side}".lower(): share for side, share in SHARES.items()}
CONFIDENCES = {"low": 0.6, "medium": 0.75, "high": 0.95}
# The reason comes first, so that the verdict can follow from it.
SCHEMA = {
    "type": "object",
    "properties": {
        "reason": {"type": "string", "maxLength": 400},
        "verdict": {"type": "string", "enum": list(SHARES)},
        "confidence": {"type": "string", "enum": list(CONFIDENCES)},
    },
    "required": ["reason", "verdict", "confidence"],
    "additionalProperties": False,
}


def from_object(text: str) -> Verdict | None:
    """None unless the text is the schema's object and nothing else, but for a code fence."""
    if text.startswith("```") and text.endswith("```"):
        text = text[3:-3].removeprefix("json")
    try:
        found = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    match found:
        case {"reason": str(reason), "verdict": str(side), "confidence": str(confidence), **others}:
            if side in SHARES and confidence in CONFIDENCES and not others:
                return Verdict(SHARES[side], CONFIDENCES[confidence], reason)
    return None


def from_last_line(text: str) -> Verdict | None:
    reason, _, line = text.rpartition("\n")
    share = LAST_LINES.get(line.strip().lower())
    return None if share is None else Verdict(share, CONFIDENCES["medium"], reason.strip())


def read_verdict(reply: str) -> Verdict:
    """Of a reply that was not cut off. Prose is never interpreted, since it may praise one side and pick the other."""
    reply = reply.strip()
    if not reply:
        return Verdict(None, reason="Its reply was empty.")
    answer = reply.rpartition(END_THINK)[2].strip()  # some templates write the opening tag themselves
    is_thinking = answer.startswith(THINK)
    verdict = from_object(reply)  # whose reason may quote the closing tag
    if not verdict and not is_thinking:
        verdict = from_object(answer) or from_last_line(answer)
    return verdict or Verdict(None, reason=f"Its reply could not be read: {reply[:2000]}")
