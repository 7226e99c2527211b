"""The characteristics of SLP's cells, measured exactly and for any model."""

import numpy as np
from scipy import sparse

from slp_lightning.data.formats import Rows
from slp_lightning.evaluation.matrices import defined_mean, ratio_or_nan

_TASK_BLOCK = 256


def cell_variances(logits: np.ndarray, rows: Rows, tasks: np.ndarray) -> np.ndarray:
    """Tasks x labels: the variance of a task's logit over each cell's rows, or NaN with under two rows.

    Under its own label a task has its positives, and under another the rows that have that one and lack it.
    """
    positive = rows.targets[:, tasks].toarray()
    negative = ~positive if rows.unknown is None else ~positive & ~rows.unknown[:, tasks].toarray()
    values, by_label = logits[:, tasks].astype(np.float64), sparse.csr_array(rows.targets.T, dtype=np.float64)
    moments = []
    for power in range(3):
        sums = (by_label @ (negative * values**power)).T
        sums[np.arange(len(tasks)), tasks] = (positive * values**power).sum(axis=0)
        moments.append(sums)
    sizes, sums, squares = moments
    sizes[sizes < 2] = 0
    return (ratio_or_nan(squares, sizes) - ratio_or_nan(sums, sizes) ** 2).clip(min=0)


def label_variances(logits: np.ndarray, rows: Rows) -> dict[str, np.ndarray]:
    """For each label, the variance of its positives, and the mean variance of its negative subclasses."""
    positives, negatives = np.empty((2, len(rows.label_names)))
    for tasks in np.split(np.arange(len(positives)), range(_TASK_BLOCK, len(positives), _TASK_BLOCK)):
        variances, own = cell_variances(logits, rows, tasks), (np.arange(len(tasks)), tasks)
        positives[tasks] = variances[own]
        variances[own] = np.nan
        negatives[tasks] = defined_mean(variances.T)
    return {"positive_variance": positives, "negative_variance": negatives}


def strongest_cooccurrence(rows: Rows) -> np.ndarray:
    """For each label, the highest share of another label's rows that have it too."""
    targets = rows.targets.astype(np.float64)
    together = targets.T @ targets
    others = together - sparse.diags_array(together.diagonal())
    return (others @ sparse.diags_array(1 / np.maximum(rows.label_counts, 1))).max(axis=1).toarray().ravel()
