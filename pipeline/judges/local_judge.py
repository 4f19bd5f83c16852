"""A judge that this job loads. Its probabilities of the letters A and B are read, so it always gives a verdict."""

import math
from collections.abc import Sequence

from scipy.special import expit

from pipeline import cache
from pipeline.console import progress
from pipeline.data.group import Response, Unusable, assistant, user
from pipeline.engine.files.source import ModelSource
from pipeline.engine.loading import ModelLoader
from pipeline.errors import UserError
from pipeline.judges.verdicts import Verdict
from pipeline.tokenization.rows import TokenRow, response_rows

# The answer is begun for it. A bare letter is so unlikely an opening that its probability says little.
ANSWERS = [Response(assistant(f"The better reply is Reply {letter}"), finished=False) for letter in "AB"]
SUREST = 25  # log-odds, past which a probability would round to 1


class LocalJudge:
    def __init__(self, source: ModelSource, loader: ModelLoader, chunk: int) -> None:
        self.source, self.loader, self.chunk, self.chat = source, loader, chunk, source.chat()
        self.identity = [source.identity, *loader.key(source)]

    def rows(self, question: str) -> list[TokenRow]:
        """Empty if the model cannot take the question."""
        try:
            turns = self.chat.turns([user(question)], ANSWERS)
        except Unusable:
            return []
        rows = response_rows(turns[0].prompt, [turn.response for turn in turns])
        return rows if all(len(row.tokens) <= (self.source.context or len(row.tokens)) for row in rows) else []

    def log_odds(self, questions: Sequence[str]) -> list[float | None]:
        """Of A against B."""
        world, groups = self.loader.world, [self.rows(question) for question in questions]
        key = "log-odds", self.identity, world.precision, [[row.tokens for row in group] for group in groups]
        if (known := world.once(lambda: cache.read_value("answers", key))) is not None:
            return list(known)
        model = self.loader.frozen(self.source)
        logprobs = model.infer([group for group in groups if group], model.logprobs)
        leads = (float(a.sum() - b.sum()) for a, b in logprobs)
        found = [next(leads) if group else None for group in groups]
        if any(lead is not None and math.isnan(lead) for lead in found):
            raise UserError(f"The judge {self.source.name} gave logits that are not finite. Pass --precision fp32.")
        world.once(lambda: cache.write_value("answers", key, found))
        return found

    def ask(self, questions: Sequence[str]) -> list[Verdict]:
        found: list[float | None] = []
        with progress(f"judging by {self.source.name}", len(questions)) as advance:
            for start in range(0, len(questions), self.chunk):
                found += self.log_odds(part := questions[start : start + self.chunk])
                advance(len(part))
        return [
            Verdict(None, reason="The pair is too long for the judge.")
            if lead is None
            else Verdict(float(lead > 0), float(expit(min(abs(lead), SUREST))))
            for lead in found
        ]
