"""Warnings about what was read: labels that look misread, and features that give the labels away."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from slp_lightning.data.formats.columns.marks import read_mark
from slp_lightning.data.formats.names import lookalikes, word_set
from slp_lightning.data.formats.options import Layout
from slp_lightning.data.formats.rows import Rows, encode_labels, indicator_matrix
from slp_lightning.errors import some_of
from slp_lightning.preprocessing.column_terms import quantity
from slp_lightning.preprocessing.inputs import FeatureTable, cells_of
from slp_lightning.preprocessing.privacy import is_shared

log = logging.getLogger(__name__)

_PLACEHOLDERS = word_set("none nan null na n/a #n/a - ? #ref! #value! #name? #div/0!")
_VALUE = re.compile(r"-1(\.0*)?|0?\.\d+|[01]\.0*|.+[:=] ?([01](\.\d+)?|true|false)", re.IGNORECASE)
# A piece of a list that was cut in the wrong places.
_SCRAP = re.compile(
    r"""<[a-z][^>]*|[\[{]['"]?\w[^\]}]*|[^\[{]*\w['"]?[\]}]|np\.\w+\(.*|.*__label__.*|.+> ?<.+"""
)
# A few rows may well share a label.
_MIN_ROWS = 5
_FIX = "--data.label_columns and --data.label_separator"
_DROP = "To leave it out, name the others in --data.feature_columns."
# A rare word and a rare label often share one or two rows for honest reasons.
_MIN_SIDE = 3
_MAX_CHANCE = 0.01
# A column gives the labels away if it alone gets this far from always guessing the commonest labels.
_GIVEAWAY_SHARE, _LEAST_GIVEAWAY_F1 = 0.6, 0.65
_FEWEST_JUDGED, _MOST_JUDGED, _MOST_COLUMNS, _BINS = 60, 5000, 300, 32


def warn_about_rows(path: Path, rows: Rows, layout: Layout) -> None:
    """Warn about ids and labels that a wrong reading, or a fault in the file, would give."""
    if repeated := [name for name, count in Counter(rows.ids).items() if name and count > 1]:
        log.warning(
            f"{path}: several rows have the id {some_of(repeated, 3)}. They stay separate rows; if they are "
            "one item, put all its labels in one row."
        )
    warn_about_copied_labels(rows)
    names = rows.label_names
    if placeholders := [name for name in names if name.lower() in _PLACEHOLDERS]:
        log.warning(
            f"{path}: {some_of(placeholders)} is read as a label. If it means no label, empty its cells."
        )
    if similar := lookalikes(names):
        log.warning(
            f"{path}: these are read as different labels: {some_of(map(' / '.join, similar))}. "
            "--data.label_aliases can merge them."
        )
    in_cells = layout.label_columns and not layout.yes_no and not layout.vector_length
    if in_cells and (values := _values_among(names)):
        log.warning(
            f"{path}: the labels {some_of(values, 5)} look like values or pieces of a list, not like names. "
            f"If so, the scores will mean nothing: check the label cells, {_FIX}."
        )
    counts = rows.label_counts
    unknown = 0 if rows.unknown is None else np.bincount(rows.unknown.indices, minlength=len(names))
    if len(everywhere := np.flatnonzero((counts >= _MIN_ROWS) & (counts + unknown == len(rows)))):
        log.warning(
            f"{path}: {some_of(names[label] for label in everywhere)} is on every row"
            f"{'' if rows.unknown is None else ' where it is known'}, so there is nothing to learn, and it "
            f"flatters the scores. Remove it, or check {_FIX}."
        )


def _values_among(names: list[str]) -> list[str]:
    if len(names) > 1 and all(read_mark(name) is not None and name not in "xytnf" for name in names):
        return names
    values = [name for name in names if _VALUE.fullmatch(name)]
    if 2 * len(values) > len(names) or "-1" in values:
        return values
    return [name for name in names if len(name) < 200 and _SCRAP.fullmatch(name)]


def warn_about_giveaways(rows: Rows) -> None:
    """Name the columns that count the rows, or from which alone the labels can nearly be read."""
    if len(rows) < _FEWEST_JUDGED:
        return
    chosen = np.random.default_rng(0).permutation(len(rows))[:_MOST_JUDGED]
    targets = rows.targets[chosen].astype(np.float32)
    baseline = _f1_from(sparse.csr_array(np.ones((len(chosen), 1))), targets)
    too_good = max(baseline + _GIVEAWAY_SHARE * (1 - baseline), _LEAST_GIVEAWAY_F1)
    for name, column in _columns_of(rows):
        if isinstance(column, list):
            values = encode_labels([column[row] for row in chosen])[1]
            if not is_shared(np.array(max(Counter(chain(*column)).values(), default=0))):
                log.warning(
                    f"Column {name!r} has no value that three rows share, so the model learns little from it."
                )
        elif (np.diff(column) == 1).all():
            log.warning(
                f"Column {name!r} counts the rows, so it can only tell how the file was sorted. {_DROP}"
            )
            continue
        else:
            edges = np.sort(column)[:: len(column) // _BINS]
            values = indicator_matrix(edges.searchsorted(column[chosen], "right")[:, None], len(edges) + 1)
        if (f1 := _f1_from(values.astype(np.float32), targets)) > too_good:
            log.warning(
                f"Column {name!r} nearly gives the labels away: alone, it scores a micro-F1 of {f1:.0%}. If "
                f"it is filled in after the labels are known, the scores are too good to be true. {_DROP}"
            )


def _columns_of(rows: Rows) -> Iterator[tuple[str, Any]]:
    """Each feature column, as an array of quantities or as a list of each row's categories."""
    if isinstance(table := rows.inputs, FeatureTable):
        if isinstance(table.values, np.ndarray) and len(table.names) <= _MOST_COLUMNS:
            for name, column in zip(table.names, table.values.T, strict=True):
                yield name, column.astype(str)[:, None].tolist() if name in table.categories else column
        return
    for name in cells_of(table[0]):
        cells: list[Any] = [cells_of(row)[name] for row in table]
        if all(isinstance(cell, tuple) for cell in cells):
            yield name, cells
        else:
            yield name, np.array([np.nan if cell == () else quantity(cell) for cell in cells])


def _f1_from(values: sparse.csr_array, targets: sparse.csr_array) -> float:
    """On half the rows, the micro-F1 of giving a value each label that most of its other rows have."""
    together = values[::2].T @ targets[::2]
    majority = together.multiply(1 / (values[::2].sum(axis=0)[:, None] + 1)).tocsr() > 0.5
    predicted, truth = (values[1::2] @ majority).sign(), targets[1::2]
    return float(2 * predicted.multiply(truth).sum() / max(predicted.sum() + truth.sum(), 1))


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
    if num_rows < 2 * _MIN_SIDE:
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
    return _MIN_SIDE <= count <= num_rows - _MIN_SIDE and ways > math.log(max(num_features, 1) / _MAX_CHANCE)


def warn_about_copied_labels(rows: Rows) -> None:
    """Warn if features copy labels, since a model would read its answers from them."""
    if copies := copied_labels(rows):
        log.warning(
            "%s a label, so scores will be too good to be true: %s. Remove such columns, or name the true "
            "features with --data.feature_columns.",
            "One feature copies" if len(copies) == 1 else f"At least {len(copies):,} features each copy",
            some_of((f"{feature} = {label}" for feature, label in copies.items()), limit=4),
        )
