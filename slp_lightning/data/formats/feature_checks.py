"""Faults of a feature table that its format does not rule out."""

import logging
import math

import numpy as np
from scipy import sparse

from slp_lightning.data.formats.rows import Rows
from slp_lightning.errors import some_of
from slp_lightning.inputs import FeatureTable

log = logging.getLogger(__name__)

# A rare word and a rare label often share one or two rows for honest reasons.
_MIN_ROWS = 3
_MAX_CHANCE = 0.01


def first_infinite(values: np.ndarray | sparse.csr_array) -> tuple[int, int] | None:
    """The row and column of the first infinite value, if there is one."""
    if isinstance(values, np.ndarray):
        rows, columns = np.isinf(values).nonzero()
    else:
        stored = np.flatnonzero(np.isinf(values.data))
        rows, columns = np.searchsorted(values.indptr, stored, side="right") - 1, values.indices[stored]
    return (int(rows[0]), int(columns[0])) if len(rows) else None


def copied_labels(rows: Rows) -> dict[str, str]:
    """The features that are set on just the rows that have some label, or just those that lack it.

    Returns:
        The label that each such feature gives away. Matches that chance could explain are left out.
    """
    if not isinstance(rows.inputs, FeatureTable):
        return {}
    values, targets = rows.inputs.values, rows.targets
    if rows.unknown is not None:
        known = np.flatnonzero(np.diff(rows.unknown.indptr) == 0)
        values, targets = values[known], targets[known]
    num_rows, num_features = values.shape
    if num_rows < 2 * _MIN_ROWS:
        return {}

    # A set of rows is told by the sum of its rows' random keys, which saves comparing every pair of columns.
    keys = np.random.default_rng(0).integers(2**63, size=num_rows, dtype=np.uint64)
    is_set = values > (np.fmin.reduce(values, axis=0) if isinstance(values, np.ndarray) else 0)
    feature_sums = np.einsum("i,ij->j", keys, is_set) if isinstance(is_set, np.ndarray) else keys @ is_set
    label_sums = keys @ targets
    label_by_sum = {}
    for sums in (keys.sum() - label_sums, label_sums):
        for name, total, count in zip(rows.label_names, sums.tolist(), targets.sum(axis=0), strict=True):
            if _beyond_chance(int(count), num_rows, num_features):
                label_by_sum[total] = name
    named_sums = zip(rows.inputs.names, feature_sums.tolist(), strict=True)
    return {feature: label_by_sum[total] for feature, total in named_sums if total in label_by_sum}


def _beyond_chance(count: int, num_rows: int, num_features: int) -> bool:
    ways = math.lgamma(num_rows + 1) - math.lgamma(count + 1) - math.lgamma(num_rows - count + 1)
    return _MIN_ROWS <= count <= num_rows - _MIN_ROWS and ways > math.log(max(num_features, 1) / _MAX_CHANCE)


def warn_about_copied_labels(rows: Rows) -> None:
    """Warn if features copy labels, since a model would read its answers from them."""
    if copies := copied_labels(rows):
        log.warning(
            "%s a label, so scores will be too good to be true: %s. Remove such columns, or name the true "
            "features with --data.feature_columns.",
            "One feature copies" if len(copies) == 1 else f"At least {len(copies):,} features each copy",
            some_of((f"{feature} = {label}" for feature, label in copies.items()), limit=4),
        )
