"""Writing tables as CSV, TSV, JSON Lines or Parquet."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq
from xopen import xopen

from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.cells import cell_text
from slp_lightning.utils.files import atomic_path

Columns: TypeAlias = dict[str, Any]
"""A list of cells for each name. For Parquet, an Arrow array will do too, and keeps its type."""
_Append: TypeAlias = Callable[[Columns], None]

DELIMITERS = {".csv": ",", ".tsv": "\t"}
JSON_LINES = (".jsonl", ".ndjson")
_ESCAPES = str.maketrans({"|": r"\|", "\\": r"\\"})
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"-(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?|-")


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], *, verbatim: bool = False
) -> None:
    """Write a whole table. See `table_writer` for the formats and for `verbatim`."""
    cells = list(zip(*rows, strict=True)) or [()] * len(header)
    with table_writer(path, verbatim=verbatim) as append:
        append(dict(zip(header, map(list, cells), strict=True)))


@contextmanager
def table_writer(
    path: Path, *, verbatim: bool = False, types: Mapping[str, pa.DataType] | None = None
) -> Iterator[_Append]:
    """Yield a function that appends rows, given by column. The file appears only if the block succeeds.

    In CSV and TSV, None is an empty cell, a list is joined by `|` and a dict is JSON. Text that a
    spreadsheet would run as a formula gets the apostrophe that marks it as text.

    Args:
        path: Its suffix chooses the format: .csv, .tsv, .jsonl or .parquet. All but Parquet may add .gz.
        verbatim: Add no apostrophes, because the file is a data set that must read back as it was.
        types: The Parquet types of some columns, where rows come in several parts. The other columns are
            then text, the one type that is sure to fit the rows still to come.
    """
    if not (suffix := format_of(path)):
        raise InputError(f"Cannot write {path}: end its name in .csv, .tsv, .jsonl or .parquet.")
    with ExitStack() as stack:
        with _naming_failure(path):
            draft = stack.enter_context(atomic_path(path))
            if suffix == ".parquet":
                write = stack.enter_context(_parquet_writer(draft, types))
            else:
                opener = partial(xopen, format="gz", threads=0) if path.suffix == ".gz" else open
                file = stack.enter_context(
                    opener(draft, "wt", encoding="utf-8", errors="replace", newline="")
                )
                if suffix in DELIMITERS:
                    write = partial(_write_delimited, file, DELIMITERS[suffix], str if verbatim else as_text)
                else:
                    write = partial(_write_json_lines, file)
        header: list[str] = []

        def append(columns: Columns) -> None:
            if header and list(columns) != header:
                raise _unlike_parts(f"some have the columns {some_of(header)}, and some {some_of(columns)}")
            with _naming_failure(path):
                if not header and suffix in DELIMITERS:
                    write({name: [name] for name in columns})
                write(columns)
            header[:] = columns

        # The caller's own failures, such as an input that cannot be read, pass through as they are.
        yield append
        with _naming_failure(path):
            stack.close()


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula, by the apostrophe that marks text.

    >>> as_text("=1+1"), as_text("-1.5")
    ("'=1+1", '-1.5')
    """
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def format_of(path: Path) -> str:
    """The suffix that chooses a table's format; empty if no such table can be written."""
    suffix = Path(path.name.removesuffix(".gz")).suffix.lower()
    return suffix if suffix in (*DELIMITERS, *JSON_LINES) or path.suffix.lower() == ".parquet" else ""


@contextmanager
def _naming_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from None


def _unlike_parts(difference: str) -> InputError:
    return InputError(f"The rows do not fit one table: {difference}. Give --output a folder, such as tags/.")


def _json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=cell_text)
    except ValueError:
        # JSON has no NaN or infinity, so these become null.
        return _json_text(json.loads(json.dumps(value, default=cell_text), parse_constant=lambda _: None))


def _text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return _json_text(cell)
    return cell if isinstance(cell, str) else cell_text(cell)


def _write_delimited(file: IO[str], delimiter: str, protect: Callable[[str], str], columns: Columns) -> None:
    def flat(cell: Any) -> str:
        if isinstance(cell, list):
            cell = "|".join(cell_text(item).translate(_ESCAPES) for item in cell)
        return protect(_text(cell))

    rows = zip(*(map(flat, cells) for cells in columns.values()), strict=True)
    # With "\r\n", the standard line end, the writer quotes cells that hold either character.
    csv.writer(file, delimiter=delimiter).writerows(rows)


def _write_json_lines(file: IO[str], columns: Columns) -> None:
    for cells in zip(*columns.values(), strict=True):
        file.write(_json_text(dict(zip(columns, cells, strict=True))) + "\n")


def as_arrow(columns: Columns, types: Mapping[str, pa.DataType] | None) -> pa.Table:
    """The columns as Parquet holds them. See `table_writer` for `types`."""

    def array(name: str, cells: Any) -> Any:
        if isinstance(cells, pa.ChunkedArray):
            return cells
        if types is None or name in types:
            return pa.array(cells, types and types[name])
        texts = (None if cell is None else _text(cell).encode(errors="replace") for cell in cells)
        return pa.array(texts, pa.string())

    return pa.table({name: array(name, cells) for name, cells in columns.items()})


@contextmanager
def _parquet_writer(path: Path, types: Mapping[str, pa.DataType] | None) -> Iterator[_Append]:
    with path.open("wb") as file, ExitStack() as stack:
        writer = None

        def write(columns: Columns) -> None:
            nonlocal writer
            table = as_arrow(columns, types)
            writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema))
            for first, later in zip(writer.schema, table.schema, strict=True):
                if first.type != later.type:
                    raise _unlike_parts(f"{first.name!r} is {first.type} in some, and {later.type} in others")
            writer.write_table(table)

        yield write
