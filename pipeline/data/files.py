"""File formats: a file becomes a stream of rows, each with the line that it starts on."""

import re
import zlib
from pathlib import Path

from pipeline.data.json_rows import read_json
from pipeline.data.tables import Cells, HeaderRule, read_table
from pipeline.data.text_files import Rows, lines, open_binary
from pipeline.errors import UserError, first_line

KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    ".parquet": "parquet",
    ".xlsx": "workbook",
    ".txt": "lines",
}


def kind(path: Path) -> str | None:
    return KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_file(path: Path, rule: HeaderRule, sheet: str | None = None) -> Rows:
    try:
        match kind(path):
            case "json":
                yield from read_json(path)
            case "table":
                yield from read_table(path, rule)
            case "parquet":
                from pipeline.data.arrow import read_parquet  # slow to import

                with open_binary(path) as file:
                    yield from read_parquet(str(path), file)
            case "workbook":
                from pipeline.data.workbooks import read_workbook  # slow to import

                yield from read_workbook(path, rule, sheet)
            case "lines":
                yield from read_prompts(path, rule)
            case _:
                raise UserError(f"{path}: cannot tell the format. Give the file one of the endings {' '.join(KINDS)}.")
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}. Check the file.") from error


def read_prompts(path: Path, rule: HeaderRule) -> Rows:
    """One prompt a line, unless this is a table or JSON under a .txt name, which would make nonsense prompts."""
    opening = next((line.strip() for line in lines(path) if line.strip()), "")
    if re.match(r'(\[\s*)?\{\s*"[^"]+"\s*:|[\[{]$', opening):
        yield from read_json(path)
    elif rule.line or any(rule.known(Cells(1, opening.split(separator))) > 1 for separator in ",;\t"):
        yield from read_table(path, rule)
    else:
        yield from ((number, {"prompt": line.strip()}) for number, line in enumerate(lines(path), 1))
