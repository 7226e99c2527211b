"""Writing labelled rows as a file that the readers understand without any option."""

import csv
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from slp_lightning.data.formats.rows import Rows
from slp_lightning.errors import InputError, some_of
from slp_lightning.inputs import FeatureTable
from slp_lightning.storage import atomic_path

Columns = dict[str, list[Any]]
# Only ARFF can leave the zeros out.
_MAX_CELLS_MADE_DENSE = 20_000_000


def write_rows(rows: Rows, path: Path) -> None:
    """Write CSV, TSV, JSON Lines, Parquet or ARFF, as the suffix says. Image paths are relative to the file.

    The columns are `id`, then `group` if there are groups, then `text`, `image` or the features, then
    `labels`. In ARFF, or if some labels are unknown, each label has a column of its own instead.
    """
    suffix = path.suffix.lower()
    if suffix == ".arff" and isinstance(rows.inputs, FeatureTable):
        with atomic_path(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in _arff_lines(rows, rows.inputs))
    elif suffix in _WRITERS:
        columns = _columns(rows, path)
        with atomic_path(path) as draft:
            _WRITERS[suffix](columns, draft)
    else:
        raise InputError(
            f"Cannot write {path}: end its name in {', '.join(_WRITERS)} or, for features, .arff."
        )


def _columns(rows: Rows, path: Path) -> Columns:
    inputs: Columns
    if isinstance(rows.inputs, FeatureTable):
        inputs = _feature_columns(rows.inputs, path)
    elif rows.kind == "text":
        inputs = {"text": list(rows.inputs)}
    elif all(isinstance(image, str | Path) for image in rows.inputs):
        folder = path.parent.resolve()
        inputs = {
            "image": [
                Path(os.path.relpath(Path(image).resolve(), folder)).as_posix() for image in rows.inputs
            ]
        }
    else:
        raise InputError("These images are not files of their own, so a list of paths cannot name them.")
    labels = _label_columns(rows, path)
    inputs = {_free_name(name, set(labels)): cells for name, cells in inputs.items()}
    return {**_keys(rows, taken={*inputs, *labels}), **inputs, **labels}


def _label_columns(rows: Rows, path: Path) -> Columns:
    if rows.unknown is None or not rows.unknown.nnz:
        names = np.array(rows.label_names, dtype=object)
        columns_by_row = np.split(rows.targets.indices, rows.targets.indptr[1:-1])
        return {"labels": [names[columns].tolist() for columns in columns_by_row]}
    if rows.kind == "table":
        raise InputError(
            f"Some labels are unknown, so each needs a column, and {path.name} could not tell those from "
            "features. Write an .arff file."
        )
    marks = np.where(rows.unknown.toarray(), "?", np.where(rows.targets.toarray(), "1", "0"))
    return dict(zip(rows.label_names, marks.T.tolist(), strict=True))


def _keys(rows: Rows, taken: set[str]) -> Columns:
    keys = {"id": rows.ids, "group": rows.groups}
    return {_free_name(name, taken): values for name, values in keys.items() if values is not None}


def _free_name(name: str, taken: set[str]) -> str:
    """Readers ignore the underscores, which keep a bag of words' own "id" apart from ours."""
    while name in taken:
        name += "_"
    return name


def _feature_columns(table: FeatureTable, path: Path) -> Columns:
    values = table.values
    if not isinstance(values, np.ndarray):
        if len(table) * len(table.names) > _MAX_CELLS_MADE_DENSE:
            raise InputError(
                f"{path.name} would spell out every zero of a large sparse table. Write an .arff file."
            )
        values = values.toarray()
    columns: Columns = {}
    for name, cells in zip(table.names, values.T, strict=True):
        # By way of text, so that the float32 nearest to 0.1 is written as 0.1.
        numbers = [None if text == "nan" else float(text) for text in cells.astype(str)]
        categories = table.categories.get(name)
        columns[name] = [categories[int(x)] if categories and x is not None else x for x in numbers]
    return columns


def _write_delimited(columns: Columns, path: Path, delimiter: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(columns)
        for cells in zip(*columns.values(), strict=True):
            writer.writerow(_join(cell) if isinstance(cell, list) else cell for cell in cells)


def _join(labels: list[str]) -> str:
    if ambiguous := [name for name in labels if set(name) & set("|,;")]:
        raise InputError(f"The labels {some_of(ambiguous)} hold a separator. Write .jsonl, which has lists.")
    return "|".join(labels)


def _write_json_lines(columns: Columns, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for cells in zip(*columns.values(), strict=True):
            file.write(json.dumps(dict(zip(columns, cells, strict=True)), ensure_ascii=False) + "\n")


_WRITERS: dict[str, Callable[[Columns, Path], None]] = {
    ".csv": lambda columns, path: _write_delimited(columns, path, ","),
    ".tsv": lambda columns, path: _write_delimited(columns, path, "\t"),
    ".jsonl": _write_json_lines,
    ".parquet": lambda columns, path: pq.write_table(pa.table(columns), path),
}


def _arff_lines(rows: Rows, table: FeatureTable) -> Iterator[str]:
    """MEKA's form: the labels come first, and `@relation` counts them."""
    names, kinds = list(rows.label_names), ["{0,1}"] * len(rows.label_names)
    categories: dict[int, list[str]] = {}
    label_names = set(rows.label_names)
    for column, name in enumerate(table.names, start=len(names)):
        if name in table.categories:
            categories[column] = [_quote(value) for value in table.categories[name]]
        kinds.append(f"{{{','.join(categories[column])}}}" if column in categories else "numeric")
        names.append(_free_name(name, label_names))
    strings = _keys(rows, taken=set(names))

    yield f"@relation 'rows: -C {len(rows.label_names)}'"
    yield from (f"@attribute {_quote(name)} {kind}" for name, kind in zip(names, kinds, strict=True))
    yield from (f"@attribute {_quote(name)} string" for name in strings)
    yield "@data"

    def spell(column: int, value: np.float32) -> str:
        if np.isnan(value):
            return "?"
        return categories[column][int(value)] if column in categories else str(value).removesuffix(".0")

    labels = rows.targets.astype(np.float32)
    if rows.unknown is not None:
        labels += rows.unknown.astype(np.float32) * np.nan
    matrix = sparse.hstack([labels, sparse.csr_array(table.values)], format="csr").sorted_indices()
    is_sparse = sparse.issparse(table.values)
    zeros = [spell(column, np.float32(0)) for column in range(len(names))]
    for row in range(len(rows)):
        stored = slice(matrix.indptr[row], matrix.indptr[row + 1])
        cells = {} if is_sparse else dict(enumerate(zeros))
        for column, value in zip(matrix.indices[stored].tolist(), matrix.data[stored], strict=True):
            cells[column] = spell(column, value)
        cells.update(enumerate((_quote(values[row]) for values in strings.values()), start=len(names)))
        entries = (f"{column} {cell}" for column, cell in cells.items())
        yield f"{{{','.join(entries)}}}" if is_sparse else ",".join(cells.values())


def _quote(text: str) -> str:
    escaped = text.translate(
        {ord("\\"): "\\\\", ord("'"): "\\'", ord("\n"): "\\n", ord("\r"): "\\r", ord("\t"): "\\t"}
    )
    return f"'{escaped}'"
