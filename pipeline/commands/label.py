"""`align prefs label`: have a judge rank a store's items and people review it, or check that people have ranked."""

from dataclasses import replace
from itertools import islice

from pipeline.console import Result, excerpt, progress, say
from pipeline.data.group import instructed
from pipeline.distributed.world import World
from pipeline.engine.loading import ModelLoader
from pipeline.errors import UserError
from pipeline.hashing import digest
from pipeline.judges.correction import SMALLEST_SAMPLE
from pipeline.judges.labelling import Rank, find_labeller
from pipeline.judges.reviewing import correct_labels, queue_for_review
from pipeline.outputs.function_upgrade import in_format_2
from pipeline.preferences.analysis.agreement import SampleAgreement
from pipeline.preferences.analysis.summary import sample_text
from pipeline.preferences.store.judge_names import judge_name
from pipeline.preferences.store.names import voter_of
from pipeline.preferences.store.records import Record
from pipeline.preferences.store.ruling_changes import recall_spared
from pipeline.preferences.store.store import Store
from pipeline.preferences.store.waiting import require_rankings, require_review
from pipeline.settings.inference import LabelSettings

CHUNK = 64  # items stored at once


def run(settings: LabelSettings) -> Result:
    if not (settings.reward or settings.chat_judge):
        return require_rankings(settings.store, settings.rankings)
    world = World(settings)
    labeller = find_labeller(settings, ModelLoader(settings, world))
    versions = [labeller.identity, in_format_2(labeller.identity)]
    if settings.system_prompt:
        versions = [digest(identity, settings.system_prompt) for identity in versions]
    with Store(settings.store, "write") as store:
        judge = world.once(lambda: judge_name(store, labeller.name, *versions))
        labelled, reasons = label(store, judge, labeller.load(), world, settings.system_prompt)
        text = f"{labelled:,} more items in {store.name} are model-labelled by {judge}."
        if not labelled:
            text = f"{judge} has no more items to label in {store.name}."
        if reasons and settings.reward:
            text += f" {len(reasons):,} got fewer than two scores, and are left to people."
        elif reasons:
            first = excerpt(reasons[0], 300)
            if not any(vote.annotator == judge for record in store.records("") for vote in record.votes("model")):
                raise UserError(f"{labeller.name} gave no verdict on any item. Try another judge. The first: {first}")
            text += f" {len(reasons):,} got no verdict, and are left to people. The first: {first}"
        result = {"store": store.name, "judge": judge, "labelled": labelled, "unscored": len(reasons)}
        if not settings.review:
            if reasons:
                world.once(lambda: recall_spared(store))
            return Result(text, result)
        say(text)
        outcome = review(store, judge, settings.review, world)
    return Result(str(outcome), result | outcome.to_json())


def label(store: Store, judge: str, rank: Rank, world: World, system_prompt: str | None) -> tuple[int, list[str]]:
    """Returns how many items got a label, and for each of the others why not."""
    labelled, reasons, waiting = 0, [], store.unjudged(judge)
    with progress("label", None) as advance:
        while records := world.once(lambda: list(islice(waiting, CHUNK))):
            labels = rank([instructed(record.item.group, system_prompt) for record in records])
            # Where the judge now has nothing to say, a skip withdraws what an earlier version of it said.
            answers = [
                Record(record.item, [replace(said, annotator=judge)])
                for record, said in zip(records, labels, strict=True)
                if not said.skipped or any(vote.voter == voter_of("model", judge) for vote in record.votes("model"))
            ]
            if world.is_main:
                store.merge(answers)
            labelled += sum(not said.skipped for said in labels)
            reasons += [said.reason for said in labels if said.skipped]
            advance(len(records))
    return labelled, reasons


def review(store: Store, judge: str, share: float, world: World) -> Result:
    world.once(lambda: queue_for_review(store, judge, share))
    world.once(lambda: recall_spared(store))
    rankings = require_review(store)
    counts, sample = world.once(lambda: correct_labels(store, judge)), SampleAgreement()
    for record in store.records(""):
        sample.add(record)
    agreement = sample.of(judge)
    outcome = "Their votes adjust {corrected:,} of its other labels, and reverse {reversed:,}.".format(**counts)
    if not agreement or agreement["judgments"] < SMALLEST_SAMPLE:
        outcome = f"Its other labels stand, since correcting them takes {SMALLEST_SAMPLE} random items."
    elif not counts["corrected"]:
        outcome = "Its other labels stand, since the random items show no gain from correcting them."
    text = f"People gave {rankings:,} rankings. {sample_text(judge, agreement)}\n{outcome}"
    return Result(text, {"rankings": rankings, "sample_agreement": agreement} | counts)
