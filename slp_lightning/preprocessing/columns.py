"""Bringing a table, in any form, into the columns and category codes that a model was trained on."""

import logging
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
from scipy import sparse

from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.cells import as_category, cell_text
from slp_lightning.preprocessing.inputs import FeatureTable
from slp_lightning.preprocessing.schema import Schema, columns_by_name, frame_records, place, require_columns
from slp_lightning.utils.matrices import Matrix

log = logging.getLogger(__name__)

Categories = Mapping[str, Sequence[str]]
_LIBSVM_NAME = re.compile(r"f\d+")


def match_columns(
    inputs: Any, names: list[str], categories: Categories, schema: Schema | None = None
) -> Matrix:
    """Rows x `names` in float32, with NaN for missing values and unseen categories. Sparse stays sparse.

    Tables, data frames and dicts are matched by name. Arrays and lists of rows are taken in order, and hold
    a nominal column's values, not its codes. The `schema` says how dates and numbers are written.
    """
    if sparse.issparse(inputs):
        _check_width(inputs.shape, names)
        inputs = FeatureTable(sparse.csr_array(inputs, dtype=np.float32), names)
    elif hasattr(inputs, "to_dict") and hasattr(inputs, "columns"):
        inputs = frame_records(inputs)
    if isinstance(inputs, FeatureTable):
        values = _recode(_select(inputs, names), inputs.categories, names, categories)
    else:
        values = _from_cells(inputs, names, categories, schema or Schema())
    if np.isinf(values if isinstance(values, np.ndarray) else values.data).any():
        rows, columns, stored = sparse.find(sparse.csr_array(values))
        first = np.isinf(stored).argmax()
        raise InputError(
            f"Row {rows[first] + 1}, column {names[columns[first]]!r}, is infinite or too large for a 32-bit "
            "float. Give a finite number, or mark it as missing."
        )
    return values


def _select(table: FeatureTable, names: list[str]) -> Matrix:
    values = table.values.astype(np.float32, copy=False)
    if table.names == names:
        return values
    position = {name: column for column, name in enumerate(table.names)}
    if not isinstance(values, np.ndarray) and all(map(_LIBSVM_NAME.fullmatch, [*names, *table.names])):
        # A LIBSVM file names only the features up to the last that it happens to use: the rest are zeros.
        zeros = sparse.csr_array((len(table), 1), dtype=np.float32)
        padded = sparse.hstack([values, zeros], format="csr")
        selected = padded[:, [position.get(name, len(position)) for name in names]]
        if ignored := values.nnz - selected.nnz:
            log.warning("Ignoring %d values of features that the training file does not have.", ignored)
        return selected
    require_columns(position, names, "The table")
    if spare := sorted(position.keys() - set(names), key=position.__getitem__):
        log.warning("Ignoring columns that the model was not trained on: %s.", some_of(spare))
    return values[:, [position[name] for name in names]]


def _recode(values: Matrix, given: Categories, names: list[str], categories: Categories) -> Matrix:
    """Translate the columns whose categories, or whose being nominal at all, differ from training."""
    changed = [column for column, name in enumerate(names) if given.get(name) != categories.get(name)]
    if not changed:
        return values
    block = values[:, changed] if isinstance(values, np.ndarray) else values[:, changed].toarray()
    for column, codes in zip(changed, block.T, strict=True):
        name, known = names[column], ~np.isnan(codes)
        cells = np.full(len(codes), None, dtype=object)
        if name in given:
            cells[known] = np.array(given[name], dtype=object)[codes[known].astype(int)]
        else:
            cells[known] = codes[known].astype(str)
        codes[:] = _encode(cells, name, categories.get(name), Schema())
    kept = np.setdiff1d(np.arange(len(names)), changed)
    order = np.argsort(np.concatenate([kept, changed]))
    if isinstance(values, np.ndarray):
        return np.hstack([values[:, kept], block])[:, order]
    return sparse.hstack([values[:, kept], sparse.csr_array(block)], format="csr")[:, order]


def _from_cells(rows: Any, names: list[str], categories: Categories, schema: Schema) -> np.ndarray:
    if len(rows) == 0:
        return np.zeros((0, len(names)), dtype=np.float32)
    if isinstance(rows, Mapping):
        raise InputError("Give a list of rows: put a single row in a list of its own.")
    columns: Any
    if all(isinstance(row, Mapping) for row in rows):
        columns = columns_by_name(rows, names)
    else:
        cells = np.asarray(rows) if hasattr(rows, "__array__") else np.array(rows, dtype=object)
        _check_width(cells.shape, names)
        columns = dict(zip(names, cells.T, strict=True))
    return np.stack([_encode(columns[name], name, categories.get(name), schema) for name in names], axis=1)


def _encode(cells: Any, name: str, categories: Sequence[str] | None, schema: Schema) -> np.ndarray:
    """One column's cells as numbers, or as positions in `categories`."""
    if categories is None:
        return schema.quantities(name, cells, lambda row: place(row, name)).astype(np.float32)
    exact = {category: code for code, category in enumerate(categories)}
    # A file may spell the category 2.5 as 2.50.
    code = {_canonical(category): code for code, category in enumerate(categories)} | {"": np.nan}
    texts = list(map(cell_text, cells))
    codes = {text: exact.get(text, code.get(_canonical(text))) for text in set(texts)}
    if unseen := sorted(text for text, own in codes.items() if own is None):
        log.warning(
            "Column %r has values rare or unseen in training, read as missing: %s.", name, some_of(unseen)
        )
    return np.array([codes[text] for text in texts], dtype=np.float32)


def _canonical(text: str) -> str | Decimal:
    text = as_category(text)
    try:
        # Not a float, in which two long ids are equal.
        return number if (number := Decimal(text)).is_finite() else text
    except InvalidOperation:
        return text


def _check_width(shape: tuple[int, ...], names: list[str]) -> None:
    if len(shape) != 2 or shape[1] != len(names):
        raise InputError(
            f"The model takes a list of rows with {len(names):,} values each ({some_of(names, 4)}), but the "
            f"input has the shape {tuple(shape)}. Give every row all its values, in that order or as a dict."
        )
