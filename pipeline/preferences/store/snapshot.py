"""A store as training reads it: a JSON Lines file of its current votes, named by its content."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cache import cache_folder
from pipeline.console import say
from pipeline.data.group import Comparison, Group, Response, Unusable, assistant, from_scores
from pipeline.data.sources import Source
from pipeline.data.uses import Use, as_demonstration
from pipeline.errors import UserError, suggest
from pipeline.preferences.store.address import is_store
from pipeline.preferences.store.records import Item, Judgment, Record
from pipeline.preferences.store.rows import flagged, judged, to_row

if TYPE_CHECKING:
    from pipeline.preferences.store.store import Store

NOTHING = {
    "groups": "items. Add some with `align sample` or `align prefs import`",
    "prompts": "items. Add some with `align sample` or `align prefs import`",
    "preferences": "rankings to train on. Collect some with `align annotate` or `align prefs label`",
    "demonstrations": "response that was ranked best and not judged bad. Collect rankings with `align annotate`",
}


def as_files(sources: Sequence[Source], use: Use = "groups", quiet: bool = False) -> list[Source]:
    """Replace each store by its snapshot.

    `groups` gives a row for each current vote, and one for each item without a vote. The other uses leave out what
    is merely not ranked yet, which a stage would count as lost rows, and `prompts` and `demonstrations` give an item
    once however many people saw it.
    """
    return [snapshot(source, use, quiet) if is_store(source.path) else source for source in sources]


def pinned(sources: Sequence[Source]) -> list[Source]:
    """Give each store an `until`, so that the sources read the same later, while people keep voting."""

    def pin(source: Source) -> Source:
        with open_store(source) as store:
            return source.model_copy(update={"until": last_number(store, source)})

    return [pin(source) if is_store(source.path) else source for source in sources]


def open_store(source: Source) -> "Store":
    from pipeline.preferences.store.store import Store  # SQLAlchemy is slow to import, and most data is not a store

    for option in ("split", "config", "data_dir", "revision", "sheet", "columns"):
        if getattr(source, option):
            raise UserError(
                f"'{option}' does not apply to a store. Its options are labels, without, flag, until and limit."
            )
    return Store(source.path)


def last_number(store: "Store", source: Source) -> int:
    latest = store.latest()
    if source.until is not None and source.until > latest:
        raise UserError(f"{store.name} has only reached number {latest}, not {source.until}. Lower or remove until.")
    return latest if source.until is None else source.until


def snapshot(source: Source, use: Use, quiet: bool) -> Source:
    with open_store(source) as store:
        until = last_number(store, source)
        without = left_out(source.without, [name for _, name in store.judges()]) if source.without else set()
        groups_by_item = (
            groups(record.item, counted(record, source, without), use) for record in store.records("", until)
        )
        path, rows = write(
            group for item_groups in islice(filter(None, groups_by_item), source.limit) for group in item_groups
        )
    if not rows and source.flag:
        raise UserError(f"{store.name} holds no item with a response flagged as {source.flag} beside one that is not.")
    if not rows:
        filters = " with these options" if source.labels or source.without or source.until is not None else ""
        raise UserError(f"{store.name}{filters} holds no {NOTHING[use]}.")
    if not quiet:
        say(f"{store.name}: {rows:,} rows, as of number {until}. Add ,until={until} to read the same again.")
    return Source(path=str(path))


def left_out(joined: str, known: Sequence[str]) -> set[str]:
    """A name may itself hold a +, so the longest known name is taken first."""
    names, words = set(), joined.split("+")
    while words:
        count = next((n for n in range(len(words), 0, -1) if "+".join(words[:n]) in known), None)
        if count is None:
            hint = suggest(words[0], known) if known else "Its votes name nobody."
            raise UserError(f"The store has no annotator '{words[0]}' to leave out. {hint}")
        names.add("+".join(words[:count]))
        words = words[count:]
    return names


def counted(record: Record, source: Source, without: set[str]) -> list[Judgment]:
    """The votes to train on. A gold item is shown to every annotator as a check, so only the lead's answer counts."""
    kinds = ("human",) if source.labels == "human" else ("human", "model")
    answers = [judgment for judgment in record.current if judgment.kind in kinds and judgment.annotator not in without]
    if source.flag:
        return by_flag(record.item, answers, source.flag)
    votes = [answer for answer in answers if not answer.skipped]
    # Someone who flags a response as harmful may well skip the rest of the item.
    objections = [flag for answer in answers if answer.skipped for flag in answer.flags]
    return record.votes("gold") or [replace(vote, flags=[*vote.flags, *objections]) for vote in votes]


def by_flag(item: Item, answers: Sequence[Judgment], flag: str) -> list[Judgment]:
    """One vote, in which the responses that nobody flagged beat those that anybody did."""
    flags = [raised for answer in answers for raised in answer.flags]
    clean = [(index, flag) not in flags for index in range(len(item.group.responses))]
    vote = Judgment("", from_scores(clean), all_bad=any(answer.all_bad for answer in answers), flags=flags)
    return [vote] if any(clean) and not all(clean) else []


def groups(item: Item, votes: Sequence[Judgment], use: Use) -> list[Group]:
    if use == "prompts":
        return [replace(item.group, responses=())]
    if not votes:
        # A lone response that nobody has judged would be read as a demonstration.
        unranked = item.group if len(item.group.responses) > 1 else replace(item.group, responses=())
        return [unranked] if use == "groups" else []
    # Anyone's flag or all-bad goes on every row of the item, so that no row makes that response a demonstration.
    flags = [flag for vote in votes for flag in vote.flags]
    all_bad = any(vote.all_bad for vote in votes)
    if use == "demonstrations":
        return demonstrations(replace(flagged(item.group, flags), all_bad=all_bad), votes)
    vote_groups = [
        with_written(judged(item, replace(vote, flags=flags, all_bad=all_bad)), vote.written) for vote in votes
    ]
    return [group for group in vote_groups if group.comparisons or use == "groups"]


def with_written(group: Group, written: str) -> Group:
    """A written answer beats the responses that it replaces."""
    if not written.strip():
        return group
    count = len(group.responses)
    wins = [Comparison(index, count, 0.0) for index in range(count)]
    responses = [*group.responses, Response(assistant(written))]
    return replace(group, responses=responses, comparisons=[*group.comparisons, *wins], all_bad=False)


def demonstrations(group: Group, votes: Sequence[Judgment]) -> list[Group]:
    """What people wrote, or else the one response that all the votes together put first."""
    if written := dict.fromkeys(vote.written for vote in votes if vote.written.strip()):
        return [replace(group, responses=[Response(assistant(text))], all_bad=False) for text in written]
    try:
        return [
            as_demonstration(
                replace(group, comparisons=[comparison for vote in votes for comparison in vote.comparisons])
            )
        ]
    except Unusable:
        return []


def lines(content: Iterable[Group]) -> Iterator[bytes]:
    return (json.dumps(to_row(group)).encode() + b"\n" for group in content)


def write(content: Iterable[Group]) -> tuple[Path, int]:
    folder = cache_folder() / "snapshots"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            draft, checksum, rows = Path(scratch, "rows"), hashlib.sha256(), 0
            with draft.open("wb") as file:
                for line in lines(content):
                    file.write(line)
                    checksum.update(line)
                    rows += 1
            return draft.replace(folder / f"{checksum.hexdigest()}.jsonl"), rows
    except OSError as error:
        raise UserError(f"A snapshot cannot be written in {folder}: {error.strerror}. Set ALIGN_CACHE.") from None
