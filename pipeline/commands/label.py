"""`align prefs label`: rank a store's items with a reward, marked as a model's votes, or check that people have."""

from itertools import islice

from pipeline.console import Result, progress
from pipeline.data.group import from_scores
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.judges.rewards import Reward, find_reward
from pipeline.preferences.store.records import Judgment, Record
from pipeline.preferences.store.store import Store
from pipeline.preferences.store.waiting import require_rankings
from pipeline.settings.inference import LabelSettings

CHUNK = 64  # items stored at once


def judge_name(reward: Reward, store: Store) -> str:
    """A reward is known by its content: a retrained one is another judge, and a moved one does not vote again."""
    mark = f"@{reward.identity[:8]}"
    known = (name for kind, name in store.judges() if kind == "model" and name.endswith(mark))
    return next(known, reward.name[-150:] + mark)


def run(settings: LabelSettings) -> Result:
    if not settings.reward:
        return require_rankings(settings.store, settings.rankings)
    world = World(settings)
    reward = find_reward(settings.reward, settings.trust_remote_code, settings.template == "none")
    labelled = unscored = 0
    with Store(settings.store, "write") as store, progress("label", None) as advance:
        judge = judge_name(reward, store)
        scorer, waiting = reward.load(ModelLoader(settings, world)), store.unjudged(judge)
        while items := world.once(lambda: list(islice(waiting, CHUNK))):
            votes = [from_scores(scores) for scores in scorer([item.group for item in items])]
            records = [
                Record(item, [Judgment(judge, comparisons, "model")])
                for item, comparisons in zip(items, votes, strict=True)
                if comparisons
            ]
            if world.is_main:
                store.merge(records)
            labelled, unscored = labelled + len(records), unscored + len(items) - len(records)
            advance(len(items))
    text = f"{labelled:,} more items in {store.name} are model-labelled by {judge}."
    if unscored:
        text += f" {unscored:,} are not, since it gave them fewer than two scores."
    return Result(text, {"store": store.name, "judge": judge, "labelled": labelled, "unscored": unscored})
