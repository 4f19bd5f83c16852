"""A linear probe's features, kept in the cache for each conversation."""

import io
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from uuid import uuid4

import numpy as np

from pipeline.cache import cache_folder, mark_used, remove, write_file
from pipeline.console import progress
from pipeline.engine.files.source import ModelSource
from pipeline.engine.loading import ModelLoader
from pipeline.hashing import digest, number
from pipeline.running.memo import libraries
from pipeline.tokenization.corpus import Corpus
from pipeline.tokenization.examples import Example
from pipeline.tokenization.rows import whole_rows

CHUNK = 64  # prompts between two saves


def remembered_states(
    loader: ModelLoader, source: ModelSource, examples: Corpus | Sequence[Example]
) -> list[np.ndarray]:
    """[responses, H] for each example. A conversation's state is computed once, in whatever data it turns up."""
    world, model = loader.world, loader.frozen(source)
    folder = (
        cache_folder()
        / "states"
        / digest(source.identity, loader.key(source), str(model.backbone.placement), libraries())
    )
    keys = [[number(sequence) for sequence in example.sequences] for example in examples]
    known = world.once(lambda: read_states(folder, [key for group in keys for key in group]))
    lacking = [any(key not in known for key in group) for group in keys]
    missing = (pair for pair, lacks in zip(zip(keys, examples, strict=True), lacking, strict=True) if lacks)
    with progress("features", sum(lacking)) as advance:
        while chunk := list(islice(missing, CHUNK)):
            found = model.infer([whole_rows(example.sequences) for _, example in chunk], model.states)
            states = (state[0].numpy() for group in found for state in group)
            new = dict(zip((key for group, _ in chunk for key in group), states, strict=True))
            world.once(partial(write_states, folder, new))
            known |= new
            advance(len(chunk))
    return [np.stack([known[key] for key in group]) for group in keys]


def read_states(folder: Path, keys: list[int]) -> dict[int, np.ndarray]:
    known: dict[int, np.ndarray] = {}
    wanted = set(keys)
    mark_used(folder)
    for path in sorted(folder.glob("*.npz")):
        try:
            with path.open("rb") as file, np.load(file) as saved:
                if wanted.intersection(saved_keys := saved["keys"].tolist()):
                    known |= zip(saved_keys, saved["states"], strict=True)
        except Exception:  # a damaged archive fails its checksum, or in one of many other ways
            remove(path)
    return known


def write_states(folder: Path, states: dict[int, np.ndarray]) -> None:
    np.savez(archive := io.BytesIO(), keys=list(states), states=list(states.values()))
    write_file(folder / f"{uuid4().hex}.npz", archive.getvalue())
