"""Excel workbooks."""

import html
import logging
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.utils import coordinate_to_tuple
from openpyxl.utils.escape import unescape

from slp_lightning.data.formats.header import Expectation, table_from_grid
from slp_lightning.data.formats.names import loose_name
from slp_lightning.data.formats.table import Record, Table, cell_text
from slp_lightning.data.formats.text_files import open_seekable
from slp_lightning.errors import InputError, did_you_mean, some_of
from slp_lightning.limits import MAX_UNPACKED_BYTES

log = logging.getLogger(__name__)

# What openpyxl and the layers below it raise for a damaged file.
_ERRORS = (
    zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, ValueError, TypeError, SyntaxError,
    RuntimeError, AttributeError,
)  # fmt: skip
_UNCOMPUTED = re.compile(rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f>([^<]*)</f>(?:<v ?/>|<v></v>)?</c>')


@contextmanager
def open_workbook(
    path: Path, sheet_name: str | None, expected: Expectation, sheet_before: str | None = None
) -> Iterator[Table]:
    """Open the sheet with this name, or else the one named in training, or else the one with a table."""
    with open_seekable(path) as file:
        with _refusing_damage(path), warnings.catch_warnings():
            # openpyxl warns of every style and extension that it could not write back.
            warnings.simplefilter("ignore")
            with zipfile.ZipFile(file) as archive:
                MAX_UNPACKED_BYTES.check(sum(member.file_size for member in archive.infolist()), path)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            if sheet_name is None and loose_name(sheet_before or "") in map(loose_name, book.sheetnames):
                sheet_name = sheet_before
            sheet = _choose_sheet(path, book.worksheets, sheet_name, expected)
            with _refusing_damage(path), sheet._get_source() as xml:
                formulas = _uncomputed_formulas(xml)
            if formulas:
                log.warning(
                    f"{path}: formulas with no stored result are read as their text (first in row "
                    f"{min(formulas)[0]}). To use their results, save the file from a spreadsheet."
                )
            yield table_from_grid(path, "xlsx", _grid(path, sheet, formulas), expected)


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _ERRORS as error:
        raise InputError(
            f"{path} is not a readable xlsx workbook ({error}). Save the table as xlsx or CSV; if this is a "
            "zip archive, unpack it."
        ) from None


def _choose_sheet(path: Path, sheets: list[Any], name: str | None, expected: Expectation) -> Any:
    titles = [sheet.title for sheet in sheets]
    if name is not None:
        for sheet in sheets:
            if loose_name(sheet.title) == loose_name(name):
                return sheet
        raise InputError(f"{path} has no sheet {name!r}, only {some_of(titles)}.{did_you_mean(name, titles)}")
    if len(sheets) == 1:
        return sheets[0]

    def promise(sheet: Any) -> tuple[bool, ...]:
        rows = [list(filter(None, map(cell_text, cells))) for _, cells in islice(_grid(path, sheet, {}), 30)]
        known = max(map(expected.known_names, rows), default=0)
        has_rows, is_wide = sum(map(bool, rows)) > 1, sum(len(row) > 1 for row in rows) > 1
        return has_rows, sheet.sheet_state == "visible", known > 1, known > 0, is_wide

    promises = [promise(sheet) for sheet in sheets]
    best = [sheet for sheet, own in zip(sheets, promises, strict=True) if own == max(promises)]
    if not best or not max(promises)[0]:
        raise InputError(f"{path} has no sheet with rows.")
    if len(best) > 1:
        raise InputError(
            f"{path} has several sheets with a table: {some_of(sheet.title for sheet in best)}. "
            "Choose one with --data.sheet."
        )
    log.info(f"{path}: sheet {best[0].title!r} is read, of {some_of(titles)}. --data.sheet chooses another.")
    return best[0]


def _uncomputed_formulas(xml: IO[bytes]) -> dict[tuple[int, int], str]:
    """Formulas without a result, by row and column. Scripts write them for any text that starts with "="."""
    formulas, rest = {}, b""
    while block := xml.read(1 << 20):
        whole_rows, _, rest = (rest + block).rpartition(b"row>")
        if b"<f>" in whole_rows:
            for place, formula in _UNCOMPUTED.findall(whole_rows):
                formulas[coordinate_to_tuple(place.decode())] = "=" + html.unescape(formula.decode())
    return formulas


def _grid(path: Path, sheet: Any, formulas: dict[tuple[int, int], str]) -> Iterator[Record]:
    # Some programs state a wrong size, and rows past it would be lost.
    sheet.reset_dimensions()
    with _refusing_damage(path):
        for number, row in enumerate(sheet.iter_rows(), 1):
            cells = [_value(cell) for cell in row]
            if formulas:
                cells = [formulas.get((number, column), cell) for column, cell in enumerate(cells, 1)]
            while cells and cells[-1] in (None, ""):
                cells.pop()
            yield number, cells


def _value(cell: Any) -> Any:
    value = cell.value
    if type(value) is str:
        return unescape(value) if "_x00" in value else value
    # An id shown as 00042 is stored as 42.
    if type(value) is int and cell.has_style and re.fullmatch("00+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))
    return value
