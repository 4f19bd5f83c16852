"""`align prefs label`: rank a store's items with a reward, marked as a model's votes, or check that people have."""

import os
from itertools import islice
from pathlib import Path

from pipeline.console import Result, progress
from pipeline.data.group import from_scores
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.judges.rewards import Reward, find_reward
from pipeline.preferences.store.records import JUDGE_VERSION, Judgment, Record, voter_of
from pipeline.preferences.store.store import Store
from pipeline.preferences.store.waiting import require_rankings
from pipeline.settings.inference import LabelSettings

CHUNK = 64  # items stored at once


def judge_name(reward: Reward, store: Store) -> str:
    """NAME@VERSION. A judge keeps the NAME that it first voted under, however it has since been edited or moved."""
    version = f"@{reward.identity[:8]}"
    known = [name for kind, name in store.judges() if kind == "model" and JUDGE_VERSION.search(name)]
    names = [JUDGE_VERSION.sub("", name) for name in known]
    unchanged = (name for name, full_name in zip(names, known, strict=True) if full_name.endswith(version))
    edited = (name for name in names if is_same_place(name, reward.name))
    return (next(unchanged, None) or next(edited, reward.name[-150:])) + version


def is_same_place(earlier: str, given: str) -> bool:
    """Whether two spellings name one file or folder, or the earlier one's file is gone and this has its name."""
    (old, old_function), (new, new_function) = (
        name.rsplit(":", 1) if ".py:" in name else (name, "") for name in (earlier, given)
    )
    if old_function != new_function or not os.path.exists(new):
        return False
    if os.path.exists(old):
        return os.path.samefile(old, new)
    return bool(old_function) and Path(old).name == Path(new).name


def run(settings: LabelSettings) -> Result:
    if not settings.reward:
        return require_rankings(settings.store, settings.rankings)
    world = World(settings)
    reward = find_reward(settings.reward, settings.trust_remote_code, settings.template == "none")
    labelled = unscored = 0
    with Store(settings.store, "write") as store, progress("label", None) as advance:
        judge = judge_name(reward, store)
        scorer, waiting = reward.load(ModelLoader(settings, world)), store.unjudged(judge)
        while records := world.once(lambda: list(islice(waiting, CHUNK))):
            votes = [from_scores(scores) for scores in scorer([record.item.group for record in records])]
            # Where the judge now has nothing to say, a skip withdraws what an earlier version of it said.
            answers = [
                Record(record.item, [Judgment(judge, comparisons, "model", skipped=not comparisons)])
                for record, comparisons in zip(records, votes, strict=True)
                if comparisons or any(vote.voter == voter_of("model", judge) for vote in record.votes("model"))
            ]
            if world.is_main:
                store.merge(answers)
            labelled, unscored = labelled + len(records) - votes.count([]), unscored + votes.count([])
            advance(len(records))
    text = f"{labelled:,} more items in {store.name} are model-labelled by {judge}."
    if unscored:
        text += f" {unscored:,} are not, since it gave them fewer than two scores."
    return Result(text, {"store": store.name, "judge": judge, "labelled": labelled, "unscored": unscored})
