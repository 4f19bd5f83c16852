"""Whether people have ranked enough of a store for training to go on."""

import shlex

from pipeline.console import Result, program
from pipeline.errors import Waiting
from pipeline.preferences.store.records import RANKABLE, Record, excluded_by, voter_of
from pipeline.preferences.store.store import Store


def settled(record: Record, people_per_item: int, annotators: set[str]) -> int:
    """How many of the votes that an item needs are no longer awaited.

    A model's vote or the lead's ranking settles them all. A skip counts as a vote once every known annotator has
    answered the item, since nobody is left to take it over.
    """
    if record.votes("model") or record.settlement:
        return people_per_item
    answers = [judgment for judgment in record.answers if judgment.kind == "human"]
    exhausted = annotators <= {judgment.annotator for judgment in answers}
    return min(people_per_item, len(answers if exhausted else record.votes("human")))


def require_rankings(address: str, enough: int | None = None, any_will_do: bool = False) -> Result:
    with Store(address) as store:
        people_per_item, excluded = store.plan().people_per_item, excluded_by(store.exclusions())
        annotators = {name for name in store.done() if voter_of("human", name) not in excluded}
        rankable = (record for record in store.records("") if len(record.item.group.responses) in RANKABLE)
        counts = [settled(record, people_per_item, annotators) for record in rankable if not record.votes("gold")]
    needed, collected = min(people_per_item * len(counts), enough or people_per_item * len(counts)), sum(counts)
    if collected < needed and not (any_will_do and collected):
        raise Waiting(
            f"{needed - collected:,} of {needed:,} rankings are missing. Collect them with\n"
            f"  {program()} annotate --store {shlex.quote(store.name)}\n"
            "and repeat this command. Or give a `prefs label` stage a model judge as `reward`, or fewer `rankings`."
        )
    return Result(f"{store.name} has enough rankings.", {"store": store.name, "rankings": collected})
