"""Excel workbooks."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime, time
from functools import cache
from pathlib import Path
from typing import Any

import openpyxl
from babel.numbers import format_decimal
from openpyxl.utils import range_boundaries

from pipeline import internals
from pipeline.data import limits
from pipeline.data.tables import Cells, HeaderRule, opening_rows, under_header
from pipeline.data.text_files import LeftOut, Rows, malformed, open_binary
from pipeline.data.values import CellError, NumberCell
from pipeline.errors import UserError, first_line, suggest

MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
FORMULA = re.compile(rb"<(\w+:)?f[ />]")
NOT_COMPUTED = CellError("a formula whose value was never saved")
DIGIT_PATTERN = re.compile(r"(#,##)?0+(\.[0#]+)?%?")  # the number formats that mean the same to Excel and to Babel


def read_workbook(path: Path, rule: HeaderRule, sheet: str | None) -> Rows:
    @cache
    def formulas() -> Any:
        return openpyxl.load_workbook(file, read_only=True)

    def rows(name: str) -> Iterator[Cells]:
        book[name].reset_dimensions()  # some writers state a wrong size, which would cut the sheet short
        merged = merged_down(book[name])
        held: dict[int, tuple[int, str]] = {}  # by column: the last line of a merged cell, and its text
        for line, cells in enumerate(displayed_rows(book[name], formulas), 1):
            for column, last in merged.get(line, {}).items():
                held[column] = last, cells[column] if column < len(cells) else ""
            for column, (last, text) in held.items() if any(cells) else ():
                if line <= last:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
            if sum(map(len, cells)) > limits.ROW_CHARACTERS:
                raise malformed(path, line, limits.ROW_TOO_LARGE)
            yield Cells(line, cells)

    with open_binary(path) as file:
        try:
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > limits.WORKBOOK_BYTES:
                raise UserError(f"{path} unpacks to more than {limits.WORKBOOK_BYTES:,} bytes. Save it as CSV.")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            openings = {page.title: list(opening_rows(rows(page.title))) for page in book.worksheets}
            if sheet is not None and sheet not in openings:
                raise UserError(f"{path} has no sheet '{sheet}'. {suggest(sheet, openings)}")
            filled = [name for name, opening in openings.items() if opening]
            fitting = [name for name in filled if any(map(rule.shape, openings[name]))]
            if sheet is None and len(fitting) > 1:
                raise UserError(f"{path} has data on the sheets {', '.join(fitting)}. Choose one with ,sheet=NAME.")
            chosen = sheet or (fitting or filled or list(openings))[0]
            yield from (LeftOut(f"{path}, the sheet {name}") for name in filled if name != chosen)
            if header := rule.find(path, openings[chosen]):
                yield from under_header(path, header, rows(chosen))
        except (zipfile.BadZipFile, LookupError, SyntaxError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not a readable xlsx workbook: {first_line(error)}.") from error


def merged_down(sheet: Any) -> dict[int, dict[int, int]]:
    """The cells that span several rows, and so hold for each: by first line and column, their last line.

    A streamed sheet does not list them, so they are looked up in its XML.
    """
    spans: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for text in xml_blocks(sheet):
        for cells in MERGED.findall(text):
            left, top, _, bottom = range_boundaries(cells.decode())
            if bottom > top:
                spans[top][left - 1] = bottom
    return spans


def xml_blocks(sheet: Any) -> Iterator[bytes]:
    with internals.sheet_xml(sheet) as xml:
        text = b""
        while block := xml.read(1 << 20):
            yield (text := text[-200:] + block)  # a tag may lie across two blocks


def displayed_rows(sheet: Any, formulas: Callable[[], Any]) -> Iterator[list[str]]:
    """A script may save a formula without its value. Only a second reading, of `formulas`, tells that from a blank."""
    if not any(map(FORMULA.search, xml_blocks(sheet))):
        yield from (list(map(displayed, row)) for row in sheet.iter_rows())
        return
    as_written = formulas()[sheet.title]
    as_written.reset_dimensions()
    for row, written_row in zip(sheet.iter_rows(), as_written.iter_rows(), strict=True):
        yield [
            # A formula whose value is an empty text has the type "str".
            NOT_COMPUTED
            if written.data_type == "f" and (cell.value, cell.data_type) == (None, "n")
            else displayed(cell)
            for cell, written in zip(row, written_row, strict=True)
        ]


def displayed(cell: Any) -> str:
    """A cell as the spreadsheet shows it, so that 7 formatted as 000 is `007`. No digit is rounded away."""
    value = cell.value
    if cell.data_type == "e":
        return CellError(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        digits = str(value) if isinstance(value, int) else format(value, ".15g")
        if DIGIT_PATTERN.fullmatch(cell.number_format) and "e" not in format(value, ".15g"):
            digits = format_decimal(digits, cell.number_format, "en", decimal_quantization=False)
        return NumberCell(digits, value)
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n")
