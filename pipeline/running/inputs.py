"""A stage's data and folder, checked before any weights are loaded."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline import cache
from pipeline.console import say
from pipeline.data.reading import Entries, read
from pipeline.data.sources import HUB_NAME, Source
from pipeline.data.stats import DataStats
from pipeline.data.uses import Purpose, Use
from pipeline.distributed.world import World
from pipeline.engine import cpu_tuning, memory
from pipeline.engine.files.architecture import loading_facts
from pipeline.engine.files.source import ModelSource
from pipeline.errors import UserError
from pipeline.hashing import digest
from pipeline.outputs.identity import changed_entries
from pipeline.outputs.output import RUN, Output, read_output
from pipeline.outputs.snapshots import snapshots_in
from pipeline.outputs.work_files import saved_step
from pipeline.outputs.workspace import Workspace, differences
from pipeline.preferences.store.datasets import Votes, open_datasets, pinned
from pipeline.sampling.sampler import Decoding
from pipeline.settings.parsing import Settings
from pipeline.settings.parts import Generating, Rendering, new_tokens
from pipeline.tokenization.corpus import Corpus, load_corpus
from pipeline.tokenization.renderer import Chat


class Data:
    """Sources as they are at this moment: every process reads the same, even from a store that is being voted in."""

    def __init__(self, sources: Sequence[Source], use: Use, world: World) -> None:
        self.world = world
        self.sources = world.once(lambda: pinned(sources))
        self.datasets = open_datasets(self.sources, use)
        self.hashes = world.once(lambda: [dataset.content_hash() for dataset in self.datasets])

    def entries(self) -> Entries:
        return read(self.datasets)

    def described(self) -> list[dict[str, Any]]:
        return [
            source.model_dump(mode="json", exclude_defaults=True) | {"hash": content}
            for source, content in zip(self.sources, self.hashes, strict=True)
        ]

    def hub_names(self) -> list[str]:
        names = (str(source.path) for source in self.sources)
        return [name for name in names if HUB_NAME.fullmatch(name) and not os.path.exists(name)]

    def model_made(self, stats: DataStats) -> list[str]:
        """Which of "answers" and "labels" are known to come from a model, at least in part."""
        stores = (dataset.model_made for dataset in self.datasets if isinstance(dataset, Votes))
        return sorted(({"labels"} if stats.model_labelled and stats.use != "prompts" else set()).union(*stores))

    def labelling_models(self) -> list[str]:
        return sorted({name for dataset in self.datasets if isinstance(dataset, Votes) for name in dataset.labellers})

    def corpus(self, purpose: Purpose, chat: Chat | None, limit: int, settings: Rendering) -> Corpus:
        def load() -> Corpus:
            # Another node's copy of a file may differ, and must not be cached as this one.
            hashes = self.hashes if self.world.is_main else [dataset.content_hash() for dataset in self.datasets]
            drop_system = settings.system_prompt == ""
            return load_corpus(self.datasets, hashes, chat, purpose, limit, settings.keep_latest_turns, drop_system)

        if self.world.size > 1:
            self.world.once(lambda: len(load()))  # the others then find it in the cache
        corpus = load()
        if self.world.size > 1 and len(set(self.world.gather(digest(corpus.keys.tolist(), corpus.stats.tokens)))) > 1:
            raise UserError("The processes read different data. Give every node the same files and the same command.")
        corpus.stats.require_enough(settings.max_skipped)
        return corpus


def provenance(settings: Settings, source: ModelSource, quantize: str) -> dict[str, Any]:
    """How every model's manifest begins."""
    files = source.base.recorded
    base: dict[str, Any] = {"name": files.name, "revision": files.revision, "hash": files.hash}
    base |= {"quantize": quantize, "form": source.form}
    earlier = None if files.revision else read_output(Path(files.name))  # a run with full weights, which may be deleted
    first = {"first_base": earlier.manifest.get("first_base", earlier.manifest["base"])} if earlier else {}
    return first | {
        "settings": settings.model_dump(mode="json"),
        "base": base | source.generation_start() | loading_facts(source),
        "parent": {"name": source.name, "hash": source.identity},
    }


def decoding(settings: Generating, chat: Chat, limit: int, models: Sequence[ModelSource] = ()) -> Decoding:
    """By default there is room for the answers of each of these models, as far as its training found their length."""
    needed = max((model.manifest.get("chosen", {}).get("max_new_tokens", 0) for model in models), default=0)
    most = new_tokens(settings, limit, needed)
    return Decoding(most, chat.stop_tokens, settings.temperature, getattr(settings, "top_p", 1))


@contextmanager
def claimed(workspace: Workspace, inputs: Sequence[ModelSource], world: World) -> Iterator[Output | Path]:
    """Yields the finished output if there is one, else the folder to work in."""

    def claim() -> Output | Path:
        for name in (files.name for model in inputs for files in (model.own, model.base) if files.revision is None):
            if os.path.isdir(workspace.out) and os.path.samefile(workspace.out, name):
                raise UserError(f"{workspace.out} is also an input of this command. Choose another --out.")
            if any(os.path.samefile(snapshot, name) for snapshot in snapshots_in(workspace.out).values()):
                raise UserError(f"{name} would be replaced with the rest of {workspace.out}. Choose another --out.")
        return workspace.claim()

    def failed(number: int, filename: object = None) -> UserError:
        is_ours = filename is None or Path(str(filename)).is_relative_to(workspace.out)
        place = f"Cannot write to {workspace.out}" if is_ours else filename
        resumes = ", which resumes" if saved_step(workspace.folder) else ""
        return UserError(f"{place}: {os.strerror(number)}. Mend that and repeat the command{resumes}.")

    first, *others = world.gather(workspace.identity)
    if other := next((identity for identity in others if changed_entries(first, identity)), None):
        raise UserError(f"The processes were given different runs ({differences(first, other)}). Give all the same.")
    try:
        found = world.once(claim)  # a node that looked for the folder before it is made would remember it as missing
        if isinstance(found, Output):
            say(f"{found.path} is finished already, with these settings and inputs.")
        elif world.any(not (found / RUN).exists()):
            raise UserError(f"Not every process sees {found}. Put --out on a file system that all nodes share.")
        with cpu_tuning.keeping_pages(world.device), cache.in_use():
            yield found
    except OSError as error:
        if error.errno is None:
            raise
        raise failed(error.errno, error.filename2 or error.filename) from error  # a copy's second name is its target
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, RuntimeError | MemoryError) and memory.is_exhausted(error):
            raise UserError(f"Out of memory for the weights and their optimiser. {memory.SMALLER_WEIGHTS}") from error
        if system_error := re.search(r"\(os error (\d+)\)", str(error)):  # as safetensors and tokenizers report one
            raise failed(int(system_error[1])) from error
        raise
    finally:
        workspace.release()
