"""Who ranks what next. A function here that writes runs inside one of the store's write transactions."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlalchemy import (
    ColumnElement,
    Connection,
    Exists,
    Text,
    bindparam,
    case,
    delete,
    exists,
    func,
    insert,
    select,
    update,
)

from pipeline.hashing import number
from pipeline.preferences.store import rulings
from pipeline.preferences.store.records import RANKABLE, AnnotationPlan, Item, Judgment, Record
from pipeline.preferences.store.schema import annotators, judgments, queue
from pipeline.preferences.store.table_rows import to_voter

FRONT = -(1 << 62)


def seen_by(name: str | ColumnElement[str], item: ColumnElement[int]) -> Exists:
    return exists().where(judgments.c.kind == "human", judgments.c.annotator == name, judgments.c.item == item)


# Every submission runs these, and building one takes longer than running it.
PERSON = bindparam("person", type_=Text)
ANNOTATOR = select(annotators).where(annotators.c.name == PERSON)
UPDATE_ANNOTATOR = update(annotators).where(annotators.c.name == PERSON)
ADD_DONE = UPDATE_ANNOTATOR.values(done=annotators.c.done + bindparam("more"))
ADD_VOTES = update(queue).where(queue.c.item == bindparam("voted")).values(votes=queue.c.votes + bindparam("more"))
HELD_BY_OTHERS = select(annotators.c.held).where(
    annotators.c.held_until > bindparam("now"), annotators.c.name != PERSON
)
UNFINISHED = (
    select(queue.c.item, queue.c.place, queue.c.votes)
    .where(queue.c.place >= bindparam("start"), queue.c.votes < bindparam("wanted"), ~seen_by(PERSON, queue.c.item))
    .order_by(queue.c.place)
    .limit(bindparam("most"))
)
USEFUL_VOTES = case((queue.c.votes > bindparam("wanted"), bindparam("wanted")), else_=queue.c.votes)
PROGRESS = select(func.count(), func.sum(USEFUL_VOTES)).select_from(queue)


@dataclass(frozen=True)
class Progress:
    """Human rankings that the plan asks for, and how many of them are in."""

    needed: int
    collected: int


def enqueue(connection: Connection, items: Sequence[Item]) -> None:
    """Queue the items that people can rank. Those for evaluation go first, since someone awaits the verdict."""
    places = {
        item.number: item.number + (FRONT if item.collection else 0)
        for item in items
        if len(item.group.responses) in RANKABLE and not item.retired
    }
    if places:
        connection.execute(insert(queue), [{"item": item, "place": at, "votes": 0} for item, at in places.items()])
        reopen(connection, min(places.values()))


def requeue(connection: Connection, records: Sequence[Record]) -> None:
    """Queue items that were retired, with the votes that they have. Those that the lead has ruled on stay out."""
    wanted = [each for each in records if not (each.votes("gold") or each.settlement or each.ruling("retire"))]
    enqueue(connection, [replace(record.item, retired=False) for record in wanted])
    for record in records:
        if votes := len(record.votes("human")):
            connection.execute(update(queue).where(queue.c.item == record.item.number).values(votes=votes))


def reopen(connection: Connection, place: int = FRONT) -> None:
    """Move every annotator's `next_place` back to `place`, so that the queue is searched again from there."""
    connection.execute(update(annotators).where(annotators.c.next_place > place).values(next_place=place))


def enrol(connection: Connection, *names: str) -> None:
    among = [annotators.c.name == names[0]] if len(names) == 1 else []  # an import may bring too many for one query
    known = set(connection.scalars(select(annotators.c.name).where(*among)))
    if new := [{"name": name, "done": 0, "next_place": FRONT} for name in names if name not in known]:
        connection.execute(insert(annotators), new)


def count(connection: Connection, new: Sequence[tuple[int, Judgment]]) -> None:
    """Bring the queue up to date with judgments, each with its item's number, that are about to be stored."""
    if gold := [item for item, judgment in new if judgment.kind == "gold"]:
        connection.execute(delete(queue).where(queue.c.item.in_(gold)))
    human = [(item, judgment) for item, judgment in new if judgment.kind == "human"]
    if not human:
        return
    earlier = select(judgments).where(judgments.c.item.in_({item for item, _ in human})).order_by(judgments.c.number)
    voted = {(row.item, to_voter(row)): not row.skipped for row in connection.execute(earlier)}
    excluded = rulings.excluded(connection)
    votes: Counter[int] = Counter()
    done: Counter[str] = Counter()
    answered = defaultdict(set)
    for item, judgment in human:
        change = 0 if judgment.skipped else 1
        if voted.get((item, judgment.voter)):
            change -= 1  # this judgment replaces the person's earlier vote
        voted[item, judgment.voter] = not judgment.skipped
        votes[item] += 0 if judgment.voter in excluded else change
        done[judgment.annotator] += change
        answered[judgment.annotator].add(item)
    connection.execute(ADD_VOTES, [{"voted": item, "more": more} for item, more in votes.items()])
    if min(votes.values()) < 0:
        reopen(connection)
    if names := list(filter(None, done)):
        enrol(connection, *names)
        connection.execute(ADD_DONE, [{"person": name, "more": done[name]} for name in names])
        holders = select(annotators.c.name, annotators.c.held).where(annotators.c.held.in_(list(votes)))
        if released := [name for name, held in connection.execute(holders) if held in answered[name]]:
            free = [{"person": name, "held": None, "held_until": None} for name in released]
            connection.execute(UPDATE_ANNOTATOR, free)


def lease(connection: Connection, name: str, plan: AnnotationPlan, now: float) -> int | None:
    """Reserve an item for this annotator, and return its number.

    It is the item that they already hold, or else the first that needs another vote, so that items are finished one
    by one. Other people's running leases count as votes.
    """
    if rulings.is_excluded(connection, name):
        return None
    enrol(connection, name)
    annotator = connection.execute(ANNOTATOR, {"person": name}).one()
    taken = Counter(connection.scalars(HELD_BY_OTHERS, {"person": name, "now": now}).all())
    until = now + 60 * plan.lease_minutes
    if annotator.held is not None:
        votes = connection.scalar(select(queue.c.votes).where(queue.c.item == annotator.held))
        if votes is None or votes + taken[annotator.held] < plan.people_per_item:
            connection.execute(UPDATE_ANNOTATOR, {"person": name, "held_until": until})
            return int(annotator.held)
    search = {"person": name, "start": annotator.next_place, "wanted": plan.people_per_item, "most": len(taken) + 1}
    rows = connection.execute(UNFINISHED, search).all()
    item = next((item for item, _, votes in rows if votes + taken[item] < plan.people_per_item), None)
    if item is not None and gold_is_due(name, annotator.done, plan.gold_every):
        item = unseen_gold(connection, name) or item
    # `next_place` does not move past an item that others hold, because their leases may expire.
    next_place = rows[0].place if rows else (connection.scalar(select(func.max(queue.c.place))) or FRONT) + 1
    held = {"held": item, "held_until": None if item is None else until, "next_place": next_place}
    connection.execute(UPDATE_ANNOTATOR, {"person": name} | held)
    return item


def gold_is_due(name: str, done: int, every: int) -> bool:
    """Once in each run of `every` items, at a position that the annotator cannot predict."""
    return every > 0 and done % every == number(name, done // every) % every


def unseen_gold(connection: Connection, name: str) -> int | None:
    gold = judgments.alias("gold")
    unseen = select(func.min(gold.c.item)).where(gold.c.kind == "gold", ~seen_by(name, gold.c.item))
    return connection.scalar(unseen.where(~rulings.stands("retire", gold.c.item)))


def renew(connection: Connection, name: str, plan: AnnotationPlan, now: float) -> None:
    """Extend a running lease. An expired one is not revived, since the item may have gone to someone else."""
    live = update(annotators).where(annotators.c.name == name, annotators.c.held_until > now)
    connection.execute(live.values(held_until=now + 60 * plan.lease_minutes))


def hold(connection: Connection, name: str, item: int, plan: AnnotationPlan, now: float) -> None:
    """Reserve this very item, in place of the one that the annotator holds. It is for taking a skip back."""
    if rulings.is_excluded(connection, name):
        return
    connection.execute(UPDATE_ANNOTATOR, {"person": name, "held": item, "held_until": now + 60 * plan.lease_minutes})


def progress(connection: Connection, plan: AnnotationPlan, *among: ColumnElement[bool]) -> Progress:
    """Counted from the queue, or from a part of it."""
    items, collected = connection.execute(PROGRESS.where(*among), {"wanted": plan.people_per_item}).one()
    return Progress(items * plan.people_per_item, int(collected or 0))
