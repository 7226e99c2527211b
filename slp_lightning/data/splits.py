"""A stratified split of multi-label rows."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from slp_lightning.data.formats.rows import Rows

UNDEALT = -1


def stratified_split(
    rows: Rows,
    fractions: Sequence[float],
    seed: int,
    in_training: np.ndarray | None = None,
    kept: np.ndarray | None = None,
) -> list[np.ndarray]:
    """The row positions of the training part, and then of one part for each fraction.

    This is iterative stratification (Sechidis et al. 2011): the rarest labels are dealt out first, each row
    to the part that is shortest of that label. Rows of one group stay together, and every label has a row
    in training before it has one elsewhere. Rows marked in `in_training` go there in any case.

    Args:
        kept: The part that each row stays in, or `UNDEALT`. Where a group's rows differ, the first part wins.
    """
    settled = np.full(len(rows), UNDEALT) if kept is None else kept
    settled = settled if in_training is None else np.where(in_training, 0, settled)
    return _deal(rows, np.array([1 - sum(fractions), *fractions]), seed, settled)


def stratified_folds(rows: Rows, folds: int, seed: int) -> list[np.ndarray]:
    """The row positions of `folds` stratified parts, which are of one size as far as the groups allow."""
    return _deal(rows, np.full(folds, 1 / folds), seed, even=True)


def _deal(
    rows: Rows, shares: np.ndarray, seed: int, settled: np.ndarray | None = None, even: bool = False
) -> list[np.ndarray]:
    """With `even`, the first part has no claim to a row of each label, and a full part takes no more."""
    rng = np.random.default_rng(seed)
    unit_of_row = (
        np.arange(len(rows)) if rows.groups is None else np.unique(rows.groups, return_inverse=True)[1]
    )
    unit_sizes = np.bincount(unit_of_row)
    membership = sparse.csr_array((np.ones(len(rows)), (unit_of_row, np.arange(len(rows)))))
    unit_labels = sparse.csr_array(membership @ rows.targets.astype(np.float64))
    units_by_label = unit_labels.tocsc()

    label_counts = rows.label_counts
    dealt_labels, dealt_rows = np.zeros((len(label_counts), len(shares))), np.zeros(len(shares))
    part_of_unit = np.full(len(unit_sizes), UNDEALT)
    closed = np.where(shares > 0, 0, -np.inf)

    def deal(unit: int, part: int) -> None:
        span = slice(unit_labels.indptr[unit], unit_labels.indptr[unit + 1])
        dealt_labels[unit_labels.indices[span], part] += unit_labels.data[span]
        dealt_rows[part] += unit_sizes[unit]
        part_of_unit[unit] = part
        if even and dealt_rows[part] * len(shares) >= len(rows):
            closed[part] = -np.inf

    def undealt_units(label: int) -> np.ndarray:
        units = units_by_label.indices[units_by_label.indptr[label] : units_by_label.indptr[label + 1]]
        return rng.permutation(units[part_of_unit[units] < 0])

    for part in range(len(shares)) if settled is not None else ():
        units = np.unique(unit_of_row[settled == part])
        for unit in units[part_of_unit[units] < 0]:
            deal(unit, part)
    rarest_first = [label for label in np.argsort(label_counts, kind="stable") if label_counts[label]]
    for label in rarest_first:
        if not even and not dealt_labels[label, 0] and len(units := undealt_units(label)):
            deal(units[0], 0)
    for label in rarest_first:
        # Rounding each label the same way would give every rare label's rows to the same parts.
        wanted = shares * label_counts[label] + rng.uniform(-0.5, 0.5, len(shares))
        for unit in undealt_units(label):
            deal(unit, int((wanted - dealt_labels[label] + closed).argmax()))
    for unit in rng.permutation(np.flatnonzero(part_of_unit < 0)):
        deal(unit, int((shares * len(rows) - dealt_rows + closed).argmax()))

    return [np.flatnonzero(part_of_unit[unit_of_row] == part) for part in range(len(shares))]
