"""How a row is read. Files, DataFrames, dicts and requests all pass through this, so they mean the same."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal

import numpy as np

from slp_lightning.errors import InputError, did_you_mean, some_of
from slp_lightning.preprocessing.cells import (
    MISSING,
    Where,
    as_category,
    as_text,
    cell_text,
    list_items,
    loose_name,
    read_numbers,
)
from slp_lightning.preprocessing.inputs import MixedRow, Value, as_datetime
from slp_lightning.preprocessing.words import as_texts

ColumnType = Literal["text", "number", "date", "category", "list"]


@dataclass
class Schema:
    """The columns that a model reads, and the type of each. A feature with no other type is a number.

    Attributes:
        text_columns: The columns whose texts are joined.
        feature_names: The columns of a feature table, or those beside the text.
        categories: The nominal columns. Those of a feature table list their values.
        dates: For each column of dates, whether the day stands before the month, if a cell showed that.
        lists: For each column of lists, what stands between the items in a cell of text.
        decimal_mark: The decimal mark of the numbers, if they showed one.
    """

    text_columns: list[str] = field(default_factory=list)
    feature_names: list[str] = field(default_factory=list)
    categories: dict[str, list[str]] = field(default_factory=dict)
    dates: dict[str, bool | None] = field(default_factory=dict)
    lists: dict[str, str] = field(default_factory=dict)
    decimal_mark: str | None = None

    @staticmethod
    def of(layout: Mapping[str, Any]) -> "Schema":
        """The part of a stored layout that says how to read the inputs."""
        return Schema(**{item.name: layout[item.name] for item in fields(Schema) if item.name in layout})

    def type_of(self, name: str) -> ColumnType:
        types: dict[ColumnType, Any] = {"date": self.dates, "list": self.lists, "category": self.categories}
        return next((kind for kind, names in types.items() if name in names), "number")

    def types(self) -> dict[str, ColumnType]:
        """Every column that a row must have."""
        features = {name: self.type_of(name) for name in self.feature_names}
        return dict.fromkeys(self.text_columns, "text") | features  # type: ignore[return-value]

    def quantities(self, name: str, cells: Sequence[Any], where: Where) -> np.ndarray:
        """A column of numbers, or of dates as days since 1970. NaN is a missing value."""
        if name not in self.dates:
            return read_numbers(cells, self.decimal_mark, where)
        # Imported late, as only the export of a model that reads dates comes with dateutil.
        from slp_lightning.preprocessing.dates import read_dates

        texts = ["" if text.lower() in MISSING else text for text in map(cell_text, cells)]
        return read_dates(texts, where, self.dates[name])[0]

    def texts(
        self,
        cells_of: Callable[[str], Sequence[Any]],
        where: Callable[[int, str], str],
        names: Sequence[str] | None = None,
    ) -> list[str]:
        """A text model's inputs. Features come along as the `cells` of each, perhaps under other `names`."""
        columns = [map(_read_text, cells_of(name)) for name in self.text_columns or ["text"]]
        texts = [
            "\n".join(filter(None, parts)) if parts[1:] else parts[0] for parts in zip(*columns, strict=True)
        ]
        if not self.feature_names:
            return texts
        values = [self._values(one, cells_of(one), partial(where, column=one)) for one in self.feature_names]  # type: ignore[call-arg]
        return [
            MixedRow(
                text, dict(zip(names or self.feature_names, row, strict=True)), getattr(text, "gaps", ())
            )
            for text, *row in zip(texts, *values, strict=True)
        ]

    def read_texts(self, inputs: Sequence[Any]) -> list[str]:
        """A text model's inputs, from rows by column name; or from strings, if it reads nothing else."""
        if len(inputs) and all(isinstance(row, Mapping) for row in inputs):
            columns = columns_by_name(inputs, [*(self.text_columns or ["text"]), *self.feature_names])
            return self.texts(columns.__getitem__, place)
        if self.feature_names and not all(isinstance(row, MixedRow) for row in inputs):
            raise InputError(
                f"This model reads the columns {some_of(self.types(), 20)}. Give each row by column name, "
                "as a dict or an object; a value that is not known may be left empty."
            )
        return [text if isinstance(text, MixedRow) else _read_text(text) for text in as_texts(inputs)]

    def _values(self, name: str, cells: Sequence[Any], where: Where) -> Sequence[Value]:
        if name in self.lists:
            items = (map(as_category, list_items(cell, self.lists[name])) for cell in cells)
            return [tuple(sorted(set(own) - {""})) for own in items]
        if name in self.categories:
            return [(value,) if value else () for value in map(as_category, cells)]
        numbers = self.quantities(name, cells, where)
        if name in self.dates:
            return [() if np.isnan(days) else as_datetime(days) for days in numbers]
        # In float32, so that it does not matter in which precision a file stored them.
        return [() if np.isnan(number) else number for number in numbers.astype(np.float32).tolist()]


def _read_text(cell: Any) -> str:
    """`as_text`, which remembers where it has dropped leading space and carriage returns."""
    text = as_text(cell)
    if not isinstance(cell, str) or not (cell[:1].isspace() or "\r\n" in cell):
        return text
    returns = [match.start() - count for count, match in enumerate(re.finditer("\r\n", cell.strip()))]
    return MixedRow(text, gaps=[0] * (len(cell) - len(cell.lstrip())) + returns)


def place(row: int, column: str) -> str:
    return f"Row {row + 1}, column {column!r}"


def frame_records(frame: Any) -> list[dict[Any, Any]]:
    """A DataFrame's rows, with the levels of its index that have a name, and None for each missing value."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels)
    return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))


def columns_by_name(rows: Sequence[Mapping[Any, Any]], names: Sequence[str]) -> dict[str, list[Any]]:
    """Each named column's cells. As in a file, case and spacing do not count, and other keys do no harm."""
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for number, row in enumerate(rows, start=1):
        if not row.keys() >= columns.keys():
            flat = _flattened(row)
            loose = {loose_name(key): cell for key, cell in flat.items()}
            row = {name: loose[loose_name(name)] for name in names if loose_name(name) in loose} | flat
            require_columns(row, names, f"Row {number}")
        for name, cells in columns.items():
            cells.append(row[name])
    return columns


def _flattened(row: Mapping[Any, Any]) -> dict[str, Any]:
    """A nested field is a column called `outer.inner`."""
    flat = {str(key): cell for key, cell in row.items()}
    for key, cell in row.items():
        if isinstance(cell, Mapping):
            flat |= {f"{key}.{inner}": value for inner, value in _flattened(cell).items()}
    return flat


def require_columns(present: Mapping[str, Any], names: Sequence[str], subject: str) -> None:
    if missing := [name for name in names if name not in present]:
        spare = sorted(present.keys() - set(names))
        raise InputError(
            f"{subject} lacks columns that the model was trained on: {some_of(missing)}."
            f"{did_you_mean(missing[0], spare)} Add them; a value that is not known may be left empty."
        )
