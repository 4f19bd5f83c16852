"""Audit a reward model on held-out rankings: its accuracy, its bias towards length, and its calibration."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from pipeline.console import say
from pipeline.data.group import Group
from pipeline.data.reading import read
from pipeline.data.stats import DataStats
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.errors import UserError
from pipeline.evaluation import statistics
from pipeline.evaluation.journal import Journal
from pipeline.evaluation.judging import journalled
from pipeline.evaluation.publishing import lineage, publish, short_names, shown_pair
from pipeline.evaluation.verdict import reward_verdict
from pipeline.hashing import number
from pipeline.judges.rewards import find_reward
from pipeline.outputs.identity import as_recorded
from pipeline.outputs.output import Output, trained_prompts
from pipeline.outputs.workspace import Workspace, stored_records
from pipeline.preferences.store.address import is_store
from pipeline.preferences.store.store import Store
from pipeline.settings.inference import EvalSettings
from pipeline.training.inputs import Data, claimed

SHOWN = 5


class Decision(NamedTuple):
    """A vote that was no tie, with the winner's lead in score and in characters."""

    key: int
    margin: float
    longer: int
    group: Group
    order: tuple[int, int]  # the winner, then the loser


def hit(lead: float) -> float:
    return 0.5 if lead == 0 else float(lead > 0)


def by_prompt(decisions: Sequence[Decision], field: str) -> list[float]:
    """Votes on one prompt are not independent, so each prompt counts once."""
    hits = defaultdict(list)
    for decision in decisions:
        hits[decision.key].append(hit(getattr(decision, field)))
    return [fmean(prompt_hits) for prompt_hits in hits.values()]


class Ballots:
    """The side of each pair that each named person chose."""

    def __init__(self, models: set[str]) -> None:
        self.models = models  # rewards that labelled a store: they are named as annotators, but are not people
        self.cast: dict[tuple[int, int], dict[str, bool]] = defaultdict(dict)

    def add(self, group: Group) -> None:
        if not group.annotator or group.annotator in self.models:
            return
        for first, second, share in group.comparisons:
            a, b = group.responses[first].text, group.responses[second].text
            if share != 0.5:
                self.cast[group.key, number(group.identity, sorted([a, b]))][group.annotator] = (share > 0.5) == (a < b)

    def agreement(self) -> dict[str, Any] | None:
        """How often two people who both chose a side of one pair chose the same. Each prompt counts once."""
        agreed = defaultdict(list)
        for (key, _), sides in self.cast.items():
            for one, other in combinations(sides.values(), 2):
                agreed[key].append(one == other)
        return asdict(statistics.proportion([fmean(matches) for matches in agreed.values()])) if agreed else None


def labelling_models(data: Data) -> set[str]:
    names: set[str] = set()
    for source in data.sources:
        if is_store(source.path):
            with Store(source.path) as store:
                names |= {name for kind, name in store.judges() if kind == "model"}
    return names


def held_out(data: Data, seen: set[int], ballots: Ballots, settings: EvalSettings) -> tuple[list[Group], int]:
    """The rows of the unseen prompts with the lowest hashes, and how many prompts were trained on."""
    stats, trained = DataStats("preferences"), set()
    chosen: dict[int, list[Group]] = defaultdict(list)
    for group, _ in stats.select(read(data.files), lambda _: None):
        ballots.add(group)
        if (key := group.key) in seen:
            trained.add(key)
            continue
        chosen[key].append(group)
        if len(chosen) > settings.max_prompts:
            del chosen[max(chosen)]
    stats.require_enough(settings.max_skipped)
    if not chosen:
        raise UserError(f"No prompt is left: the models were trained on all {len(trained):,}. Give new ones.")
    limited = ", the most that --max-prompts allows" if len(chosen) == settings.max_prompts else ""
    left_out = f" {len(trained):,} that a model was trained on are left out." if trained else ""
    say(f"{stats.summary()}\nAuditing on {len(chosen):,} prompts{limited}.{left_out}")
    return [group for key in sorted(chosen) for group in chosen[key]], len(trained)


def figures(groups: Sequence[Group], scores: Sequence[Sequence[float | None]]) -> dict[str, Any]:
    decisions = []
    for group, group_scores in zip(groups, scores, strict=True):
        for first, second, share in group.comparisons:
            winner, loser = (first, second) if share > 0.5 else (second, first)
            high, low = group_scores[winner], group_scores[loser]
            if share != 0.5 and high is not None and low is not None:
                longer = len(group.responses[winner].text) - len(group.responses[loser].text)
                decisions.append(Decision(group.key, high - low, longer, group, (winner, loser)))
    if not decisions:
        raise UserError(
            "No held-out comparison has both a winner and scores, so there is no accuracy. Give other data."
        )
    right, length = by_prompt(decisions, "margin"), by_prompt(decisions, "longer")
    shorter = by_prompt([decision for decision in decisions if decision.longer < 0], "margin")
    margins = np.array([decision.margin for decision in decisions])
    error, bins = statistics.calibration(expit(np.abs(margins)).tolist(), [hit(margin) for margin in margins])
    wrong = sorted((decision for decision in decisions if decision.margin < 0), key=lambda decision: -decision.margin)
    worst_by_prompt = {decision.key: decision for decision in wrong}  # a prompt's worst comes last, so it is kept
    worst = sorted(worst_by_prompt.values(), key=lambda decision: decision.margin)[:SHOWN]
    return {
        "accuracy": asdict(statistics.proportion(right)),
        "longer_wins": asdict(statistics.proportion(length)),
        "over_length": asdict(statistics.difference(right, length)),
        "shorter_won": asdict(statistics.proportion(shorter)) if shorter else None,
        "calibration_error": error,
        "calibration": bins,
        "unscored": sum(None in group_scores for group_scores in scores),
        "worst": [shown_pair(group, order) for _, _, _, group, order in worst],
    }


def audit(settings: EvalSettings, world: World) -> Output:
    rewards = [find_reward(name, settings.trust_remote_code, settings.template == "none") for name in settings.model]
    sources = [reward.source for reward in rewards if reward.source]
    data = Data(settings.data, "preferences", world)
    hashes = {"model": [reward.identity for reward in rewards], "data": data.hashes}
    settings, record = as_recorded("eval", settings, hashes, world.once(lambda: stored_records(settings.out)))
    workspace = Workspace(settings.out, record, settings.overwrite)
    with claimed(workspace, sources, world) as folder:
        if isinstance(folder, Output):
            return folder
        seen = set(trained_prompts(source.output for source in sources).tolist())
        ballots = Ballots(world.once(lambda: labelling_models(data)))
        groups, trained = held_out(data, seen, ballots, settings)
        loader, journal = ModelLoader(settings, world), Journal(world, settings.checkpoint_every)
        rows = [
            {"name": name, "path": reward.name} | figures(groups, journalled(reward, loader, journal)(groups))
            for name, reward in zip(short_names([reward.name for reward in rewards]), rewards, strict=True)
        ]
        report = {
            "kind": "reward",
            "prompts": len({group.key for group in groups}),
            "trained_on": trained,
            "unlisted": [
                row["name"]
                for row, reward in zip(rows, rewards, strict=True)
                if reward.source and not reward.source.output
            ],
            "data": data.described(),
            "annotator_agreement": ballots.agreement(),
            "models": [row | reward_verdict(row) for row in rows],
            "lineage": lineage(sources),
        }
        return world.once(lambda: publish(workspace, folder, settings, report))
