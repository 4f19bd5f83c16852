"""A checkpoint is a folder: each process's tensors as safetensors, and the plain values as JSON. Nothing is pickled.

torch.distributed.checkpoint writes the tensors, and reads them back on any number of processes. The folder is written
beside the others and then renamed.
"""

import json
import shutil
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from pipeline.console import say
from pipeline.distributed.sharding import local
from pipeline.distributed.world import World, exchange
from pipeline.errors import UserError, first_line
from pipeline.hashing import checksum, digest
from pipeline.outputs.workspace import flush_names, write_json

VALUES, DRAFT = "state.json", "partial"
# A process holds a file in memory, twice, while it writes it.
FILES, SMALLEST_FILE, LARGEST_FILE = 32, 1 << 23, 1 << 29


def checksums(folder: Path, world: World | None) -> dict[str, int]:
    def listing() -> list[str]:
        return sorted(path.name for path in folder.glob("*.safetensors"))

    def work(names: list[str]) -> list[int]:
        return [checksum(folder / name) for name in names]

    names = world.once(listing) if world else listing()
    return dict(zip(names, world.spread(names, [1] * len(names), work) if world else work(names), strict=True))


@contextmanager
def processes(world: World | None) -> Iterator[dict[str, Any]]:
    """Yields the options that tell PyTorch who takes part."""
    with warnings.catch_warnings(), exchange():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield {"process_group": world.group} if world and world.size > 1 else {"no_dist": True}


def file_numbers(tensors: Mapping[str, Tensor], shards: int) -> dict[str, int]:
    """By whole sizes, so that every process numbers them alike."""
    sizes = [
        tensor.numel() * tensor.element_size() // (shards if isinstance(tensor, DTensor) else 1)
        for tensor in tensors.values()
    ]
    file_size = min(max(sum(sizes) // FILES, SMALLEST_FILE), LARGEST_FILE)
    return {name: 1 + start // file_size for name, start in zip(tensors, accumulate(sizes, initial=0), strict=False)}


def unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, as the 8-bit optimiser's tables do."""
    users = Counter(local(tensor).untyped_storage().data_ptr() for tensor in tensors.values())
    return {
        name: tensor.clone() if users[local(tensor).untyped_storage().data_ptr()] > 1 else tensor.contiguous()
        for name, tensor in tensors.items()
    }


def write(folder: Path, step: int, tensors: dict[str, Tensor], values: dict[str, Any], world: World | None) -> None:
    """Every process calls this together. With no `world`, this process writes alone."""
    draft = folder / DRAFT

    def on_main(work: Any) -> None:
        def attempt() -> None:
            try:
                work()
            except OSError as error:
                raise unwritten(folder, error) from None

        world.once(attempt) if world else attempt()

    def prepare() -> None:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)

    def publish() -> None:
        write_json(draft / VALUES, content | {"digest": digest(content)})
        flush_names(draft)
        draft.rename(folder / f"step-{step:09d}")
        flush_names(folder)

    on_main(prepare)
    numbers = file_numbers(tensors, world.size if world else 1)
    try:
        with processes(world) as options:
            writer = dcp.HuggingFaceStorageWriter(str(draft), numbers, save_distributed=True)
            dcp.save(unshared(tensors), storage_writer=writer, **options)
    except dcp.CheckpointException as error:
        raise unwritten(folder, next(iter(error.failures.values()))[0]) from None
    content = json.loads(json.dumps({"step": step, "values": values, "checksums": checksums(draft, world)}))
    on_main(publish)


def unwritten(folder: Path, error: BaseException) -> UserError:
    shutil.rmtree(folder / DRAFT, ignore_errors=True)
    return UserError(
        f"The checkpoint could not be written in {folder}: {first_line(error)}. Free some space and repeat the "
        "command, which resumes from the checkpoint before."
    )


def saved(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in folder.glob("step-" + "[0-9]" * 9) if path.is_dir())


def remove(path: Path) -> None:
    """It is renamed first, so that a kill leaves no part of it under a checkpoint's name."""
    shutil.rmtree(draft := path.with_name(DRAFT), ignore_errors=True)
    shutil.rmtree(path.rename(draft))


def keep_newest(folder: Path, count: int) -> None:
    for old in saved(folder)[:-count]:
        remove(old)


def read_content(path: Path) -> dict[str, Any] | None:
    """The step, the values and the checksums, or None if they are damaged."""
    try:
        content = json.loads((path / VALUES).read_bytes())
        return dict(content) if content.pop("digest") == digest(content) else None
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None


def newest(folder: Path, world: World) -> tuple[Path, dict[str, Any]] | None:
    """The latest whole checkpoint and its content. Damaged later ones are removed, or they would push it out."""
    damaged: list[Path] = []
    for path in reversed(world.once(lambda: saved(folder))):
        content = world.once(lambda path=path: read_content(path))  # type: ignore[misc]
        if content and content["checksums"] == checksums(path, world):
            for later in damaged:
                say(f"{later} is damaged, so the one before it is used.")
            world.once(lambda: [remove(later) for later in damaged])  # type: ignore[func-returns-value]
            return path, content
        damaged.append(path)
    if damaged:
        raise UserError(f"Every checkpoint in {folder} is damaged. Remove that folder to start again.")
    return None


def shapes(path: Path) -> dict[str, Tensor]:
    """The checkpoint's tensors, without their values."""
    entries: Any = dcp.HuggingFaceStorageReader(str(path)).read_metadata().state_dict_metadata
    return {
        name: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta") for name, entry in entries.items()
    }


def read_into(path: Path, tensors: dict[str, Tensor], world: World) -> None:
    try:
        with processes(world) as options:
            dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(path)), **options)
    except dcp.CheckpointException as error:
        cause = first_line(next(iter(error.failures.values()))[0])
        raise UserError(f"{path} does not fit this run: {cause}. Remove {path.parent} to start again.") from None
