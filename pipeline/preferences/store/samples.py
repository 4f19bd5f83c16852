"""What a new sampling means for the samples that a store already holds."""

from collections.abc import Iterator
from typing import Any

from pipeline.preferences.store.records import Record
from pipeline.preferences.store.store import Store, pages


def for_training(store: Store) -> Iterator[Record]:
    """With the retired items."""
    return (record for record in store.records() if not record.item.collection)


def bring_up_to_date(
    store: Store, columns: dict[int, dict[str, Any]], current: set[str], retire_others: bool
) -> dict[str, int]:
    """`columns` are the prompts' own, by identity. `current` are the ids of the items that the sampling stands for."""

    def is_wanted(record: Record) -> bool:
        has_prompt = record.item.group.identity in columns
        # An excluded person's votes keep an item too, since the exclusion may be undone.
        is_ranked = record.settlement or any(vote.kind != "model" and not vote.skipped for vote in record.current)
        return record.item.id in current or (has_prompt and bool(is_ranked))

    corrected = retired = 0
    for page in pages(record for record in for_training(store) if record.item.origins):
        outdated = [each for each in page if retire_others and not each.item.retired and not is_wanted(each)]
        store.set_retired(outdated, True)
        store.set_retired([each for each in page if each.item.retired and is_wanted(each)], False)
        items = (record.item for record in store.find([each.item.id for each in page]).values())
        corrected += store.correct((item, columns.get(item.group.identity, {})) for item in items)
        retired += len(outdated)
    return {"corrected": corrected, "retired": retired}
