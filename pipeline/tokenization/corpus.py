"""Tokenised data on disk: written once, keyed by content, and memory-mapped when read."""

import json
import shutil
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

import pipeline.data
from pipeline.cache import cache_folder
from pipeline.data import limits
from pipeline.data.group import Comparison, Group, Message, Unusable, pool
from pipeline.data.reading import read
from pipeline.data.sources import Source, content_hash
from pipeline.data.stats import TOO_LONG, DataStats
from pipeline.data.uses import USE_FOR, Purpose
from pipeline.errors import UserError
from pipeline.hashing import digest, digest_files, number
from pipeline.tokenization.examples import BUILDERS, Example, latest_turns
from pipeline.tokenization.renderer import Chat

SCHEMA = pa.schema(
    {
        "key": pa.int64(),
        "identity": pa.int64(),
        "prompt": pa.list_(pa.int32()),
        "responses": pa.list_(pa.list_(pa.int32())),
        "comparisons": pa.list_(pa.list_(pa.float64())),
        "trained": pa.list_(pa.bool_()),
        "characters": pa.list_(pa.int32()),
        "group": pa.large_string(),
        "sound": pa.list_(pa.bool_()),
    }
)
UNMERGED = ("sft", "text")  # for the other purposes, rows with one prompt become one example
SKIPPED = "skipped.jsonl"
FILES = ("examples.arrow", "stats.json", SKIPPED)
# No token is this long on average, so longer text is too long without being tokenised.
CHARACTERS_PER_TOKEN = 100


@dataclass(frozen=True)
class Corpus:
    """Examples by position. Example i is made of the table rows `order[starts[i]:ends[i]]`."""

    table: pa.Table
    order: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    keys: np.ndarray  # each example's split key
    stats: DataStats
    skipped: Path

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Example:
        rows = self.order[self.starts[index] : self.ends[index]]
        examples = [from_row(self.table.slice(row, 1).to_pylist()[0]) for row in rows]
        return merge(examples) if len(examples) > 1 and examples[0].comparisons else examples[0]

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def select(self, chosen: np.ndarray) -> "Corpus":
        return replace(self, starts=self.starts[chosen], ends=self.ends[chosen], keys=self.keys[chosen])


def merge(examples: Sequence[Example]) -> Example:
    """Rows about one prompt become one group, so the prompt is computed once and weighs as much as any other."""
    responses: list[list[int]] = []
    characters: list[int] = []
    votes: list[Comparison] = []
    for example in examples:
        votes += [Comparison(len(responses) + i, len(responses) + j, share) for i, j, share in example.comparisons]
        responses += example.responses
        characters += example.characters
    kept, comparisons = pool([tuple(response) for response in responses], votes)
    unsound = {
        tuple(response)
        for example in examples
        for response, ok in zip(example.responses, example.sound, strict=True)
        if not ok
    }
    sound = [tuple(responses[i]) not in unsound for i in kept]
    return Example(
        examples[0].prompt, [responses[i] for i in kept], comparisons, (), [characters[i] for i in kept], sound=sound
    )


def from_row(row: dict[str, Any]) -> Example:
    comparisons = [Comparison(int(first), int(second), share) for first, second, share in row["comparisons"]]
    group = Group(**json.loads(row["group"])) if row["group"] else None
    return Example(row["prompt"], row["responses"], comparisons, row["trained"], row["characters"], group, row["sound"])


def to_row(key: int, identity: int, example: Example) -> dict[str, Any]:
    kept = ("prompt", "tools", "conversational", "columns")
    group = None
    if example.group:
        group = json.dumps({name: getattr(example.group, name) for name in kept}, default=str)
    return {**vars(example), "key": key, "identity": identity, "group": group}


def complete(folder: Path) -> bool:
    return all((folder / name).is_file() for name in FILES)


def load_corpus(sources: Sequence[Source], chat: Chat, purpose: Purpose, limit: int, shorten: bool) -> Corpus:
    """Tokenise the sources, or reuse the result of doing so. Rows over `limit` tokens are shortened or skipped."""
    here = Path(__file__)
    code = [
        *sorted(Path(pipeline.data.__file__).parent.glob("*.py")),
        here,
        *map(here.with_stem, ("renderer", "examples")),
    ]
    contents = [(source.path, content_hash(source)) for source in sources]
    key = digest(contents, chat.fingerprint, purpose, limit, shorten, digest_files(code))
    folder = cache_folder() / "tokens" / key[:32]
    if not complete(folder):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix="draft-") as scratch:
                (draft := Path(scratch, "tokens")).mkdir()
                write(draft, sources, chat, purpose, limit, shorten)
                if folder.exists() and not complete(folder):  # a cache cleaner deleted some of its files
                    shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
        except OSError as error:
            if not complete(folder):  # else another process wrote the same thing first
                remedy = "Set ALIGN_CACHE to a folder with room."
                raise UserError(f"Tokens cannot be written to {folder.parent}: {error.strerror}. {remedy}") from error
    table = pa.ipc.open_file(pa.memory_map(str(folder / "examples.arrow"))).read_all()
    order, starts = gather(table, purpose)
    ends = np.append(starts[1:], len(order))[: len(starts)]
    keys = table["key"].to_numpy()[order[starts]]
    stats = DataStats(**json.loads((folder / "stats.json").read_text()))
    return Corpus(table, order, starts, ends, keys, stats, folder / SKIPPED).select(np.argsort(order[starts]))


def gather(table: pa.Table, purpose: Purpose) -> tuple[np.ndarray, np.ndarray]:
    """An order of rows that puts those with one prompt together, and where each example starts in it."""
    if purpose in UNMERGED:
        return np.arange(len(table)), np.arange(len(table))
    identities = table["identity"].to_numpy()
    order = np.argsort(identities, kind="stable")
    _, starts, counts = np.unique(identities[order], return_index=True, return_counts=True)
    extra = []
    if purpose != "ppo" and len(table):
        sizes = pyarrow.compute.list_value_length(table["responses"]).to_numpy()[order]
        crowded = np.add.reduceat(sizes, starts) > limits.RESPONSES
        for start, count in zip(starts[crowded], counts[crowded], strict=True):
            distinct: set[tuple[int, ...]] = set()
            for place in range(start, start + count):
                added = set(map(tuple, table["responses"][int(order[place])].as_py()))
                if len(distinct | added) > limits.RESPONSES:
                    extra.append(place)
                    distinct = set()
                distinct |= added
    return order, np.union1d(starts, extra).astype(np.int64)


def size(message: Message) -> int:
    return len(message["content"] if len(message) == 2 else str(message))


def write(folder: Path, sources: Sequence[Source], chat: Chat, purpose: Purpose, limit: int, shorten: bool) -> None:
    encode, stats = BUILDERS[purpose], DataStats(USE_FOR[purpose])
    lengths = array("q")

    def measure(group: Group) -> tuple[list[Example], int]:
        characters = len(str(group.tools)) + sum(map(size, group.prompt))
        characters += max((size(response.message) for response in group.responses), default=0)
        if characters > CHARACTERS_PER_TOKEN * max(limit, 10_000):
            return [], max(limit + 1, characters // CHARACTERS_PER_TOKEN)
        return encode(chat, group, limit)

    def prepare(group: Group) -> list[dict[str, Any]]:
        key = group.key  # of the whole conversation, so that shortening moves nothing across the split
        examples, length = measure(group)
        lengths.append(length)
        if length > limit:
            if not shorten or not (shorter := latest_turns(group, lambda part: measure(part)[1] <= limit)):
                raise Unusable(TOO_LONG)
            group, examples = shorter, measure(shorter)[0]
            stats.shortened += 1
        if chat.unknown and any(
            4 * tokens.count(chat.unknown) > len(tokens) for example in examples for tokens in example.sequences
        ):
            raise Unusable("text that the model cannot read")
        identity = 0 if purpose in UNMERGED else number(key, group.prompt, group.tools)
        return [to_row(key, identity, example) for example in examples]

    with (folder / SKIPPED).open("w") as log, pa.ipc.new_file(str(folder / "examples.arrow"), SCHEMA) as writer:
        rows = (row for _, prepared in stats.select(read(sources), prepare, log) for row in prepared)
        while batch := list(islice(rows, 1000)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, SCHEMA))
    if lengths:
        median, high = np.percentile(lengths, [50, 95], method="higher")
        stats.tokens = {"median": int(median), "p95": int(high), "max": max(lengths), "total": sum(lengths)}
    (folder / "stats.json").write_text(json.dumps(vars(stats)))
