"""Finding the header in a grid of cells that may have a title above it, or no header at all."""

import logging
import re
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import median_high

from slp_lightning.data.formats.names import ID_NAMES, has_image_suffix, is_called, is_role_name, is_uri_list
from slp_lightning.data.formats.options import InputFile
from slp_lightning.data.formats.tables.table import Record, Table
from slp_lightning.errors import InputError
from slp_lightning.preprocessing.cells import cell_text, loose_name, shorten

log = logging.getLogger(__name__)

HEAD_ROWS = 200
_MAX_TITLE_ROWS = 30
_NUMERIC = re.compile(r"[-+\d.,|; e]*\d[.,|; ]*|true|false|yes|no|\?", re.IGNORECASE)


def names_column(cell: str, source: InputFile) -> bool:
    """Whether a cell is surely a column's name: `text`, or an expected one."""
    return (name := loose_name(cell.strip().strip('"'))) in source.expected_names or name == "text"


def known_names(row: Iterable[str], source: InputFile) -> int:
    """How many of a row's cells are recognised as column names."""
    cells = (cell for cell in row if len(cell) < 200)
    return sum(loose_name(cell) in source.expected_names or is_role_name(cell) for cell in cells)


def table_from_grid(source: InputFile, grid: Iterator[Record], delimiter: str | None = None) -> Table:
    """Name the columns of a grid, and skip its title and empty rows.

    In delimited text, a row of another length than the header is refused. A sheet's rows end where they like.
    """
    path, has_header = source.path, source.options.header
    grid = _without_empty_rows(path, grid, empty_rows := list[int](), is_sheet=not delimiter)
    if not (head := list(islice(grid, HEAD_ROWS))):
        raise InputError(f"{path} is empty.")
    rows = [list(map(cell_text, cells)) for _, cells in head]
    top = _first_table_row(rows, source)
    if has_header is None:
        has_header = _is_header(rows[top], rows[top + 1 :], source)
    if top and not has_header and not all(row[0].startswith("#") for row in rows[:top]):
        # With no header to mark the start, a thin first row may be data.
        top = 0
        log.warning(f"{path}, row {head[0][0]} has few cells, and is kept. If it is a title, remove it.")
    elif top:
        title = shorten(" ".join(filter(None, rows[0])))
        log.info(f"{path}: the table starts in row {head[top][0]}; what is above it is skipped ({title}).")

    start, width = top + has_header, len(rows[top]) if delimiter else max(map(len, rows[top:]))
    names = [" ".join(name.split()) for name in rows[top]] if has_header else []
    names += [""] * (width - len(names))
    if has_header:
        names = _checked_names(names, rows[start:], source, f"{path}, row {head[top][0]}")
    else:
        log.info(f"{path} has no header, so its columns go by number. If it has one, set --data.header true.")
    records: Iterator[Record] = chain(head[start:], grid)
    if delimiter == "\t" and source.tabs_between_labels:
        last = len(names) - 1
        records = ((number, [*row[:last], "\t".join(row[last:])][: len(row)]) for number, row in records)
    header = head[top][1] if sum(map(bool, names)) > 1 else None
    usual = median_high(map(len, rows[start:] or [names]))
    table = Table(path, names, _body(path, records, names, header, usual, delimiter))
    if (sum(map(bool, names)) or len(names)) == 1:
        # With one column, a blank line is a row whose cell is empty.
        table.rows_above = head[start - 1][0] if start else 0
    else:
        # Outputs are joined to their rows by number, so the numbers must not close up.
        del empty_rows[: bisect(empty_rows, head[max(start - 1, 0)][0])]
        table.empty_rows = empty_rows
    return table


def _without_empty_rows(
    path: Path, grid: Iterator[Record], empty_rows: list[int], is_sheet: bool
) -> Iterator[Record]:
    """The rows that have content. `empty_rows` collects the others, except for blank lines."""
    started, pending, skipped = False, 0, 0
    for number, cells in grid:
        # A lone "" is how a file of one column writes an empty text.
        if any(map(cell_text, cells)) or (started and cells == [""]):
            started, skipped, pending = True, skipped + pending, 0
            yield number, cells
        else:
            pending += started
            if is_sheet or len(cells) > 1:
                empty_rows.append(number)
    if skipped:
        log.info(f"{path}: empty rows are skipped ({skipped:,}).")


def _first_table_row(rows: list[list[str]], source: InputFile) -> int:
    """The first row that is about as full as the others, or else a later one that is more of a header."""
    filled = [sum(map(bool, row)) for row in rows]
    known = [known_names(row, source) for row in rows[:_MAX_TITLE_ROWS]]
    usual = median_high(filled[len(rows) // 2 :])
    if usual == 1:
        # One column, or others that are mostly empty.
        named = [top for top, count in enumerate(known) if count and filled[top] > 1]
        named += [top for top, count in enumerate(known[:3]) if count and " " not in rows[top][0]]
        return 0 if filled[0] > 1 or names_column(rows[0][0], source) else next(iter(named), 0)
    uncommented = [top for top in range(len(known)) if not re.match(r"#.*:", rows[top][0])]
    top = next((top for top in uncommented if filled[top] > max(1, usual / 2) or known[top] > 1), 0)
    if filled[0] > 1 and known[0] and not known[top]:
        top = 0
    for later in range(top + 1, len(known)):
        # Group names and export details look like a header, until a fuller or surer one follows.
        fuller = filled[later] > max(filled[top:later]) and not any(map(_NUMERIC.fullmatch, rows[later]))
        surer = not known[top] and known[later] >= max(2, filled[later] / 2) and later <= top + 5
        if known[later] > known[top] and (fuller or surer):
            return later
    return top


def _is_header(row: list[str], below: list[list[str]], source: InputFile) -> bool:
    """Whether a row names the columns, or is like the rows below it."""
    is_numbered = len(row) > 2 and row == list(map(str, range(len(row))))
    if is_numbered or source.expected_names & set(map(loose_name, row)) or known_names(row, source) > 1:
        return True
    if any(map(is_uri_list, row[1:])):
        return False
    like_data = False
    for cell, *others in zip_longest(row, *below):
        if not cell:
            continue
        column = list(filter(None, others))
        if sum(bool(_NUMERIC.fullmatch(text)) for text in column) > 0.9 * len(column):
            if not _NUMERIC.fullmatch(cell):
                return True
            like_data = True
        elif is_role_name(cell) and cell not in column:
            return True
        is_prose = len(cell.split()) > (2 if len(row) == 1 else 5) and not cell.endswith(("?", ":", ")"))
        like_data |= is_prose or has_image_suffix(cell) or not _parts([cell]).isdisjoint(_parts(column))
    return not like_data and source.before.header


def _parts(cells: list[str]) -> set[str]:
    return {part.strip() for cell in cells for part in re.split(r"[|;,]", cell)} - {""}


def _checked_names(names: list[str], below: list[list[str]], source: InputFile, where: str) -> list[str]:
    """A name for each column. R writes none for its row names, and a header of two rows is refused."""
    may_go_on = below and source.options.header is None
    pairs = list(zip_longest(names, below[0], fillvalue="")) if may_go_on else []
    is_indented = next((not cell for name, cell in pairs if name), False)
    if is_indented and any(cell and not name and not _NUMERIC.fullmatch(cell) for name, cell in pairs[1:]):
        raise InputError(
            f"{where}: the header seems to go on in the next row. Put all the names in one row, or set "
            "--data.header true if that row is data."
        )
    if source.tabs_between_labels or not _lacks_first_name(names, below):
        return names
    if not names[-1]:
        raise InputError(
            f"{where}: the header has one name fewer than the rows have cells, so {names[0]!r} could be the "
            "first column or the second. Give every column a name."
        )
    log.info(f"{where}: the header is one name short, so the first column is taken to have none.")
    return ["", *names]


def _lacks_first_name(names: list[str], below: list[list[str]]) -> bool:
    """Whether each row has one cell more than there are names, and starts with a name of its own."""
    count, firsts = sum(map(bool, names)), {row[0] for row in below}
    has_one_more = all(len(row) > count and not any(row[count + 1 :]) for row in below)
    if not (has_one_more and all(names[:count]) and any(row[count] for row in below)):
        return False
    if not 1 < len(firsts) == len(below) or is_called(names[0], ID_NAMES):
        return False
    numbers = [bool(_NUMERIC.fullmatch(cell)) for row in below for cell in row[1:] if cell]
    if not is_role_name(names[0]) and sum(numbers) > 0.9 * len(numbers):
        return True
    # Each row may also have a cell too many, unless it starts with its number or has the text second.
    return len(names) == count and all(
        row[0].isdecimal() or (" " not in row[0] and " " in row[1]) for row in below
    )


def _body(
    path: Path, records: Iterator[Record], names: list[str], header: object, usual: int, delimiter: str | None
) -> Iterator[Record]:
    """The rows that do not repeat the `header`, each with one cell a name. Most have `usual` cells."""
    width = len(names)
    named = max((position for position, name in enumerate(names, 1) if name), default=width)
    for number, cells in records:
        if cells == header:
            log.info(f"{path}, row {number} repeats the header, and is skipped.")
        elif len(cells) == width:
            yield number, cells
        elif cells != [""]:
            # A delimiter may end every line. On a single line, it is the sign of a cell that was split.
            fits = not delimiter or named <= len(cells) < width or len(cells) == usual > width
            if not fits or any(map(cell_text, cells[width:])):
                raise InputError(
                    f"{path}, row {number} ({shorten((delimiter or ' ').join(map(cell_text, cells)), 40)}) "
                    f"has {len(cells)} cells, not {named}. {_advice(len(cells), names[:named], delimiter)}"
                )
            yield number, [*cells[:width], *[None] * (width - len(cells))]


def _advice(length: int, names: list[str], delimiter: str | None) -> str:
    if length < len(names):
        return (
            f"Column {names[length] or length + 1!r} is missing. Complete the row (an empty cell still needs "
            f"its {delimiter!r}), and put a cell with a line break in double quotes."
        )
    if delimiter is None:
        return "Give its last columns a name, or clear them."
    hint = " If they are further labels, set --data.label_separator tab." if delimiter == "\t" else ""
    return f"Put a cell that holds {delimiter!r} in double quotes.{hint}"
