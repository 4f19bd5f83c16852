"""What some sources' rows about an item add to a store's judgments of it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pipeline.hashing import digest
from pipeline.preferences.store.migrations.first_imports import FirstImports
from pipeline.preferences.store.names import Voter, person, tidy_name
from pipeline.preferences.store.records import (
    Item,
    Judgment,
    Record,
    Ruling,
    Sheet,
    latest_last,
    latest_rulings,
    positions,
)
from pipeline.preferences.store.sheets import File
from pipeline.preferences.store.times import now


@dataclass(slots=True)
class Offer:
    """All that the sources say of one item, with its responses in the order of its first row."""

    item: Item
    place: str  # of that row
    is_copy: bool  # it comes from a store or an export, whose columns may be out of date
    copied: list[Judgment] = field(default_factory=list)  # from a store or an export, with their keys and times
    votes: list[tuple[File, Judgment]] = field(default_factory=list)  # from other rows, each with its file
    rows: list[tuple[File, str]] = field(default_factory=list)  # each file and person with a row, even a blank one
    rulings: tuple[Ruling, ...] = ()  # from a store or an export
    is_wanted: bool = False  # some row is not ruled out

    def copy(self, record: Record, index: Sequence[int]) -> None:
        """`index` says where each of the record's responses stands here."""
        self.copied += [judgment.renumbered(index) for judgment in record.judgments]
        if record.rulings:
            self.rulings = latest_rulings(self.rulings, (ruling.renumbered(index) for ruling in record.rulings))


def with_edits(stored: Sequence[Judgment], copied: Sequence[Judgment]) -> list[Judgment]:
    """A ranking that was changed in an exported file is its voter's new answer."""
    verdicts = {judgment.key: judgment.verdict for judgment in stored}
    return [
        vote
        if verdicts.get(vote.key, vote.verdict) == vote.verdict
        else replace(vote, key=digest(vote.key, vote.verdict)[:32], at=now())
        for vote in copied
    ]


@dataclass
class VoteMerger:
    """Works out what an offer adds to a store."""

    sheets: dict[File, Sheet]
    names: dict[str, str]  # each person's name as the store spells it
    replaced: int = 0

    def spelt(self, judgment: Judgment) -> Judgment:
        if judgment.kind != "human" or not judgment.annotator:
            return judgment
        name = self.names.setdefault(person(judgment.annotator), tidy_name(judgment.annotator))
        return judgment if name == judgment.annotator else replace(judgment, annotator=name)

    def news(self, offer: Offer, stored: Record | None) -> Record:
        item, earlier = (stored.item, list(stored.judgments)) if stored else (offer.item, [])
        index = positions(offer.item, item)
        copied = [self.spelt(judgment.renumbered(index)) for judgment in offer.copied]
        added = latest_last(earlier, with_edits(earlier, copied)) if copied else []
        votes = [(file, vote if index == sorted(index) else vote.renumbered(index)) for file, vote in offer.votes]
        added += self.changed_votes(item, votes, offer.rows, earlier + added)
        if stored:
            self.replaced += len({vote.voter for vote in added} & {vote.voter for vote in earlier})
        return Record(item, added, [ruling.renumbered(index) for ruling in offer.rulings])

    def changed_votes(
        self, item: Item, votes: list[tuple[File, Judgment]], rows: list[tuple[File, str]], earlier: list[Judgment]
    ) -> list[Judgment]:
        """A voter's rows are news if their last one differs from what that voter's rows last said."""
        by_voter: defaultdict[Voter, list[Judgment]] = defaultdict(list)
        nameless_rows: defaultdict[File, int] = defaultdict(int)  # in each file, where each is another person's
        first_imports = FirstImports(item, earlier)
        for file, vote in votes:
            sheet = self.sheets[file].id
            if not vote.annotator:
                nameless_rows[file] += 1
                sheet += f"-{nameless_rows[file]}"
                if first_imports.claim(vote):
                    continue
            vote = replace(self.spelt(vote), sheet=sheet)
            by_voter[vote.voter].append(vote)
        for vote in self.taken_back(Record(item, earlier), rows) if earlier else ():
            if vote.voter not in by_voter:
                by_voter[vote.voter].append(Judgment(vote.annotator, kind=vote.kind, skipped=True, sheet=vote.sheet))
        imported = {vote.voter: vote for vote in earlier if vote.sheet or vote.key in first_imports.keys}
        counts = Counter(vote.voter for vote in earlier) if earlier else {}
        return [
            replace(vote, key=digest(item.id, voter, vote.verdict, counts.get(voter, 0) + place)[:32])
            for voter, said in by_voter.items()
            if voter not in imported or imported[voter].verdict != said[-1].verdict
            for place, vote in enumerate(said)
        ]

    def taken_back(self, record: Record, rows: list[tuple[File, str]]) -> list[Judgment]:
        """The standing votes that these rows speak for. One that they do not repeat is withdrawn."""
        speakers = {(self.sheets[file].id, name) for file, named in rows for name in ("", named)}
        votes = record.votes("human", "model")
        return [vote for vote in votes if (vote.sheet.partition("-")[0], person(vote.annotator)) in speakers]
