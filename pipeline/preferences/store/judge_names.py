"""A judge's name in a store is NAME@VERSION. It keeps the NAME that it first voted under, however it is edited."""

import os
from pathlib import Path

from pipeline.data.group import JUDGE_VERSION
from pipeline.preferences.store.records import Sheet
from pipeline.preferences.store.store import Store

PREFIX = "judge "  # of the id under which a store keeps a judge's place, among its sheets


def place_of(name: str) -> tuple[str, str]:
    """A reward's path, and the name of its function if it is one. A name that is no path stays as it is."""
    path, function = name.rsplit(":", 1) if ".py:" in name else (name, "")
    return os.path.realpath(path) if os.path.exists(path) else path, function


def judge_name(store: Store, given: str, identity: str, former: str = "") -> str:
    """The store notes where the judge is now. It keeps a `former` identity, if it has voted under that."""
    path, function = place_of(given)
    voters = [name for kind, name in store.judges() if kind == "model" and JUDGE_VERSION.search(name)]
    has_former = any(voter.endswith(f"@{former[:8]}") for voter in voters)
    version = f"@{(former if has_former else identity)[:8]}"
    places = {name: place_of(name) for name in (JUDGE_VERSION.sub("", voter) for voter in voters)}
    noted = {sheet.id.removeprefix(PREFIX): (sheet.path, sheet.tab) for sheet in store.sheets()}
    places |= {name: noted[name] for name in places.keys() & noted.keys()}
    gone = [name for name, (old, _) in places.items() if not os.path.exists(old)]
    by_file_name = {name: (Path(old).name, old_function) for name, (old, old_function) in places.items()}
    candidates = [
        *(name for name, place in places.items() if place == (path, function)),
        *(voter.removesuffix(version) for voter in voters if voter.endswith(version)),  # moved, and unchanged
        *(name for name in gone if name == given[-150:]),  # moved with its project
        *(name for name in gone if function and by_file_name[name] == (Path(path).name, function)),
        *([] if given[-150:] in places else [given[-150:]]),
        f"{path}:{function}".removesuffix(":")[-150:],  # another judge has the name that this one was given
    ]
    store.note_sheets([Sheet(PREFIX + candidates[0], path, function, "")])
    return candidates[0] + version
