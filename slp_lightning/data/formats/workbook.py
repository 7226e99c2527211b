"""Finding the table in an Excel workbook."""

import logging
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from xml.parsers.expat import ExpatError

from slp_lightning.data.formats.header import HEAD_ROWS, Expectation, table_from_grid
from slp_lightning.data.formats.names import loose_name
from slp_lightning.data.formats.table import Record, Table, cell_text
from slp_lightning.data.formats.text_files import open_seekable, open_zip
from slp_lightning.data.formats.xlsx import Sheet, Workbook
from slp_lightning.errors import InputError, did_you_mean, some_of

log = logging.getLogger(__name__)

# What the zip and XML layers raise for a damaged file, and the reader for a part that is not as specified.
_ERRORS = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ExpatError, SyntaxError,
    LookupError, ValueError, OverflowError, StopIteration,
)  # fmt: skip


@contextmanager
def open_workbook(
    path: Path, sheet_name: str | None, expected: Expectation, sheet_before: str | None = None
) -> Iterator[Table]:
    """Open the sheet with this name, or else the one named in training, or else the one with a table."""
    with open_seekable(path) as file, TemporaryFile() as scratch:
        with _refusing_damage(path):
            book = Workbook(open_zip(file, path), str(path), scratch)
        if sheet_name is None and any(
            loose_name(sheet_before or "") == loose_name(sheet.title) for sheet in book.sheets
        ):
            sheet_name = sheet_before
        sheet = _choose_sheet(path, book, sheet_name, expected)
        book.first_uncomputed_row = None
        try:
            table = table_from_grid(path, "xlsx", _grid(path, book, sheet), expected)
            with _refusing_damage(path):
                table.min_rows = max(book.count_rows(sheet) - HEAD_ROWS, 0)
            yield table
        finally:
            if book.first_uncomputed_row:
                log.warning(
                    f"{path}, row {book.first_uncomputed_row}: formulas with no stored result are read as "
                    "their text. To use their results, save the file from a spreadsheet."
                )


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


def _choose_sheet(path: Path, book: Workbook, name: str | None, expected: Expectation) -> Sheet:
    sheets = book.sheets
    titles = [sheet.title for sheet in sheets]
    if name is not None:
        for sheet in sheets:
            if loose_name(sheet.title) == loose_name(name):
                return sheet
        raise InputError(f"{path} has no sheet {name!r}, only {some_of(titles)}.{did_you_mean(name, titles)}")
    if len(sheets) == 1:
        return sheets[0]

    def promise(sheet: Sheet) -> tuple[bool, ...]:
        rows = [
            list(filter(None, map(cell_text, cells))) for _, cells in islice(_grid(path, book, sheet), 30)
        ]
        known = max(map(expected.known_names, rows), default=0)
        has_rows, is_wide = sum(map(bool, rows)) > 1, sum(len(row) > 1 for row in rows) > 1
        return has_rows, sheet.visible, known > 1, known > 0, is_wide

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


def _grid(path: Path, book: Workbook, sheet: Sheet) -> Iterator[Record]:
    with _refusing_damage(path):
        yield from book.rows(sheet)
