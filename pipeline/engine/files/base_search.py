"""The folders in which an adapter's base may be by now. Only its content says whether a folder really holds it."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PurePath

from pipeline.cache import file_hash
from pipeline.hashing import digest
from pipeline.patching import replaced_entry

BASES = "ALIGN_BASES"  # a list like PATH, of bases and of folders that hold bases
DOWNLOAD_NOTES = ".cache/huggingface/download"  # where `hf download --local-dir` notes each file's commit and hash


def endings(name: str) -> list[PurePath]:
    """For /a/b/c these are a/b/c, b/c and c."""
    parts = PurePath(name).relative_to(PurePath(name).anchor).parts
    return [PurePath(*parts[start:]) for start in range(len(parts))]


def near(run: Path, names: Sequence[str]) -> Iterator[Path]:
    """Where a base that had one of these names is, if it moved with the run.

    The nearest come first, so that a copy of a project uses its own base, and not the original's.
    """
    # Links may put the run's real folder outside its project, so the way in which it was named counts too.
    above = [*run.resolve().parents, *Path(os.path.abspath(run)).parents, Path.cwd()]
    for name in names:
        yield from (folder / ending for folder in above if folder != folder.parent for ending in endings(name))
        yield Path(name)
    yield from above  # the run may be kept inside its base


def listed(names: Sequence[str]) -> Iterator[Path]:
    folders = [Path(folder).expanduser() for folder in os.environ.get(BASES, "").split(os.pathsep) if folder]
    yield from (folder / ending for name in names for folder in folders for ending in endings(name))
    yield from folders


def holding_models(folders: Iterable[Path]) -> list[Path]:
    """Each of them once."""
    return list(dict.fromkeys(folder.resolve() for folder in folders if os.path.isfile(folder / "config.json")))


def also_listing(folders: Iterable[str]) -> AbstractContextManager[None]:
    """For this process and those that it starts."""
    entries = [*map(os.path.abspath, folders), os.environ.get(BASES, "")]
    return replaced_entry(os.environ, BASES, os.pathsep.join(entries))


def is_download(file: Path, commit: str) -> bool:
    """Whether `hf download --local-dir` fetched this file from that commit, and it is unchanged."""
    try:
        fetched_from, hub_hash, *_ = (file.parent / DOWNLOAD_NOTES / f"{file.name}.metadata").read_text().split()
    except (OSError, ValueError):
        return False
    if fetched_from != commit:
        return False
    if len(hub_hash) == 64:  # the Hub knows a large file by its SHA-256, and a small one as git does
        return file_hash(file) == digest([hub_hash])
    content = file.read_bytes()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest() == hub_hash
