"""Tables in lines of text: CSV, TSV, plain lines, and the corpora of two tools.

fastText writes `__label__a __label__b text`, and Annif `text<TAB><uri> <uri>`.
"""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from slp_lightning.data.formats.files import format_suffix, read_lines
from slp_lightning.data.formats.names import character, is_role_name, is_uri_list
from slp_lightning.data.formats.options import InputFile
from slp_lightning.data.formats.tables.header import HEAD_ROWS, known_names, names_column, table_from_grid
from slp_lightning.data.formats.tables.table import Record, Table
from slp_lightning.errors import InputError
from slp_lightning.preprocessing.cells import shorten
from slp_lightning.utils.limits import MAX_TEXT_LENGTH

log = logging.getLogger(__name__)

# A control character that text does not hold, so that each row is one cell.
_NO_DELIMITER = "\x1f"
_QUOTED = re.compile(r' *"((?:[^"]|"")*+)" *')
# A name and its marks, as in the attribute lists of CelebA.
_SPACED_MARKS = re.compile(r" *\S++(?: ++-?[01](?!\S)){2,}+\s*")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_LABEL = re.compile(r"(?<!\S)__label__(\S+?)[,;]?(?:\s+|$)")


def delimited_table(source: InputFile) -> Table:
    """Open delimited text. Unless set, the delimiter is found among the usual ones and that of training."""
    path, encoding, setting = source.path, source.encoding, source.options.delimiter
    csv.field_size_limit(min(MAX_TEXT_LENGTH.value, 2**31 - 1))
    if setting is not None and len(character(setting)) != 1:
        raise InputError(f"--data.delimiter is {setting!r}, but must be one character, or 'tab'.")
    if not (head := list(islice(filter(str.strip, read_lines(path, encoding)), HEAD_ROWS))):
        raise InputError(f"{path} is empty.")
    hint = _EXCEL_HINT.fullmatch(head[0])
    is_plain = source.may_be_lines and not (format_suffix(path) in (".csv", ".tsv") or source.options.header)
    is_annif = 2 * sum(is_uri_list(line.partition("\t")[2].strip()) for line in head) > len(head)
    stated = character(setting) if setting else hint[1] if hint else "\t" if is_annif else None
    delimiter = stated or _find_delimiter(head, source, is_plain)

    lines = read_lines(path, encoding)
    if is_plain and delimiter == _NO_DELIMITER and not names_column(head[0], source):
        texts = ((number, [line.strip()]) for number, line in enumerate(lines, 1) if line.strip())
        return Table(path, [""], texts, "line", rows_above=0)
    # Many TSV files have no quoting at all, so a quote in them may be just a quote.
    if delimiter == "\t" and (is_annif or _lines_are_rows(read_lines(path, encoding), head)):
        grid = _split_at_tabs((line.replace(">\t<", "> <") for line in lines) if is_annif else lines)
    else:
        # Spaces line the cells up, so those at the end of a line start no cell.
        trimmed = (line.rstrip(" \r\n") + "\n" for line in lines)
        grid = _parse_quoted(path, trimmed if delimiter == " " else lines, delimiter)
    return table_from_grid(source, islice(grid, 1, None) if hint else grid, delimiter)


def _find_delimiter(head: list[str], source: InputFile, is_plain: bool) -> str:
    """The delimiter that gives a recognised header, or else rows of the most even length."""
    if len(head) > 3 and all(map(_SPACED_MARKS.fullmatch, head[2:])):
        return " "
    scores = {}
    for delimiter in character(source.before.options.get("delimiter", "")) + "\t,;|":
        rows: list[list[str]] = []
        is_unquoted = delimiter == "\t" and _lines_are_rows(head, head)
        lines = [line.replace('"', "") for line in head] if is_unquoted else head
        with suppress(csv.Error):
            rows.extend(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        for width, count in Counter(len(row) for row in rows if len(row) > 1).most_common(1):
            share = count / len(rows)
            top = rows[: 10 if share > 0.5 or not source.may_be_lines else 1]
            is_named = any(_is_surely_header(row, source) for row in top)
            # Prose has commas too, so it takes more to be believed a table.
            if is_plain:
                is_even = delimiter == "\t" and share == 1 and len(head) > 1
            elif source.may_be_lines:
                is_even = len(rows[0]) > 1 and not (delimiter == "," and _are_sentences(head))
            else:
                is_even = True
            if is_named or (is_even and (share > 0.6 or len(rows[0]) == width)):
                # Vectors put as many commas in every row, but nothing does that with tabs.
                scores[delimiter] = (is_named, share, delimiter == "\t", width)
    return max(scores, key=scores.__getitem__, default=_NO_DELIMITER)


def _is_surely_header(row: list[str], source: InputFile) -> bool:
    names = [cell.strip() for cell in row if " " not in cell.strip()]
    return len(row) > 1 and (
        any(names_column(cell, source) for cell in row) or known_names(names, source) > 1
    )


def _are_sentences(lines: list[str]) -> bool:
    """Whether the commas are those of prose: each has a space after it, from the first line on."""
    has_cells = any(re.search(r",[^\s\d]|^\d+,|\",", line) for line in lines)
    return len(lines[0].split()) > len(lines[0].split(",")) and not has_cells


def _lines_are_rows(lines: Iterable[str], head: list[str]) -> bool:
    """Whether every line, below any title, has as many tabs. Then no stray quote may join lines."""
    usual, started = Counter(line.count("\t") for line in head).most_common(1)[0][0], False
    for line in lines:
        if line.count("\t") == usual:
            started = True
        elif line.strip() and (started or line.count('"') % 2 or line.count("\t") > usual):
            return False
    return usual > 0


def _split_at_tabs(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        cells = line.rstrip("\r\n").split("\t") if line.strip() else []
        yield number, list(map(_unquoted, cells)) if '"' in line else cells


def _unquoted(cell: str) -> str:
    return quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell


def _parse_quoted(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Record]:
    """Rows by the rules of CSV, numbered as a spreadsheet would."""
    taken: list[str] = []

    def remembering() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    # The commas of prose have a space or a line break after them.
    between = re.compile(r",(?!\s)" if delimiter == "," else re.escape(delimiter))
    reader, has_warned = parse(remembering()), False
    try:
        for number, cells in enumerate(reader, 1):
            # A stray quote does harm only where it leaves a cell open.
            if taken[1:] or taken[0].count('"') % 2:
                next(parse(taken, strict=True))
            if taken[1:] and not has_warned and all(len(between.split(x)) == len(cells) > 1 for x in taken):
                has_warned = True
                log.warning(
                    f"{path}: lines {reader.line_num - len(taken) + 1} to {reader.line_num} are read as one "
                    "row, as quotes enclose them. If each is a row, remove the stray quotes."
                )
            yield number, cells if len(cells) > 1 or taken[0].strip() else []
            taken.clear()
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num - len(taken) + 1} ({shorten(taken[0].strip(), 40)}): a double "
            "quote opens a cell but does not close it, so rows would run together. Remove it, or put the "
            'whole cell in quotes and write each quote inside it as "".'
            + f" {MAX_TEXT_LENGTH.exceeded('As it stands, the cell')}"
            * ("field limit" in str(error))
        ) from None


def split_fasttext(line: str) -> tuple[str, list[str]]:
    """The text of a line, and its labels, which may stand anywhere in it.

    >>> split_fasttext("__label__tea How long to steep? __label__time")
    ('How long to steep?', ['tea', 'time'])
    """
    # A CSV writer puts a line in quotes if it holds a comma.
    line = _unquoted(line.strip()) if line.startswith('"__label__') else line
    return _LABEL.sub("", line).strip(), _LABEL.findall(line)


def is_fasttext(head: str) -> bool:
    """Whether the start of a file is in this format, rather than a table with such labels in a column."""
    lines = [split_fasttext(line) for line in head.splitlines() if line.strip()]
    labelled = [(text, labels) for text, labels in lines if labels]
    if not labelled or 5 * len(labelled) < len(lines):
        return False
    has_header = not lines[0][1] and any(map(is_role_name, re.split(r"[\t,;|]", lines[0][0])))
    in_cells = sum("\t" in text or bool(re.search(r'[,;|"]', "".join(labels))) for text, labels in labelled)
    return not has_header and 2 * in_cells <= len(labelled)


def fasttext_table(source: InputFile) -> Table:
    """The columns `text` and `labels`. The ids are line numbers."""
    path = source.path

    def records() -> Iterator[Record]:
        has_warned = not source.need_labels
        for number, line in enumerate(read_lines(path, source.encoding), 1):
            text, labels = split_fasttext(line)
            if "__label__" in text and source.need_labels:
                raise InputError(
                    f"{path}, line {number}: a __label__ has no name, or is stuck to what comes before it. "
                    "Write it like __label__bug, with a space on each side."
                )
            if text and not labels and not has_warned:
                has_warned = True
                log.warning(
                    f"{path}, line {number} has no __label__. Such lines are kept as texts without labels; "
                    "if it is a title, or the rest of the line above, remove it."
                )
            if text or labels:
                yield number, [text, labels]

    return Table(path, ["text", "labels"], records(), "line", rows_above=0)
