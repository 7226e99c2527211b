"""A table of any format as named columns of cells, the choice of columns by name, and what they hold."""

import logging
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, TypeAlias

from slp_lightning.data.formats.names import TAG_LIST
from slp_lightning.errors import InputError, did_you_mean, some_of
from slp_lightning.preprocessing.cells import MISSING, cell_text, clean_name, is_number, loose_name
from slp_lightning.utils.limits import MAX_CELLS, MAX_COLUMNS, MAX_ROWS, check_table_size

log = logging.getLogger(__name__)

# A row's number in its file, and its cells.
Record: TypeAlias = tuple[int, Sequence[Any]]
_SAMPLE_ROWS = 500
# Scripts that put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")


@dataclass
class Table:
    """An open table, whose rows are read as they are asked for.

    Attributes:
        columns: One name a column. A column with no name is called by its position, from 1.
        records: The rows, each with one cell a column.
        unit: What the numbers of the records count, for messages.
        min_rows: How many rows it is known to have before any is read.
        rows_above: If empty rows count towards the row numbers that serve as ids, how many precede the first.
        empty_rows: The numbers of the rows with only empty cells that have been skipped below the header.
        unnamed: The columns that the file gave no name, and the indexes of pandas.
        repeated: The names that the file gave to more than one column.
        label_candidates: The columns that its format offers as the labels.
        bookkeeping: The columns in which a tool keeps its own notes. Only an option gives them a role.
        annotations_by: If each row is one annotation, what those of one item have in common.
        class_names: For each column that stores classes by number, their names.
        take_arrow: Of a streamed Parquet file, gives the columns of this many more rows as they are stored.
    """

    path: Path
    columns: list[str]
    records: Iterator[Record]
    unit: str = "row"
    min_rows: int = 0
    rows_above: int | None = None
    empty_rows: list[int] = field(default_factory=list)
    unnamed: frozenset[str] = frozenset()
    repeated: frozenset[str] = frozenset()
    label_candidates: list[str] = field(default_factory=list)
    bookkeeping: frozenset[str] = frozenset()
    annotations_by: Literal["id", "input"] | None = None
    class_names: dict[str, list[str]] = field(default_factory=dict)
    take_arrow: Callable[[int], list[Any]] | None = None

    def __post_init__(self) -> None:
        MAX_COLUMNS.check(len(self.columns), self.path)
        names = list(map(clean_name, self.columns))
        counts, columns, unnamed = Counter(names), dict[str, None](), set(self.unnamed)
        for position, name in enumerate(names, 1):
            column = name or str(position)
            while column in columns or (column != name and column in counts):
                column = f"{column} ({position})"
            columns[column] = None
            if re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__", name):
                unnamed.add(column)
        self.columns, self.unnamed = list(columns), frozenset(unnamed)
        self.repeated |= {name for name, count in counts.items() if count > 1}

    @property
    def has_header(self) -> bool:
        return len(self.unnamed) < len(self.columns)

    def read_all(self) -> "Block":
        """All rows, unless there are too many to hold."""
        check_table_size(self.min_rows, len(self.columns), self.path)
        block = self.read(min(MAX_ROWS.value, MAX_CELLS.value // max(len(self.columns), 1)) + 1)
        check_table_size(len(block), len(self.columns), self.path)
        return block

    def read(self, max_rows: int, max_bytes: int | None = None, *, peek: bool = False) -> "Block":
        """The next rows, until their memory passes `max_bytes`. With `peek`, they are still to be read."""
        records, size = [], 0
        for record in islice(self.records, max_rows):
            records.append(record)
            if max_bytes and (size := size + sum(map(sys.getsizeof, record[1]))) > max_bytes:
                break
        if peek:
            self.records = chain(iter(records), self.records)
        columns = list(zip(*(cells for _, cells in records), strict=True)) or [() for _ in self.columns]
        return Block(self, [number for number, _ in records], dict(zip(self.columns, columns, strict=True)))

    @cached_property
    def _by_loose_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for column in self.columns:
            found[loose_name(column)].append(column)
        return dict(found)

    def find(self, name: str) -> str | None:
        """The column with this name, or else the only one that differs from it in case or spacing alone."""
        matches = self._by_loose_name.get(loose_name(name := clean_name(name)), [])
        return name if name in matches else matches[0] if len(matches) == 1 else None

    def select(self, setting: Sequence[str] | str | None, option: str) -> list[str]:
        """The columns that an option means: names, positions from 1, wildcards (`tag_*`), ranges (`a..z`)."""
        if isinstance(setting, str):
            setting = [setting] if self.find(setting) else setting.split(",")
        items = filter(None, map(str.strip, setting or ()))
        return list(dict.fromkeys(column for item in items for column in self._expand(item, option)))

    def select_one(self, setting: str | None, option: str) -> str | None:
        """Like `select`, for an option that takes one column."""
        if len(chosen := self.select(setting, option)) > 1:
            raise InputError(f"{option} takes one column, but {setting!r} means {some_of(chosen)}.")
        return chosen[0] if chosen else None

    def _expand(self, item: str, option: str) -> list[str]:
        if column := self.find(item):
            return [column]
        if re.fullmatch(r"\d{1,9}", item) and 1 <= int(item) <= len(self.columns):
            return [self.columns[int(item) - 1]]
        first, _, last = map(str.strip, item.partition(".."))
        if first and last:
            ends = sorted(self.columns.index(self._expand(end, option)[0]) for end in (first, last))
            return self.columns[ends[0] : ends[1] + 1]
        if matches := [column for column in self.columns if fnmatchcase(column.casefold(), item.casefold())]:
            return matches
        raise InputError(
            f"{self.path} has no column {item!r}, which {option} names.{did_you_mean(item, self.columns)} "
            f"Its columns are {some_of(self.columns, 20)}."
        )


@dataclass
class Block:
    """Some rows of a table, in memory.

    Attributes:
        numbers: Each row's number in its file.
        positions: Each row's position among the rows that were read, from 0, if some have been left out.
    """

    table: Table
    numbers: list[int]
    _cells: Mapping[str, Sequence[Any]]
    positions: list[int] | None = None
    _texts: dict[str, list[str]] = field(default_factory=dict)
    _counts: dict[str, Counter[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def cells(self, column: str) -> Sequence[Any]:
        """A column's values, with the types that the file gave them."""
        return self._cells[column]

    def texts(self, column: str) -> list[str]:
        """A column's values as text, without outer spaces."""
        if column not in self._texts:
            self._texts[column] = [x.strip() if type(x) is str else cell_text(x) for x in self._cells[column]]
        return self._texts[column]

    def present_texts(self, column: str) -> list[str]:
        """Like `texts`, with NA and its like made empty."""
        return ["" if text.lower() in MISSING else text for text in self.texts(column)]

    def counts(self, column: str) -> Counter[str]:
        """How often each text occurs in a column, in order of first appearance and without the empty one."""
        if column not in self._counts:
            self._counts[column] = Counter(filter(None, self.texts(column)))
        return self._counts[column]

    def sample(self, column: str) -> list[str]:
        """Texts from all over a column, none of them empty."""
        step = max(1, len(self) // _SAMPLE_ROWS)
        return list(filter(None, self.texts(column)[::step])) or list(self.counts(column))

    def mean_words(self, column: str) -> float:
        """The mean number of words in a column's cells. Numbers, dates and lists have none."""
        texts = self.sample(column)
        words = sum(
            len(re.findall(r"(?<!\S)\S*?[^\W\d_]", text[:500])) + len(_UNSPACED.findall(text[:500])) / 2
            for text in texts
            if not text.startswith(("['", '["', "[{", "{", "__label__")) and not TAG_LIST.fullmatch(text)
        )
        return words / max(1, len(texts))

    def is_numeric(self, column: str) -> bool:
        """Whether numbers are the rule, so that a word among them is a mistake."""
        counts = islice(self.counts(column).items(), _SAMPLE_ROWS)
        return sum(n if is_number(text) else -n for text, n in counts if text.lower() not in MISSING) >= 0

    def is_unique(self, column: str) -> bool:
        """Whether nearly every row has a value of its own."""
        return len(self.counts(column)) >= 0.9 * len(self)

    def take(self, rows: Sequence[int]) -> "Block":
        """The rows at these positions."""
        cells = {column: [own[row] for row in rows] for column, own in self._cells.items()}
        positions = [self.positions[row] for row in rows] if self.positions else list(rows)
        return Block(self.table, [self.numbers[row] for row in rows], cells, positions)

    def without(self, left_out: Sequence[bool], reason: str) -> "Block":
        """Leave out the rows that say nothing about their labels, with a note that they `reason`."""
        if not any(left_out):
            return self
        if all(left_out):
            raise InputError(f"{self.table.path} has no labels: all its rows {reason}. It can be predicted.")
        log.warning(
            f"{self.table.path}: {sum(left_out):,} of {len(self):,} rows {reason}. They are left out; the "
            f"first is {self.table.unit} {self.numbers[left_out.index(True)]}."
        )
        return self.take([row for row, skip in enumerate(left_out) if not skip])

    def with_columns(self, cells: Mapping[str, Sequence[Any]], **table_changes: Any) -> "Block":
        """The same rows with some columns replaced or added."""
        cells = {**self._cells, **cells}
        table = replace(self.table, columns=list(cells), **table_changes)
        return Block(table, self.numbers, cells, self.positions)

    def where(self, row: int, column: str) -> str:
        """The place of a cell, for a message."""
        return f"{self.table.path}, {self.table.unit} {self.numbers[row]}, column {column!r}"

    def find(self, column: str, text: str) -> str:
        """The place of the first cell of a column that holds `text`."""
        return self.where(self.texts(column).index(text), column)
