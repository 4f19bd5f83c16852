"""An output folder while a run has it: claimed, resumed or replaced, and marked finished last."""

import json
import os
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from pipeline.console import say
from pipeline.errors import UserError
from pipeline.outputs.output import MANIFEST, METRICS, RUN, Output, read_output, read_record

CHECKPOINTS = "checkpoints"
DRAFT = "draft"  # the result is written here, and moves up once it is whole
REPLACEMENT = "replacement"  # a run works here while the folder still holds another run's result
LOCK = ".lock"
# A folder that holds any of these, and no record of ours, has someone's files that a run would destroy.
OURS = (
    MANIFEST,
    RUN,
    METRICS,
    CHECKPOINTS,
    DRAFT,
    REPLACEMENT,
    "README.md",
    "*config.json",
    "*.safetensors",
    "tokenizer*",
    "report.*",
    "samples.jsonl",
    "skipped.jsonl",
    "chat_template.jinja",
)
LIBRARIES = ("align", "torch", "transformers", "peft", "accelerate", "datasets", "bitsandbytes")


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def flush_names(folder: Path) -> None:
    """Make renames outlast a power cut, before anything that they replace is removed. Not every system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, content: object) -> None:
    """Either the whole file appears, or none of it."""
    draft = path.with_name(f".{path.name}.{uuid4().hex}.part")  # runs that share a cache may write it together
    draft.write_text(json.dumps(content, indent=2) + "\n")
    flush(draft)
    draft.replace(path)


def versions() -> dict[str, str]:
    found = {}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    def change(name: str) -> str:
        values = old.get(name), new.get(name)
        brief = all(len(str(value)) < 20 and not isinstance(value, list) for value in values)
        return f"{name} was {values[0]}, is now {values[1]}" if brief else f"{name} has changed"

    if old["stage"] != new["stage"]:
        return change("stage")
    return "; ".join(change(name) for name in old | new if old.get(name) != new.get(name))


def require_no_foreign_files(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a folder.")
    clash = next((path for name in OURS for path in out.glob(name)), None)
    if clash and not read_record(out / RUN) and not read_record(out / MANIFEST):
        raise UserError(f"{out} holds {clash.name}, which align did not write. Choose another --out.")


def stored_records(out: Path) -> list[dict[str, Any]]:
    """Those of the finished and unfinished runs in an output folder."""
    paths = out / MANIFEST, out / RUN, out / REPLACEMENT / RUN
    return [record for path in paths if (record := read_record(path))]


def has_checkpoints(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob("step-*"))


def unfinished_records(out: Path) -> list[dict[str, Any]]:
    """Those of the runs in an output folder that have work to resume from."""
    folders = filter(has_checkpoints, (out, out / REPLACEMENT))
    return [record for folder in folders if (record := read_record(folder / RUN))]


class Workspace:
    """`record` says which run this is. identity.py makes it."""

    def __init__(self, out: Path, record: dict[str, Any], overwrite: bool, renewable: str = "") -> None:
        self.out, self.overwrite = out, overwrite
        self.renewable = renewable  # a result that differs only in this entry is out of date, and is replaced unasked
        self.record, self.identity = record, record["identity"]
        self.folder = out
        self.lock = FileLock(out / LOCK, timeout=0)
        self.created = self.started = False

    def claim(self) -> Output | Path:
        """The finished output if this very run has been done, else the folder to work in."""
        if (done := self.finished()) and not (self.out / RUN).exists():
            return done
        require_no_foreign_files(self.out)
        self.created = not self.out.exists()
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        except Timeout:
            raise UserError(f"Another run is writing to {self.out}. Wait for it, or choose another --out.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.out}: {error.strerror}. Choose another --out.") from None
        for folder in (self.out, self.out / REPLACEMENT):
            if read_record(folder / DRAFT / MANIFEST):
                self.publish(folder)  # a run was killed while its whole result was moving into place
        if (self.out / RUN).exists() and read_output(self.out):
            self.tidy()  # or just after
        if done := self.finished():
            return done
        if earlier := read_output(self.out):
            changed = differences(earlier.manifest["identity"], self.identity) or "some of its files are missing"
            ignored, self.folder = {self.renewable: None}, self.out / REPLACEMENT
            self.overwrite |= earlier.manifest["identity"] | ignored == self.identity | ignored
            begun = read_record(self.folder / RUN)
            if not begun and any(self.folder.glob("[!.]*")):
                raise UserError(f"{self.out} holds {REPLACEMENT}, which align did not write. Choose another --out.")
            if not begun or begun["identity"] != self.identity:  # else the user has agreed to this already
                self.require_overwrite(f"{self.out} holds the result of another run ({changed}).")
        self.begin()
        return self.folder

    def finished(self) -> Output | None:
        output = read_output(self.out)
        if not output or output.manifest["identity"] != self.identity:
            return None
        return output if all((self.out / name).exists() for name in output.manifest["files"]) else None

    def require_overwrite(self, cause: str) -> None:
        if not self.overwrite:
            remedy = "Choose another --out, or replace it with --overwrite (in a recipe, --set STAGE.overwrite=true)."
            raise UserError(f"{cause} {remedy}")
        say(f"{cause} It will be replaced.")

    def begin(self) -> None:
        unfinished = read_record(self.folder / RUN)
        if unfinished and unfinished["identity"] != self.identity:
            if has_checkpoints(self.folder):
                changed = differences(unfinished["identity"], self.identity)
                self.require_overwrite(
                    f"{self.folder} holds an unfinished run that this one cannot continue ({changed})."
                )
            self.clear()
        shutil.rmtree(self.folder / DRAFT, ignore_errors=True)
        self.folder.mkdir(exist_ok=True)
        write_json(self.folder / RUN, self.record)
        self.started = True

    def clear(self) -> None:
        for name in (CHECKPOINTS, DRAFT):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        for name in (METRICS, RUN):
            (self.folder / name).unlink(missing_ok=True)

    def finish(self, details: dict[str, Any]) -> Output:
        """Publish the files in the draft folder, with the metrics, under a manifest of these details."""
        draft = self.folder / DRAFT
        if (self.folder / METRICS).exists():
            shutil.copy(self.folder / METRICS, draft)
        files = sorted(path.name for path in draft.iterdir())
        for path in filter(Path.is_file, draft.iterdir()):
            flush(path)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        earlier = read_output(self.out)
        replaced = sorted(set(earlier.manifest["files"]) - set(files)) if earlier else []
        manifest = (
            self.record | details | {"files": files, "replaced": replaced, "finished": now, "versions": versions()}
        )
        write_json(draft / MANIFEST, manifest)
        self.started = False
        self.publish(self.folder)
        return Output(self.out, json.loads(json.dumps(manifest)))

    def publish(self, folder: Path) -> None:
        """Every step can be repeated, so a kill at any moment leaves work that the next claim completes."""
        draft = folder / DRAFT
        manifest = json.loads((draft / MANIFEST).read_bytes())
        record = {name: manifest[name] for name in self.record if name in manifest}
        write_json(self.out / RUN, record | {"replacing": folder != self.out})
        (self.out / MANIFEST).unlink(missing_ok=True)
        for name in manifest["replaced"]:
            (self.out / Path(name).name).unlink(missing_ok=True)
        for name in manifest["files"]:
            if (draft / name).exists():
                (draft / name).replace(self.out / name)
        (draft / MANIFEST).replace(self.out / MANIFEST)
        flush_names(self.out)
        self.tidy()

    def tidy(self) -> None:
        """Beside an earlier result a run works in a folder of its own, and the other names may be the user's."""
        replacing = (read_record(self.out / RUN) or {}).get("replacing")
        for name in (REPLACEMENT,) if replacing else (CHECKPOINTS, DRAFT, REPLACEMENT):
            shutil.rmtree(self.out / name, ignore_errors=True)
        (self.out / RUN).unlink()

    def release(self) -> None:
        """A run that ends with nothing to resume from leaves nothing behind."""
        if not self.lock.is_locked:
            return
        if self.started and not has_checkpoints(self.folder):
            self.clear()
            with suppress(OSError):
                (self.out / REPLACEMENT).rmdir()
        with suppress(OSError):
            (self.out / LOCK).unlink()
        self.lock.release()
        if self.created:
            with suppress(OSError):
                self.out.rmdir()
