"""A reward model against held-out rankings: is it right, is it only counting length, and does it know when?"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from pipeline.console import say
from pipeline.data.census import Census
from pipeline.data.group import Group
from pipeline.data.reading import read
from pipeline.errors import UserError
from pipeline.models.loading import Loader
from pipeline.models.rewards import find_reward
from pipeline.models.world import World
from pipeline.outputs.output import Output
from pipeline.outputs.workspace import Workspace
from pipeline.reports import statistics
from pipeline.reports.verdict import reward_verdict
from pipeline.settings.using import EvalSettings
from pipeline.stages.evaluation.journal import Journal
from pipeline.stages.evaluation.judges import journalled
from pipeline.stages.evaluation.publishing import lineage, publish, short_names
from pipeline.stages.inputs import Data, claimed, identity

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
    return [fmean(own) for own in hits.values()]


def annotator_agreement(groups: Sequence[Group]) -> dict[str, Any] | None:
    """How often two named people who both chose a side of one pair chose the same."""
    votes: dict[tuple[int, str, str], dict[str, bool]] = defaultdict(dict)
    keys = {}
    for group in groups:
        for first, second, share in group.comparisons if group.annotator else ():
            a, b = group.responses[first].text, group.responses[second].text
            if share != 0.5:
                keys[pair := (group.identity, min(a, b), max(a, b))] = group.key
                votes[pair][str(group.annotator)] = (share > 0.5) == (a < b)
    agreed = defaultdict(list)
    for pair, cast in votes.items():
        for one, other in combinations(cast.values(), 2):
            agreed[keys[pair]].append(one == other)
    return asdict(statistics.proportion([fmean(own) for own in agreed.values()])) if agreed else None


def figures(groups: Sequence[Group], scores: Sequence[Sequence[float | None]]) -> dict[str, Any]:
    decisions = []
    for group, own in zip(groups, scores, strict=True):
        for first, second, share in group.comparisons:
            winner, loser = (first, second) if share > 0.5 else (second, first)
            high, low = own[winner], own[loser]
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
    worst = sorted((decision for decision in decisions if decision.margin < 0), key=lambda each: each.margin)[:SHOWN]
    return {
        "accuracy": asdict(statistics.proportion(right)),
        "longer_wins": asdict(statistics.proportion(length)),
        "over_length": asdict(statistics.difference(right, length)),
        "shorter_won": asdict(statistics.proportion(shorter)) if shorter else None,
        "calibration_error": error,
        "calibration": bins,
        "unscored": sum(None in own for own in scores),
        "worst": [
            {"prompt": group.prompt, "responses": [{"text": group.responses[i].text, "finished": True} for i in order]}
            for _, _, _, group, order in worst
        ],
    }


def audit(settings: EvalSettings, world: World) -> Output:
    if unused := settings.model_fields_set & {"measure", "text", "tasks", "max_new_tokens", "temperature", "top_p"}:
        raise UserError(f"'{min(unused)}' applies to a comparison with --baseline, not to a reward model. Remove it.")
    rewards = [find_reward(name, settings.trust_remote_code, settings.template == "none") for name in settings.model]
    origins = [reward.origin for reward in rewards if reward.origin]
    data = Data(settings.data, "preferences", world)
    everything = identity("eval", settings, model=[reward.identity for reward in rewards], data=data.hashes)
    workspace = Workspace(settings.out, everything, settings.overwrite)
    with claimed(workspace, origins, world) as folder:
        if isinstance(folder, Output):
            return folder
        seen = {key for origin in origins for key in origin.trained_prompts().tolist()}
        census, groups, keys, trained = Census("preferences"), [], set(), 0
        for group, _ in census.select(read(data.files), lambda _: None):
            trained += group.key in seen
            if group.key not in seen and (group.key in keys or len(keys) < settings.max_prompts):
                keys.add(group.key)
                groups.append(group if len(origins) < len(rewards) else replace(group, columns={}))
        census.require_enough(settings.max_skipped)
        if not groups:
            raise UserError(
                f"No prompt is left: the model was trained on all {trained:,} rows' prompts. Give new ones."
            )
        say(f"{census.summary()} Auditing on {len(keys):,} prompts; {trained:,} rows were trained on.")
        loader, journal = Loader(settings, world), Journal(world, settings.checkpoint_every)
        rows = [
            {"name": name, "path": reward.name} | figures(groups, journalled(reward, loader, journal)(groups))
            for name, reward in zip(short_names([reward.name for reward in rewards]), rewards, strict=True)
        ]
        report = {
            "kind": "reward",
            "prompts": len(keys),
            "trained_on": trained,
            "data": data.described(),
            "annotator_agreement": annotator_agreement(groups),
            "models": [row | reward_verdict(row) for row in rows],
            "lineage": lineage(origins),
        }
        return world.once(lambda: publish(workspace, Path(folder), settings, report))
