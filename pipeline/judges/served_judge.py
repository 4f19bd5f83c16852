"""A judge behind an OpenAI-compatible server. It is asked for a verdict as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import sleep

from pipeline import cache
from pipeline.console import progress
from pipeline.data.group import user
from pipeline.distributed.world import World
from pipeline.endpoints import Endpoint, Rejected, as_answered
from pipeline.errors import UserError
from pipeline.judges.verdicts import SCHEMA, Verdict, read_verdict

INSTRUCTION = (
    ' Answer with one JSON object: {"reason": "one or two sentences", "verdict": "A", "B" or "tie", '
    '"confidence": "low", "medium" or "high"}.'
)
FORMAT = {"type": "json_schema", "json_schema": {"name": "verdict", "strict": True, "schema": SCHEMA}}
EMPTY_WAITS = (0.5, 2)  # seconds before an empty reply is asked for again


@dataclass(frozen=True)
class ServedJudge:
    endpoint: Endpoint
    world: World

    def reply(self, question: str) -> str | Rejected:
        for wait in (0, *EMPTY_WAITS):
            sleep(wait)
            try:
                text = self.endpoint.complete([user(question)], {"temperature": 0, "response_format": FORMAT}).text
            except Rejected as rejection:
                return rejection
            if text.strip():
                break
        return text

    def verdicts(self, questions: Sequence[str]) -> list[Verdict]:
        """A reply is kept as soon as it comes, and only if it holds a verdict. So all others are asked for again."""
        keys = {question: ("reply", self.endpoint.identity, question) for question in questions}
        known = {question: cache.read_value("answers", key) for question, key in keys.items()}
        found = {question: read_verdict(reply) for question, reply in known.items() if reply}
        missing = [question for question in keys if question not in found or found[question].share is None]
        with progress(f"judging by {self.endpoint.model}", len(keys), len(keys) - len(missing)) as advance:
            for question, reply in as_answered(self.reply, missing):
                if isinstance(reply, Rejected):
                    found[question] = Verdict(None, reason=f"The server refused it: {reply}.")
                else:
                    found[question] = read_verdict(reply)
                    if found[question].share is not None:
                        cache.write_value("answers", keys[question], reply)
                advance()
        return [found[question] for question in questions]

    def ask(self, questions: Sequence[str]) -> list[Verdict]:
        try:
            return self.world.once(lambda: self.verdicts([question + INSTRUCTION for question in questions]))
        except UserError as error:
            remedy = "Check --endpoint, --chat-judge and ALIGN_JUDGE_KEY, then repeat the command, which resumes."
            raise UserError(f"{error} {remedy}") from None
