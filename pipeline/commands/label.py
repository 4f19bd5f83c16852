"""`align prefs label`: rank a store's items with a reward, marked as a model's votes, or check that people have."""

from itertools import islice

from pipeline.console import Result, progress
from pipeline.data.group import from_scores, instructed
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.hashing import digest
from pipeline.judges.rewards import find_reward
from pipeline.preferences.store.judge_names import judge_name
from pipeline.preferences.store.records import Judgment, Record, voter_of
from pipeline.preferences.store.store import Store
from pipeline.preferences.store.waiting import require_rankings
from pipeline.settings.inference import LabelSettings

CHUNK = 64  # items stored at once


def run(settings: LabelSettings) -> Result:
    if not settings.reward:
        return require_rankings(settings.store, settings.rankings)
    world = World(settings)
    reward = find_reward(settings.reward, settings.trust_remote_code, settings.template == "none")
    identity = digest(reward.identity, settings.system_prompt) if settings.system_prompt else reward.identity
    labelled = unscored = 0
    with Store(settings.store, "write") as store, progress("label", None) as advance:
        judge = world.once(lambda: judge_name(store, reward.name, identity))
        scorer, waiting = reward.load(ModelLoader(settings, world)), store.unjudged(judge)
        while records := world.once(lambda: list(islice(waiting, CHUNK))):
            groups = [instructed(record.item.group, settings.system_prompt) for record in records]
            votes = [from_scores(scores) for scores in scorer(groups)]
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
