"""Tables whose cells have types: pandas' DataFrame and xlsx. pandas itself is never imported."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias
from zipfile import ZipFile

import numpy as np

from slp_lightning.data.formats.files import open_zip, refusing_damage
from slp_lightning.data.formats.image_files import image_in_cell
from slp_lightning.data.formats.options import InputFile
from slp_lightning.data.formats.tables.header import HEAD_ROWS, known_names, table_from_grid
from slp_lightning.data.formats.tables.table import Record, Table
from slp_lightning.errors import InputError, did_you_mean, some_of
from slp_lightning.preprocessing.cells import cell_text, loose_name

log = logging.getLogger(__name__)

DataFrame: TypeAlias = Any
_SLICE_ROWS, _MAX_SHEET_ROWS = 4096, 1 << 20
# A formula with no stored result. Scripts write one for any text that starts with "=".
_UNCOMPUTED = re.compile(rb'<c (?![^>]*t="str")[^>]*><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def is_frame(data: object) -> bool:
    """Whether this is a DataFrame. Anything else must be a path."""
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        return True
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"Rows are read from a path or a pandas DataFrame, not from {type(data).__name__}.")
    return False


def frame_table(name: Path, frame: DataFrame) -> Table:
    """The columns of a frame, after the levels of its index that have a name."""
    if levels := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(levels)

    def records() -> Iterator[Record]:
        for start in range(0, len(frame), _SLICE_ROWS):
            columns = [_cells(column) for _, column in frame.iloc[start : start + _SLICE_ROWS].items()]
            yield from enumerate(zip(*columns, strict=True), start + 1)

    names = [".".join(filter(None, map(str, n))) if isinstance(n, tuple) else str(n) for n in frame.columns]
    return Table(name, names, records(), min_rows=len(frame))


def _cells(column: Any) -> list[object]:
    missing = column.isna().tolist()
    return [None if absent else _builtin(cell) for cell, absent in zip(column.tolist(), missing, strict=True)]


def _builtin(cell: object) -> object:
    """A cell in the types that JSON and Parquet give."""
    if isinstance(cell, np.generic) or (isinstance(cell, np.ndarray) and cell.ndim < 2):
        cell = cell.tolist()
    if isinstance(cell, set | frozenset):
        cell = sorted(cell, key=str)
    return list(map(_builtin, cell)) if isinstance(cell, list | tuple) else image_in_cell(cell)


def workbook_table(source: InputFile, file: BinaryIO) -> Table:
    """The sheet that the option names, or else the one named in training, or else the one with a table."""
    # Imported late, so that the other formats do not wait for it.
    import openpyxl

    path, name, before = source.path, source.options.sheet, source.before.options.get("sheet", "")
    # openpyxl warns about styles and extensions that it would lose if it saved the file.
    with refusing_damage(path, "xlsx workbook"), warnings.catch_warnings(action="ignore"):
        # Asked for results that are not there, openpyxl would give empty cells.
        if lacks_results := _lacks_results(open_zip(file, path)):
            log.warning(
                f"{path} has formulas with no stored result, so formulas are read as their text. To use "
                "their results, save the file from a spreadsheet."
            )
        book = openpyxl.load_workbook(file, read_only=True, data_only=not lacks_results)
    titles = [sheet.title for sheet in book.worksheets]
    declared_rows = {sheet.title: sheet.max_row or 0 for sheet in book.worksheets}
    chosen = [title for title in titles if loose_name(title) == loose_name(name or before)]
    if name and not chosen:
        raise InputError(f"{path} has no sheet {name!r}, only {some_of(titles)}.{did_you_mean(name, titles)}")
    if not chosen:
        ranks = {title: _rank(source, book[title]) for title in titles}
        chosen = [title for title in titles if ranks[title] == max(ranks.values())]
        if len(chosen) != 1:
            raise InputError(f"{path}: the table could be in {some_of(chosen)}. Choose with --data.sheet.")
        log.info(f"{path}: sheet {chosen[0]!r} is read, of {some_of(titles)}.")
    table = table_from_grid(source, _sheet_rows(path, book[chosen[0]]))
    table.min_rows = max(declared_rows[chosen[0]] - HEAD_ROWS, 0)
    return table


def _lacks_results(archive: ZipFile) -> bool:
    sheets = (archive.open(name) for name in archive.namelist() if "worksheets/" in name)
    blocks = (block for xml in sheets for block in iter(partial(xml.read, 1 << 20), b""))
    return any(b"<f>" in block and _UNCOMPUTED.search(block) for block in blocks)


def _rank(source: InputFile, sheet: Any) -> tuple[int, ...]:
    """How much the top of a sheet looks like the table."""
    top = islice(_sheet_rows(source.path, sheet), 30)
    rows = [list(filter(None, map(cell_text, cells))) for _, cells in top]
    has_rows, is_wide = sum(map(bool, rows)) > 1, sum(len(row) > 1 for row in rows) > 1
    known = max((known_names(row, source) for row in rows), default=0)
    return has_rows, sheet.sheet_state == "visible", min(known, 2), is_wide


def _sheet_rows(path: Path, sheet: Any) -> Iterator[Record]:
    """Each row's number and its cells, up to the last that is filled."""
    # Some programs declare too small a size, and openpyxl would stop there.
    sheet.reset_dimensions()
    rows = enumerate(sheet.rows, 1)
    while True:
        with refusing_damage(path, "xlsx workbook"), warnings.catch_warnings(action="ignore"):
            records = [(number, list(map(_shown, row))) for number, row in islice(rows, HEAD_ROWS)]
        if not records:
            return
        for number, cells in records:
            if number > _MAX_SHEET_ROWS:
                raise InputError(f"{path} has more rows than a sheet can hold. Save it as CSV.")
            while cells and cells[-1] in (None, ""):
                cells.pop()
            yield number, cells


def _shown(cell: Any) -> Any:
    if isinstance(value := cell.value, str):
        return re.sub(r"_x(00[0-9A-Fa-f]{2})_", lambda match: chr(int(match[1], 16)), value)
    # An id shown as 00042 is stored as 42.
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return value
