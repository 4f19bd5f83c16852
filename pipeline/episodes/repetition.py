"""How much of a response repeats itself."""

from pipeline.data.group import Response
from pipeline.episodes.words import pieces, runs
from pipeline.tokenization.messages import answer_text, reasoning


def repetition(text: str) -> float:
    """The share of a text's runs of four words that have occurred in it before."""
    found = list(runs(pieces(text), 4))
    return 1 - len(set(found)) / len(found) if found else 0.0


def worst_repetition(response: Response) -> float:
    """Reasoning can loop without ever reaching an answer, and an answer that restates its reasoning is no loop."""
    return max(repetition(answer_text(response.message)), repetition(reasoning(response.message)))
