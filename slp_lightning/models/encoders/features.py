"""Feature vectors as the encoder's output: imputed, scaled and one-hot coded."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from slp_lightning.errors import InputError, some_of
from slp_lightning.models.encoders.base import InputStore, SparseStore, TableEncoder, TensorStore
from slp_lightning.preprocessing.columns import match_columns
from slp_lightning.preprocessing.inputs import FeatureTable, Inputs
from slp_lightning.preprocessing.privacy import distinct_rows, is_shared, keeps_rows, shared_categories
from slp_lightning.utils.logging import silenced_log
from slp_lightning.utils.matrices import with_values

log = logging.getLogger(__name__)

Scaling = Literal["standard", "min_max", "none"]
MIN_MAX_EPSILON = 1e-5
# An outlier lies this many times the range of a column's middle nine tenths beyond that range.
_REACH, _TAIL = 3, 20
_SAMPLED_CELLS = 5_000_000


@dataclass(eq=False, repr=False)
class FeatureEncoder(TableEncoder):
    """Preprocesses a feature table, with statistics of the training rows. It has nothing to train.

    A batch holds the training columns in their order: numbers unscaled, NaN where one is missing, and in a
    nominal column the position of the value among the column's categories. The output holds each numeric
    column as (x - offset) / scale, followed by one indicator for each category of each nominal column.

    A missing number becomes the column's mean. A missing, unseen or rare category sets no indicator. Columns
    of only 0 and 1 are not scaled, and a constant column is only shifted.

    Args:
        scaling: `standard` clips a column's outliers and then gives mean 0 and variance 1, `min_max` is
            (x - min) / (max - min + 1e-5), and `none` leaves the numbers alone.
    """

    scaling: Scaling = "standard"
    _file_categories: Any = field(default=None, init=False)

    def setup(self, train_inputs: Inputs) -> None:
        if not isinstance(train_inputs, FeatureTable):
            raise InputError("FeatureEncoder trains on feature tables: choose a text or image encoder.")
        names, categories = train_inputs.names, shared_categories(train_inputs)
        self._file_categories = train_inputs.categories
        numeric = [column for column, name in enumerate(names) if name not in categories]
        values = match_columns(train_inputs, names, train_inputs.categories)[:, numeric]
        if not (numeric or any(categories.values())):
            raise InputError(
                "No category is on three different rows. Allow rarer ones with --keep_rows true."
            )
        limits = {}
        if self.scaling == "standard" and np.isfinite(bounds := _outlier_limits(values)).any():
            limits = {
                names[numeric[at]]: bounds[:, at].tolist() for at in np.flatnonzero(np.isfinite(bounds[0]))
            }
            log.info(
                "Outliers in %s are clipped, so that they do not squash the other values.", some_of(limits)
            )
            if isinstance(values, np.ndarray):
                values = values.clip(*bounds.astype(np.float32))
            else:
                values = with_values(values, values.data.clip(*bounds[:, values.indices]))
        fill, offset, scale = _fit(values, self.scaling, distinct_rows(train_inputs, "table"))
        self.restore(
            {
                "columns": list(names),
                "categories": categories,
                "limits": limits,
                "fill": fill.tolist(),
                "offset": offset.tolist(),
                "scale": scale.tolist(),
            }
        )

    def assets(self) -> dict[str, Any]:
        """The columns, their `categories`, and the numeric ones' `limits`, `fill`, `offset` and `scale`."""
        return self._assets

    def restore(self, assets: dict[str, Any]) -> None:
        self._assets = assets
        names: list[str] = assets["columns"]
        categories: Mapping[str, list[str]] = assets["categories"]
        indicators = [
            (column, code)
            for column, name in enumerate(names)
            for code in range(len(categories.get(name, ())))
        ]
        numeric = [column for column, name in enumerate(names) if name not in categories]
        limits = assets.get("limits", {})
        self.numeric = _constant(numeric, torch.long)
        self.limits = _constant([limits.get(names[column], [-np.inf, np.inf]) for column in numeric])
        self.fill, self.offset, self.scale = (_constant(assets[key]) for key in ("fill", "offset", "scale"))
        self.indicator_columns = _constant([column for column, _ in indicators], torch.long)
        self.indicator_codes = _constant([code for _, code in indicators], torch.long)
        self.out_features = len(self.numeric) + len(indicators)

    def prepare(self, inputs: Inputs) -> InputStore:
        """Accepts a `FeatureTable`, a 2-D array, a sparse matrix, a list of rows or a list of dicts."""
        # The training file's rare categories are left out on purpose, and the run says so once.
        categories = inputs.categories if isinstance(inputs, FeatureTable) else None
        with silenced_log() if categories and categories == self._file_categories else nullcontext():
            values = match_columns(inputs, self._assets["columns"], self._assets["categories"])
        return SparseStore(values) if sparse.issparse(values) else TensorStore(torch.tensor(values))

    def forward(self, batch: Tensor) -> Tensor:
        numbers = batch[:, self.numeric] if len(self.numeric) < batch.shape[1] else batch
        numbers = torch.where(numbers.isnan(), self.fill, numbers)
        if self._assets.get("limits"):
            numbers = numbers.clamp(self.limits[:, 0], self.limits[:, 1])
        numbers = (numbers - self.offset) / self.scale
        if not len(self.indicator_columns):
            return numbers
        indicators = batch[:, self.indicator_columns] == self.indicator_codes
        return torch.cat([numbers, indicators.to(numbers.dtype)], dim=1)


def _constant(values: list[Any], dtype: torch.dtype = torch.float32) -> Tensor:
    """A buffer that is not in the state dict: the assets are the one record."""
    return nn.Buffer(torch.tensor(values, dtype=dtype), persistent=False)


def _outlier_limits(values: Any) -> np.ndarray:
    """2 x columns: the least and the greatest value that is no outlier. Infinite for a column with none."""
    step = max(min(values.size // _SAMPLED_CELLS, values.shape[0] // 1000), 1)
    sample, limits = sparse.csc_array(values[::step]), np.tile([[-np.inf], [np.inf]], values.shape[1])
    # Zeros are left out of the ranks, or every value of a sparse column would be an outlier.
    for column in np.flatnonzero(np.diff(sample.indptr) >= _TAIL):
        stored = sample.data[sample.indptr[column] : sample.indptr[column + 1]]
        ordered = np.sort(stored[~np.isnan(stored)]).astype(float)
        ends = ordered[[len(ordered) // _TAIL, -1 - len(ordered) // _TAIL]].tolist() if len(ordered) else [0]
        ends += [0] if _TAIL * (sample.shape[0] - len(stored)) > sample.shape[0] else []
        if span := max(ends) - min(ends):
            # On a coarse grid, so that no row's own value can be worked out from them.
            grid = 2 ** np.floor(np.log2(span))
            limits[:, column] = (
                np.round(np.add([min(ends), max(ends)], [-_REACH * span, _REACH * span]) / grid) * grid
            )
    low, high = _statistics(values)[2:4]
    return np.where((low < limits[0]) | (high > limits[1]), limits, [[-np.inf], [np.inf]])


def _fit(values: Any, scaling: Scaling, is_distinct: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each column's fill, offset and scale."""
    mean, deviation, low, high, binary = _statistics(values)
    if not keeps_rows():
        # The extremes are single rows' values, and so is the mean of a column that one row sets.
        is_rare = ~binary & ~is_shared((abs(values[is_distinct]) > 0).sum(axis=0))
        size, span = 2 ** np.ceil(np.log2(np.clip([np.maximum(-low, high), high - low], 1e-30, None)))
        low, high = low - low % (span / 16), high + -high % (span / 16)
        mean, low = np.where(is_rare, 0, [mean, low])
        deviation, high = np.where(is_rare, size, [deviation, high])
    offset, scale = {
        "standard": (mean, deviation),
        "min_max": (low, high - low + MIN_MAX_EPSILON),
        "none": (np.zeros_like(mean), np.ones_like(mean)),
    }[scaling]
    # Dividing a constant column by a tiny number would blow up any other value that a later file holds.
    scale = np.where(binary | (low == high), 1.0, scale)
    return mean, np.where(binary, 0.0, offset), scale


def _statistics(values: np.ndarray | sparse.csr_array) -> tuple[np.ndarray, ...]:
    """Each column's mean, standard deviation, least and greatest known value, and whether all are 0 or 1."""
    num_rows, num_columns = values.shape
    if num_columns == 0:
        return (np.zeros(0),) * 4 + (np.zeros(0, dtype=bool),)
    if isinstance(values, np.ndarray):
        known = ~np.isnan(values)
        count = np.maximum(known.sum(axis=0), 1)
        mean = np.sum(values, axis=0, where=known, dtype=np.float64) / count
        squares = np.sum(np.square(values - mean.astype(np.float32)), axis=0, where=known, dtype=np.float64)
        low, high = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
        binary = ((values == 0) | (values == 1) | ~known).all(axis=0)
    else:
        known = ~np.isnan(values.data)
        columns, stored = values.indices[known], values.data[known].astype(np.float64)
        zeros = num_rows - np.bincount(values.indices, minlength=num_columns)
        count = np.maximum(zeros + np.bincount(columns, minlength=num_columns), 1)
        mean = np.bincount(columns, stored, num_columns) / count
        squares = np.bincount(columns, np.square(stored - mean[columns]), num_columns) + zeros * mean**2
        low, high = (np.where(zeros > 0, 0.0, np.nan) for _ in range(2))
        np.fmin.at(low, columns, stored)
        np.fmax.at(high, columns, stored)
        binary = np.bincount(columns[(stored != 0) & (stored != 1)], minlength=num_columns) == 0
    low, high = (np.nan_to_num(bound).astype(np.float64) for bound in (low, high))
    return mean, np.sqrt(squares / count), low, high, binary
