"""Whether people have ranked enough of a store for training to go on."""

import shlex

from pipeline.console import Result, program
from pipeline.errors import Waiting
from pipeline.preferences.store.records import RANKABLE, Record
from pipeline.preferences.store.store import Store


def settled(record: Record, seats: int, annotators: set[str]) -> int:
    """Of an item's seats, those that need nobody. A skip frees a seat only while someone is left to take it."""
    if record.votes("model"):
        return seats
    answers = [judgment for judgment in record.current if judgment.kind == "human"]
    exhausted = annotators <= {judgment.annotator for judgment in answers}
    return min(seats, len(answers if exhausted else record.votes("human")))


def require_rankings(address: str, enough: int | None = None, any_will_do: bool = False) -> Result:
    with Store(address) as store:
        seats, annotators = store.plan().people_per_item, set(store.done())
        rankable = (record for record in store.records("") if len(record.item.group.responses) in RANKABLE)
        counts = [settled(record, seats, annotators) for record in rankable if not record.votes("gold")]
    needed, collected = min(seats * len(counts), enough or seats * len(counts)), sum(counts)
    if collected < needed and not (any_will_do and collected):
        raise Waiting(
            f"{needed - collected:,} of {needed:,} rankings are missing. Collect them with\n"
            f"  {program()} annotate --store {shlex.quote(store.name)}\n"
            "and repeat this command. Or give a `prefs label` stage a model judge as `reward`, or fewer `rankings`."
        )
    return Result(f"{store.name} has enough rankings.", {"store": store.name, "rankings": collected})
