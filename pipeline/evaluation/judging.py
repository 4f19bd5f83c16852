"""The judges: a reward, a chat model or people. Each gives the share of a pair that its first response wins."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any

from pipeline.console import program
from pipeline.data.group import Group, Response
from pipeline.engine.files.source import ModelSource
from pipeline.engine.loading import ModelLoader
from pipeline.evaluation.journal import Journal
from pipeline.hashing import digest
from pipeline.judges.chat_models import find_chat_judge
from pipeline.judges.functions import names_function
from pipeline.judges.rewards import Reward, Scorer, find_reward
from pipeline.judges.verdicts import Verdict
from pipeline.outputs.public import public_name
from pipeline.preferences.store.records import Item
from pipeline.preferences.store.store import Store
from pipeline.settings.inference import EvalSettings
from pipeline.tokenization.messages import answer_text

Shares = list[float | None]
TIE = Verdict(0.5)


@dataclass(frozen=True)
class Judge:
    """It either scores one response at a time, or compares pairs, given the names of their two models."""

    kind: str
    name: str
    identity: object
    scores: Scorer | None = None
    compare: Callable[[Sequence[Group], Sequence[str]], list[Verdict]] | None = None
    parent: str | None = None  # the identity of the reward model that this one was exported from

    def trained(self, source: ModelSource) -> bool:
        """Whether a stage optimised the model against this judge, or on its labels. An edited one matches by name."""
        lineage = source.manifest.get("lineage", [])
        if any({self.name, public_name(self.name)}.intersection(step.get("labelled_by", ())) for step in lineage):
            return True
        names = (self.name, public_name(self.name)) if self.scores and names_function(self.name) else ()
        return any(
            reward["reward_hash"] in (self.identity, self.parent) or reward["reward"] in names
            for step in lineage
            for reward in step.get("rewards", [])
        )


def journalled(reward: Reward, loader: ModelLoader, journal: Journal) -> Scorer:
    """Cache a model's scores. A function's are not cached, since they may depend on more than its source code."""
    loaded = cache(lambda: reward.load(loader))

    def score(groups: Sequence[Group]) -> list[Shares]:
        return loaded()(groups)

    if not reward.source:
        return score
    key = reward.identity, loader.key(reward.source), getattr(loader.hardware, "template", None)
    return lambda groups: journal.map(f"scores of {reward.name}", key, groups, score)


def each_score(scorer: Scorer, groups: Sequence[Group], responses: Sequence[Response]) -> Shares:
    answered = [replace(group, responses=[response]) for group, response in zip(groups, responses, strict=True)]
    return [scores[0] for scores in scorer(answered)]


def by_scores(model_scores: Shares, baseline_scores: Shares) -> Shares:
    return [
        None if a is None or b is None else 0.5 if a == b else float(a > b)
        for a, b in zip(model_scores, baseline_scores, strict=True)
    ]


def by_reward(reward: Reward, loader: ModelLoader, journal: Journal) -> Judge:
    manifest = reward.source.manifest if reward.source else {}
    parent = manifest["parent"]["hash"] if manifest.get("stage") == "export" else None
    return Judge("reward", reward.name, reward.identity, journalled(reward, loader, journal), parent=parent)


def by_chat(settings: EvalSettings, loader: ModelLoader) -> Judge:
    judge = find_chat_judge(settings, loader, settings.checkpoint_every or 64 * loader.world.size)

    def compare(pairs: Sequence[Group], _: Sequence[str]) -> list[Verdict]:
        verdicts = iter(judge.compare([pair for pair in pairs if not same(pair)]))
        return [TIE if same(pair) else next(verdicts) for pair in pairs]

    return Judge("chat model", judge.name, judge.model_identity, compare=compare)


def by_people(address: str, collection: str, loader: ModelLoader) -> Judge:
    """The identity holds the votes so far, so that new votes make a new report."""

    def votes() -> dict[str, float]:
        with Store(address, "create") as store:
            cast = {
                record.item.id: [comparison.share for vote in record.by_people for comparison in vote.comparisons]
                for record in store.records(collection)
            }
        return {id: fmean(shares) for id, shares in cast.items() if shares}

    known = loader.world.once(votes)

    def compare(pairs: Sequence[Group], names: Sequence[str]) -> list[Verdict]:
        origins: list[dict[str, Any] | None] = [{"model": name} for name in names]
        # The id keeps the order, which a content hash would not: the first response must stay the model's.
        ids = [f"{collection}-{order_hash(pair)}" for pair in pairs]
        items = [Item.of(pair, id, origins, collection) for pair, id in zip(pairs, ids, strict=True) if not same(pair)]

        def add() -> None:
            with Store(address, "write") as store:
                store.add(items)

        loader.world.once(add)
        return [TIE if same(pair) else Verdict(known.get(id)) for pair, id in zip(pairs, ids, strict=True)]

    return Judge("people", str(address), sorted(known.items()), compare=compare)


def order_hash(pair: Group) -> str:
    return digest(pair.identity, [(response.message, response.finished) for response in pair.responses])[:16]


def same(pair: Group) -> bool:
    return answer_text(pair.responses[0].message) == answer_text(pair.responses[1].message)


def how_to_vote(judge: Judge) -> str:
    return f"Collect votes with `{program()} annotate --store {shlex.quote(judge.name)}`, then repeat this command."


def choose_judge(
    settings: EvalSettings, continues_text: bool, collection: str, loader: ModelLoader, journal: Journal
) -> Judge | None:
    if settings.judge is not None:
        return by_reward(find_reward(settings.judge, settings.trust_remote_code, continues_text), loader, journal)
    if settings.chat_judge:
        return by_chat(settings, loader)
    return by_people(settings.store, collection, loader) if settings.store else None
