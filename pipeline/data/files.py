"""File formats: a file becomes a stream of rows, each with the line that it starts on."""

import csv
import gzip
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from pipeline.data import limits
from pipeline.data.values import CellError, Typed, depth, show
from pipeline.errors import UserError, first_line, suggest

NumberedRow = tuple[int, dict[str, Any]]  # the line on which a row starts, and its values by column name
Cells = tuple[int, list[str]]
# Rates a row of cells as a header: 0 if it marks no shape, else the number of columns that it names.
HeaderRating = Callable[[Sequence[str]], int]

KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    ".parquet": "parquet",
    ".xlsx": "workbook",
    ".txt": "lines",
}
HEADER_SEARCH = 30  # rows in which a header is looked for
BLOCK = 1 << 20
NOT_UTF8 = re.compile("[\x00\udc80-\udcff]")
BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*")


def kind(path: Path) -> str | None:
    return KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def malformed(path: Path | str, line: int, cause: object) -> UserError:
    return UserError(f"{path}, line {line}: {str(cause).rstrip('.')}.")


def read_file(path: Path, rate: HeaderRating, sheet: str | None = None) -> Iterator[NumberedRow]:
    try:
        match kind(path):
            case "json":
                yield from read_json(path)
            case "table":
                yield from read_table(path, rate)
            case "parquet":
                yield from read_parquet(path)
            case "workbook":
                yield from read_workbook(path, rate, sheet)
            case "lines":
                yield from read_prompts(path, rate)
            case _:
                raise UserError(f"{path}: cannot tell the format. Give the file one of the endings {' '.join(KINDS)}.")
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}. Check the file.") from error


def open_binary(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> TextIO:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    file: TextIO = opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return file


def require_utf8(path: Path, line: int, text: str) -> None:
    if bad := NOT_UTF8.search(text):
        cause = "this is not UTF-8 text. Save the file as UTF-8"
        if bad[0] == "\x00":
            cause = "the text holds a NUL byte, as UTF-16 does. Save the file as UTF-8, or remove the byte"
        raise malformed(path, line + text.count("\n", 0, bad.start()), cause)


def lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.ROW_CHARACTERS + 1), ""), 1):
            if len(line) > limits.ROW_CHARACTERS:
                raise malformed(path, number, limits.ROW_TOO_LARGE)
            require_utf8(path, number, line)
            yield line.lstrip("\ufeff")  # files joined with `cat` keep their byte order marks


def read_prompts(path: Path, rate: HeaderRating) -> Iterator[NumberedRow]:
    """One prompt a line, unless this is a table or JSON under a .txt name, which would make nonsense prompts."""
    opening = next((line.strip() for line in lines(path) if line.strip()), "")
    if re.match(r'(\[\s*)?\{\s*"[^"]+"\s*:|[\[{]$', opening):
        yield from read_json(path)
    elif any(rate(opening.split(separator)) > 1 for separator in ",;\t"):
        yield from read_table(path, rate)
    else:
        yield from ((number, {"prompt": line.strip()}) for number, line in enumerate(lines(path), 1))


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        for name, value in pairs:
            if fields[name] is not value and fields[name] != value:
                raise ValueError(f"the key {show(name)} has two values. Keep one")
    return fields


class JsonStream:
    """A window on a JSON file, so that an array of any length is read one element at a time."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.decoder = json.JSONDecoder(parse_float=Typed, object_pairs_hook=without_repeats)
        self.text, self.at, self.line = "", 0, 1

    def extend(self) -> bool:
        # An unfinished row is parsed again from its start, so for a long one read up to the size limit at once.
        block = self.file.read(limits.ROW_CHARACTERS if len(self.text) - self.at > BLOCK else BLOCK)
        self.text, self.at = self.text[self.at :] + block, 0
        require_utf8(self.path, self.line, self.text)
        return bool(block)

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            gap = BETWEEN_RECORDS.match(self.text, self.at)
            self.move(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self.extend():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self.at += 1
        return found

    def record(self) -> NumberedRow:
        self.peek()
        value, end = self.decode()
        line = self.line
        if end - self.at > limits.ROW_CHARACTERS:
            raise malformed(self.path, line, limits.ROW_TOO_LARGE)
        brackets = self.text.count("[", self.at, end) + self.text.count("{", self.at, end)
        if brackets > limits.NESTING and depth(value) > limits.NESTING:
            raise malformed(self.path, line, limits.ROW_TOO_DEEP)
        self.move(end)
        if isinstance(value, str):
            return line, {"prompt": value}
        if not isinstance(value, dict):
            raise malformed(self.path, line, f"expected an object with named columns, found {show(value)}")
        return line, value

    def decode(self) -> tuple[Any, int]:
        while True:
            try:
                return self.decoder.raw_decode(self.text, self.at)
            except RecursionError:
                raise malformed(self.path, self.line, limits.ROW_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated string") or error.pos > len(self.text) - 16
                if cut_off and len(self.text) - self.at > limits.ROW_CHARACTERS:
                    raise malformed(self.path, self.line, limits.ROW_TOO_LARGE) from None
                line = self.line + self.text.count("\n", self.at, error.pos)
                if not cut_off or not self.extend():
                    place = f"column {error.colno}" if line == self.line else f"line {line}"
                    cause = f"the row is not valid JSON ({error.msg.removesuffix(' at')} at {place})"
                    raise malformed(self.path, self.line, cause) from None
            except ValueError as error:
                raise malformed(self.path, self.line, first_line(error)) from None


def read_json(path: Path) -> Iterator[NumberedRow]:
    """An array of rows or rows one after another, whatever the file's ending says."""
    with open_text(path) as file:
        stream = JsonStream(path, file)
        while stream.peek():
            if not stream.take("["):
                yield stream.record()
                continue
            while not stream.take("]"):
                yield stream.record()
                if not stream.take(",") and stream.peek() != "]":
                    raise malformed(path, stream.line, "expected a comma or the ] that closes the array")


def split_cells(path: Path, separator: str, spaced: bool = False) -> Iterator[Cells]:
    csv.field_size_limit(limits.ROW_CHARACTERS)
    start, size = 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines(path):
            if (size := size + len(line)) > limits.ROW_CHARACTERS:
                raise malformed(path, start, f"{limits.ROW_TOO_LARGE}, or close its quotation mark")
            yield line

    reader = csv.reader(measured(), delimiter=separator, strict=True, skipinitialspace=spaced)
    try:
        for cells in reader:
            yield start, cells
            start, size = reader.line_num + 1, 0
    except csv.Error as error:
        cause = f'a quoted cell is not closed properly ({error}). Quote the whole cell and write " inside it as ""'
        raise malformed(path, start, cause) from None


def with_content(rows: Iterable[Cells]) -> Iterator[Cells]:
    return ((line, cells) for line, cells in rows if any(cell.strip() for cell in cells))


def header_merits(rows: Sequence[list[str]], rate: HeaderRating) -> list[tuple[int, ...]]:
    """A sort key for each row; the greatest marks the header.

    That is the row that names the most known columns or, if none does, the first row of the table's usual width.
    """
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    ratings = map(rate, rows)
    return [(rating, 0 if rating else widths[len(rows[i])], -i, len(rows[i])) for i, rating in enumerate(ratings)]


def read_table(path: Path, rate: HeaderRating) -> Iterator[NumberedRow]:
    """The separator is the one that gives the best header."""

    def header(separator: str) -> tuple[tuple[int, ...], list[str]]:
        opening = []
        with suppress(UserError):  # a wrong separator misreads quotes. Real errors recur in the full read below
            for _, cells in islice(with_content(split_cells(path, separator)), HEADER_SEARCH):
                opening.append(cells)
        return max(zip(header_merits(opening, rate), opening, strict=True), default=((), []))

    headers = {separator: header(separator) for separator in ("\t,;|" if ".tsv" in path.name.lower() else ",;\t|")}
    separator = max(headers, key=lambda separator: headers[separator][0])
    # Spaces after separators are layout if the header has them too. Otherwise they belong to the text.
    later = headers[separator][1][1:]
    spaced = bool(later) and all(name.startswith(" ") for name in later)
    return under_header(path, split_cells(path, separator, spaced), rate)


def under_header(
    path: Path, rows: Iterable[Cells], rate: HeaderRating, separated: bool = True
) -> Iterator[NumberedRow]:
    filled = with_content(rows)
    opening = list(islice(filled, HEADER_SEARCH))
    if not opening:
        return
    merits = header_merits([cells for _, cells in opening], rate)
    top = merits.index(max(merits))
    line, header = opening[top]
    names = [name.strip() for name in header]
    folded = [name.casefold() for name in names if name]
    if len(set(folded)) < len(folded):
        twice = next(name for name in folded if folded.count(name) > 1)
        raise malformed(path, line, f"two columns are named {show(twice)}. Rename one")
    width = max(index for index, name in enumerate(names, 1) if name)
    for line, cells in chain(opening[top + 1 :], filled):
        if separated and len(cells) > len(names) and any(cell.strip() for cell in cells[width:]):
            cause = f"the row has {len(cells)} cells under {len(names)} columns. Quote text that holds the separator"
            raise malformed(path, line, cause)
        if cells not in (header, ["```"]):  # files joined together, or a table copied with its Markdown fence
            padded = cells + [""] * (len(names) - len(cells))
            yield line, {name: cell for name, cell in zip(names, padded, strict=False) if name}


def read_workbook(path: Path, rate: HeaderRating, sheet: str | None) -> Iterator[NumberedRow]:
    import openpyxl

    def rows(name: str) -> Iterator[Cells]:
        book[name].reset_dimensions()  # some writers state a wrong size, which would cut the sheet short
        for line, row in enumerate(book[name].iter_rows(), 1):
            cells = [displayed(cell) for cell in row]
            if sum(map(len, cells)) > limits.ROW_CHARACTERS:
                raise malformed(path, line, limits.ROW_TOO_LARGE)
            yield line, cells

    with open_binary(path) as file:
        try:
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > limits.WORKBOOK_BYTES:
                raise UserError(f"{path} unpacks to more than {limits.WORKBOOK_BYTES:,} bytes. Save it as CSV.")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            names = [page.title for page in book.worksheets]
            if sheet is not None and sheet not in names:
                raise UserError(f"{path} has no sheet '{sheet}'. {suggest(sheet, names)}")
            fitting = [name for name in names if any(rate(cells) for _, cells in islice(rows(name), HEADER_SEARCH))]
            if sheet is None and len(fitting) > 1:
                raise UserError(f"{path} has data on the sheets {', '.join(fitting)}. Choose one with ,sheet=NAME.")
            yield from under_header(path, rows(sheet or (fitting or names)[0]), rate, separated=False)
        except (zipfile.BadZipFile, LookupError, SyntaxError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not a readable xlsx workbook: {first_line(error)}.") from error


def displayed(cell: Any) -> str:
    """A cell as the spreadsheet shows it, so that 7 formatted as 000 is `007`."""
    value = cell.value
    if cell.data_type == "e":
        return CellError(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        if form := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format):
            grouped, digits, decimals, percent = form.groups("")
            width = len(digits) + (len(".") + len(decimals) if decimals else 0)
            if round(value, len(decimals) + 2 * len(percent)) == value:  # rounding would turn close scores into ties
                return format(value, f"0{width}{',' if grouped else ''}.{len(decimals)}{percent or 'f'}")
        return str(value) if isinstance(value, int) else format(value, ".15g")
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n")


def read_parquet(path: Path) -> Iterator[NumberedRow]:
    from pipeline.data import arrow  # slow to import

    with open_binary(path) as file:
        yield from arrow.read_parquet(path, file)
