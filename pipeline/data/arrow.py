"""Arrow tables, from Parquet files and from `datasets`, as records. A row's number stands in for its line."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from pipeline.data import limits
from pipeline.data.text_files import NumberedRow, malformed
from pipeline.errors import UserError, first_line

BATCH = 64


def read_parquet(name: str, file: IO[bytes]) -> Iterator[NumberedRow]:
    try:
        parquet, start = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20), 1
        for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
            if group.num_rows and group.total_byte_size > group.num_rows * limits.ROW_CHARACTERS:
                raise malformed(name, start, limits.ROW_TOO_LARGE)  # known from the footer, before anything is unpacked
            start += group.num_rows
        yield from read_batches(name, parquet.iter_batches(batch_size=BATCH, use_threads=False))
    except (pa.ArrowException, UnicodeError) as error:
        raise UserError(f"{name} is not a readable Parquet file: {first_line(error)}") from error


def read_dataset(name: str, dataset: Any) -> Iterator[NumberedRow]:
    # A class label is stored as its position in a list of names, and `winner` needs the name.
    classes = {column: kind.names for column, kind in dataset.features.items() if hasattr(kind, "names")}
    for line, row in read_batches(name, dataset.with_format("arrow").iter(BATCH)):
        yield line, row | {column: dict(enumerate(names)).get(row[column]) for column, names in classes.items()}


def read_batches(name: str, batches: Iterable[Any]) -> Iterator[NumberedRow]:
    start = 1
    for batch in batches:
        if batch.nbytes > limits.ROW_CHARACTERS:
            for index in range(len(batch)):
                if batch.slice(index, 1).nbytes > limits.ROW_CHARACTERS:
                    raise malformed(name, start + index, limits.ROW_TOO_LARGE)
        nested = {field.name: field.type for field in batch.schema if field.type.num_fields or is_json(field.type)}
        for line, row in enumerate(batch.to_pylist(), start):
            yield line, row | {column: as_written(row[column], kind) for column, kind in nested.items()}
        start += len(batch)


def is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def as_written(value: Any, kind: Any) -> Any:
    """Undo two changes by Arrow: it fills in as null the fields that other objects in the column have, and it
    stores values of mixed type as JSON text.
    """
    if isinstance(value, str) and is_json(kind):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {name: as_written(item, kind.field(name).type) for name, item in value.items() if item is not None}
    if isinstance(value, list) and pa.types.is_map(kind):
        return {name: as_written(item, kind.item_type) for name, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [as_written(item, kind.value_type) for item in value]
    return value
