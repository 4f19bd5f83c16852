"""What each model writes, and the figures that need no judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.data.group import Group, Response
from pipeline.engine.loading import ModelLoader
from pipeline.episodes.models import AnyModel, PromptedModel
from pipeline.episodes.rolling_out import Reference, Task, roll_out
from pipeline.evaluation.journal import Journal
from pipeline.hashing import number
from pipeline.outputs.report import ServerUse
from pipeline.sampling.served import ServedModel
from pipeline.tokenization.messages import answer_text, reasoning


@dataclass(frozen=True)
class ModelAnswers:
    responses: list[Response]
    # For each answer. None without a common vocabulary, or unless they are samples of the whole distribution.
    kls: list[float] | None
    served: ServerUse | None = None  # what a report says of a served model

    def lengths(self, unit: str) -> list[int]:
        """In tokens or in characters, with any reasoning."""
        if unit == "tokens":
            return [len(response.tokens) for response in self.responses]
        return [len(reasoning(response.message) + answer_text(response.message)) for response in self.responses]


def fingerprint(model: AnyModel, loader: ModelLoader) -> object:
    if isinstance(model, ServedModel):
        return model.identity, model.template, model.max_new_tokens, model.temperature, model.top_p
    return model.source.identity, loader.key(model.source), model.chat.fingerprint, model.decoding


def answer_seeds(groups: Sequence[Group], seed: int, matched: Sequence[Sequence[int]]) -> list[int]:
    """Every model samples a prompt's answer with the same seed, so that less of their difference is chance.

    So do the prompts of a matched set: a model that ignores what sets them apart then gives them the same answer.
    """
    seeds = [number(seed, group.identity) for group in groups]
    for rows in matched:
        for row in rows:
            seeds[row] = seeds[rows[0]]
    return seeds


def answer(
    model: PromptedModel,
    baseline: AnyModel,
    groups: Sequence[Group],
    seeds: Sequence[int],
    loader: ModelLoader,
    journal: Journal,
) -> ModelAnswers:
    is_whole = bool(model.decoding.temperature) and model.decoding.top_p == 1
    if isinstance(baseline, ServedModel):  # it has no log-probabilities
        baseline, is_whole = model, False
    has_kl = is_whole and model.chat.tokenizer.get_vocab() == baseline.chat.tokenizer.get_vocab()

    def work(seeded: Sequence[tuple[Group, int]]) -> list[Any]:
        actor, tasks = model.actor(loader), [Task([seed], group) for group, seed in seeded]
        reference = None
        if has_kl and model is not baseline:
            reference = Reference(loader.frozen(baseline.source), baseline.chat)
        episodes = roll_out(actor, tasks, reference)
        return [[list(episode.response.tokens), episode.kl if reference else 0.0] for (episode,) in episodes]

    key = fingerprint(model, loader), fingerprint(baseline, loader)
    rows = journal.map(f"answers of {model.source.name}", key, list(zip(groups, seeds, strict=True)), work)
    responses = [model.response(group, tokens) for group, (tokens, _) in zip(groups, rows, strict=True)]
    return ModelAnswers(responses, [kl for _, kl in rows] if has_kl else None)
