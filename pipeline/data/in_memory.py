"""Rows that are passed in Python: a `datasets.Dataset`, a pandas DataFrame or a list of dicts."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pipeline.data import limits
from pipeline.data.group import Malformed
from pipeline.data.text_files import IN_MEMORY, NumberedRow, malformed

ROWS = 'a Dataset, a DataFrame, or a list of dicts such as [{"prompt": text}]'
MAPPED = '{"rows": ROWS, "columns": {"prompt": COLUMN, "response": COLUMN}}'


def classes_of(value: object) -> set[str]:
    """As in `pandas.DataFrame`. This tells a library's objects without importing the library."""
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(value).__mro__}


class Table:
    """Named and identified by its content. A Dataset stays on its disk, since rows are converted as they are read."""

    def __init__(self, rows: Any) -> None:
        require_table(rows)
        self.given, self.name = rows, f"the data {IN_MEMORY}"
        checksum = hashlib.sha256()
        for number, row in self.records():
            if len(line := json.dumps(row, ensure_ascii=False, default=str)) > limits.ROW_CHARACTERS:
                raise malformed(self.name, number, limits.ROW_TOO_LARGE)
            checksum.update(line.encode(errors="surrogatepass"))
        self.content = checksum.hexdigest()
        self.name = f"data {self.content[:8]} {IN_MEMORY}"

    def records(self) -> Iterator[NumberedRow]:
        classes = classes_of(self.given)
        if "datasets.Dataset" in classes:
            from pipeline.data.arrow import read_dataset  # slow to import

            yield from read_dataset(self.name, self.given)
            return
        is_frame = "pandas.DataFrame" in classes
        for number, row in enumerate(frame_rows(self.given) if is_frame else self.given, 1):
            try:
                if not isinstance(row, Mapping):
                    raise Malformed(f"expected a dict, found a {type(row).__name__}. Give {ROWS}")
                yield number, {str(name): plain(cell, keeps_none=not is_frame) for name, cell in row.items()}
            except Malformed as cause:
                raise malformed(self.name, number, cause) from None


def require_table(rows: Any) -> None:
    classes, kind = classes_of(rows), type(rows).__name__
    if classes & {"datasets.DatasetDict", "datasets.IterableDatasetDict"}:
        raise ValueError(f'choose a split of the {kind}, as in data["train"]. It has: {", ".join(map(str, rows))}.')
    if isinstance(rows, Mapping):
        raise ValueError(f"a dict gives options, as in {MAPPED}. For rows, give {ROWS}.")
    if "datasets.IterableDataset" in classes or isinstance(rows, Iterator):
        raise ValueError(f"data is read more than once, so it cannot be a stream ({kind}). Give list(data).")
    if not classes & {"datasets.Dataset", "pandas.DataFrame", "builtins.list", "builtins.tuple"}:
        raise ValueError(f"give a path, or {ROWS}, not this {kind}.")
    if not len(rows):
        raise ValueError(f"this {kind} holds no rows.")
    if "datasets.Dataset" in classes and rows.format["type"] == "custom":
        raise ValueError("a Dataset's transform would not be applied. Apply it with .map() instead.")
    if "pandas.DataFrame" in classes and len(set(map(str, rows.columns))) < len(rows.columns):
        raise ValueError("two columns of the DataFrame have the same name. Rename one.")


def frame_rows(frame: Any) -> Iterable[dict[Any, Any]]:
    """An index that has a name is a column too, as it is in the frame's Parquet file."""
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    columns = list(frame.columns)
    return (dict(zip(columns, cells, strict=True)) for cells in frame.itertuples(index=False, name=None))


def plain(cell: Any, keeps_none: bool, depth: int = 1) -> Any:
    """A cell as a file would give it. A frame that came through Arrow has None for each field that an object lacks."""
    if depth > limits.NESTING:
        raise Malformed(limits.ROW_TOO_DEEP)
    if hasattr(cell, "tolist"):  # an array, a tensor or one of NumPy's numbers
        return plain(cell.tolist(), keeps_none, depth + 1)
    if cell is None or isinstance(cell, str | int | bytes):
        return cell
    if isinstance(cell, Mapping):
        fields = {str(name): plain(value, keeps_none, depth + 1) for name, value in cell.items()}
        return {name: value for name, value in fields.items() if keeps_none or value is not None}
    if isinstance(cell, list | tuple):
        return [plain(value, keeps_none, depth + 1) for value in cell]
    if isinstance(cell, float | Decimal | date | time | timedelta):
        return cell if cell == cell else None  # NaN and NaT equal nothing
    if isinstance(cell, PurePath | UUID):
        return str(cell)
    if "pandas.NAType" in classes_of(cell):
        return None
    raise Malformed(f"a cell holds a {type(cell).__name__}, which no data file can. Convert it, or drop its column")
