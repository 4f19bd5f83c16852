"""PPO-ptx (Ouyang et al. 2022, eq. 2): a language model's loss on other text, so that the policy forgets less."""

from collections.abc import Sequence

import numpy as np

from pipeline.algorithms.experience import Experience
from pipeline.engine.model import Model
from pipeline.tokenization.corpus import Corpus
from pipeline.tokenization.rows import TokenRow, response_rows
from pipeline.training.model import Objective, Terms


def ptx_objective(policy: Model, text: Corpus, minibatch: Sequence[Experience], weight: float, seed: int) -> Objective:
    """On one piece of text for each of the minibatch's prompts."""
    pieces = [text[index] for index in np.random.default_rng(seed).integers(len(text), size=len(minibatch))]
    rows = [row for piece in pieces for row in response_rows(piece.prompt, piece.responses)]
    # The update divides by the responses' tokens, and this term is a mean over the text's.
    scale = sum(len(experience.logprobs) for experience in minibatch) / sum(len(row.at) for row in rows)

    def terms(batch: list[TokenRow]) -> Terms:
        loss = -policy.logprobs(batch)
        return {"added": weight * scale * loss, "ptx_loss": loss}

    return Objective(rows, lambda row: [row.tokens], terms, "added")
