"""Which of a folder's files are read."""

import re
from pathlib import Path

from pipeline.data import files
from pipeline.errors import UserError

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "devset", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testset", "testing", "holdout", "heldout", "held"], "test"),
}
FILLERS = {"of", "out", "part", "shard", "set", "data", "split"}  # words that leave `test_set-1-of-2` a plain test file


def folder_files(folder: Path, split: str | None) -> tuple[list[Path], dict[Path, str]]:
    """The files to read, and why each of the others is left out. Hidden files and lock files are neither."""
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if not any(part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(folder).parts)
        if path.is_file()
    ]
    notes = re.compile(r"(readme|licen[cs]e)(\.|$)|dataset_infos?\.json")
    data = [path for path in visible if files.kind(path) and not notes.match(path.name.lower())]
    if not data:
        raise UserError(f"{folder} holds no data files. Their endings are {' '.join(files.KINDS)}, also with .gz.")
    data = [path for path in data if files.kind(path) != "lines"] or data  # beside other data, text files are notes
    splits = {path: split_named(path.relative_to(folder)) for path in data}
    chosen = choose_split(folder, splits, split)
    left_out = dict.fromkeys(visible, "not a data file") | {path: f"{splits[path] or 'train'} split" for path in data}
    for path in chosen:
        del left_out[path]
    return chosen, left_out


def words(path: Path) -> list[list[str]]:
    """Those of each folder's name, and of the file's without its endings."""
    name = Path(path.name.lower().removesuffix(".gz")).stem
    return [re.findall("[a-z]+", part.lower()) for part in (*path.parts[:-1], name)]


def split_named(path: Path) -> str | None:
    return next((SPLIT_WORDS[word] for part in words(path) for word in part if word in SPLIT_WORDS), None)


def other_words(part: list[str]) -> tuple[str, ...]:
    return tuple(word for word in part if word not in SPLIT_WORDS and word not in FILLERS)


def choose_split(folder: Path, splits: dict[Path, str | None], wanted: str | None) -> list[Path]:
    """Keep a folder's test files out of training: where names say which split a file is, read only one split."""
    present = sorted({split or "train" for split in splits.values()})
    if not wanted and len(present) == 1:
        return list(splits)
    choices = f"Add ,split=NAME with one of: {', '.join(present)}."
    if not wanted and (doubtful := doubtful_files(folder, splits)):
        raise UserError(
            f"In {folder}, {', '.join(path.name for path in doubtful[:5])} may be held-out data, or data to read with "
            f"the rest. {choices} Or read every file with the glob '{folder}/**'."
        )
    if chosen := [path for path, split in splits.items() if (split or "train") == SPLIT_WORDS.get(wanted or "train")]:
        return chosen
    raise UserError(f"{folder} has no '{wanted}' files. {choices}")


def doubtful_files(folder: Path, splits: dict[Path, str | None]) -> list[Path]:
    """A file is surely held out if its name is just the split's, or a training file's with the split exchanged.

    So `test.csv` is, and `chat_test.csv` beside `chat_train.csv`. `unit_test_writing.csv` is not.
    """

    def topic(path: Path) -> tuple[str, ...]:
        return other_words(next(part for part in words(path.relative_to(folder)) if SPLIT_WORDS.keys() & part))

    trained = {topic(path) for path, split in splits.items() if split == "train"}
    sure = trained | {()} if trained else set()
    return [path for path, split in splits.items() if split not in (None, "train") and topic(path) not in sure]
