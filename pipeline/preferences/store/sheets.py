"""Which of the files that votes were imported from a file is, so that its corrections replace its own votes."""

import os
from collections.abc import Sequence
from pathlib import Path

from pipeline.hashing import digest, digest_files
from pipeline.preferences.store.records import Sheet

File = tuple[str, str]  # a path, and the sheet or split that was read of it


def recognise(files: Sequence[File], known: Sequence[Sheet]) -> dict[File, Sheet]:
    """A file is a known one if it has its path, or its bytes and either its name or no original left beside it."""
    found: dict[File, Sheet] = {}
    for file in files:
        name, tab = file
        is_local = os.path.isfile(name)
        path = os.path.realpath(name) if os.path.exists(name) else name
        content = digest(digest_files([Path(name)]) if is_local else path, tab)
        found[file] = Sheet("", path, tab, content)
    paths = {(sheet.path, sheet.tab) for sheet in found.values()}
    free = [sheet for sheet in known if (sheet.path, sheet.tab) not in paths]
    taken = {sheet.id for sheet in known}
    for file, sheet in found.items():
        same_path = (other for other in known if (other.path, other.tab) == (sheet.path, sheet.tab))
        copies = (
            other
            for other in free
            if other.content == sheet.content
            if Path(other.path).name == Path(sheet.path).name or not os.path.exists(other.path)
        )
        earlier = next(same_path, None) or next(copies, None)
        free = [other for other in free if other is not earlier]
        # The id does not depend on the store, so two stores that imported one file can be merged.
        ids = (digest(sheet.content, Path(sheet.path).name, n)[:12] for n in range(len(taken) + 1))
        found[file] = sheet._replace(id=earlier.id if earlier else next(id for id in ids if id not in taken))
        taken.add(found[file].id)
    return found
