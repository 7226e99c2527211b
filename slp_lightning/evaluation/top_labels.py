"""Metrics of each row's most probable labels: precision@k, recall@k, nDCG@k and the calibration error."""

import numpy as np
from scipy import sparse

from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.matrices import defined_mean, ratio_or_nan, row_blocks
from slp_lightning.evaluation.top_logits import Logits, Mask, Targets

KS = (1, 3, 5)
_BINS = 10
_DISCOUNTS = 1 / np.log2(np.arange(max(KS)) + 2)


def inverse_propensities(label_counts: np.ndarray, num_rows: int) -> np.ndarray:
    """The weight of a hit on each label, by Jain, Prabhu and Varma (KDD 2016) with A = 0.55 and B = 1.5."""
    scale = max(np.log(max(num_rows, 1)) - 1, 0) * 2.5**0.55
    return 1 + scale * (np.asarray(label_counts) + 1.5) ** -0.55


def evaluate_top_labels(
    logits: Logits,
    targets: Targets,
    *,
    calibration: Calibration,
    label_weights: np.ndarray,
    mask: Mask = None,
    unseen: sparse.csr_array | None = None,
) -> dict[str, float | None]:
    """`precision_at_K`, `ndcg_at_K`, their `ps_` forms, `recall_at_K` and the two calibration errors.

    Labels are ranked by calibrated probability, as users see them. Values are fractions from 0 to 1, or None
    where undefined.

    Args:
        logits: Raw scores, N x C.
        targets: True labels, N x C.
        calibration: Turns the logits into probabilities.
        label_weights: Each label's inverse propensity.
        mask: N x C, true where the target is known. Other entries take no part.
        unseen: N x U, the rows' tags that are none of the C labels. With it, precision, recall and nDCG that
            count them as misses are added under `with_unseen/`.
    """
    cells = Cells.of(logits, targets, mask)
    labels, probs, hits = _top(cells, calibration)
    counted, num_true = cells.known_by_row > 0, cells.truth.sum(axis=1)
    values = _at_each_k(hits[counted], num_true[counted])
    if unseen is not None:
        with_unseen = _at_each_k(hits[counted], (num_true + unseen.sum(axis=1))[counted])
        values |= {f"with_unseen/{key}": value for key, value in with_unseen.items()}
    best = _heaviest(cells.truth, label_weights, hits.shape[1])
    for k in KS:
        gains, ideal = hits[:, :k] * label_weights[labels[:, :k]], best[:, :k]
        discounts = _DISCOUNTS[: gains.shape[1]]
        per_ideal = ratio_or_nan(np.ones(len(gains)), (ideal > 0) @ discounts)
        values[f"ps_precision_at_{k}"] = ratio_or_nan(gains.sum(), ideal.sum())
        values[f"ps_ndcg_at_{k}"] = ratio_or_nan(
            np.nansum(gains @ discounts * per_ideal), np.nansum(ideal @ discounts * per_ideal)
        )
    values["calibration_error"] = _calibration_error(probs, hits)
    values["raw_calibration_error"] = _calibration_error(
        *_top(cells, Calibration.identity(cells.num_labels))[1:]
    )
    # A perfect ranking adds the same weights in another order, and can round to just above 1.
    return {key: None if np.isnan(value) else min(float(value), 1.0) for key, value in values.items()}


def headline_by_row(cells: Cells, calibration: Calibration) -> dict[str, np.ndarray]:
    """Each counted row's precision@1, recall@5 and nDCG@5, NaN where undefined."""
    counted = cells.known_by_row > 0
    by_row = _by_row(_top(cells, calibration)[2][counted], cells.truth.sum(axis=1)[counted])
    return {key: by_row[key] for key in ("precision_at_1", "recall_at_5", "ndcg_at_5")}


def _at_each_k(hits: np.ndarray, num_true: np.ndarray) -> dict[str, np.ndarray]:
    return {key: defined_mean(rows) for key, rows in _by_row(hits, num_true).items()}


def _by_row(hits: np.ndarray, num_true: np.ndarray) -> dict[str, np.ndarray]:
    """From each row's hits in rank order, and its number of true labels."""
    values, best_gains = {}, np.append(0, _DISCOUNTS.cumsum())
    for k in KS:
        found = hits[:, :k]
        gains = found @ _DISCOUNTS[: found.shape[1]]
        values[f"precision_at_{k}"] = found.sum(axis=1) / k
        values[f"recall_at_{k}"] = ratio_or_nan(found.sum(axis=1), num_true)
        values[f"ndcg_at_{k}"] = ratio_or_nan(gains, best_gains[np.minimum(num_true, k)])
    return values


def _heaviest(truth: sparse.csr_array, label_weights: np.ndarray, count: int) -> np.ndarray:
    """The weights of each row's `count` heaviest true labels, descending and filled up with 0."""
    rows, labels = truth.nonzero()
    weights = label_weights[labels]
    weights, places = weights[np.lexsort((-weights, rows))], np.arange(len(rows)) - truth.indptr[rows]
    best, kept = np.zeros((truth.shape[0], count)), places < count
    best[rows[kept], places[kept]] = weights[kept]
    return best


def _top(cells: Cells, calibration: Calibration) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's best labels, their probabilities (NaN if unknown) and hits. Ties go to the earlier label."""
    count, found = min(max(KS), cells.logits.shape[1]), []
    for rows in row_blocks(cells.logits):
        scores = np.nan_to_num(calibration.for_cells(cells, rows).logits(cells.logits[rows]), nan=-np.inf)
        best = np.empty((len(scores), count), dtype=np.intp)
        unused = np.ones(scores.shape, dtype=bool)
        for rank in range(count):
            # An unknown entry is taken only when nothing else is left, and then only once.
            chosen = scores.argmax(axis=1)
            spent = ~unused[np.arange(len(scores)), chosen]
            chosen[spent] = unused[spent].argmax(axis=1)
            best[:, rank] = chosen
            scores[np.arange(len(scores)), chosen], unused[np.arange(len(scores)), chosen] = -np.inf, False
        found.append(best)
    places = np.concatenate(found)
    labels, logits, hits = (
        np.take_along_axis(grid, places, 1) for grid in (cells.labels, cells.logits, cells.hits)
    )
    return labels, calibration.take(labels).probabilities(logits), hits


def _calibration_error(probs: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The gap between the mean probability and the share of hits, averaged over equal bins by their size."""
    known = ~np.isnan(probs)
    bins = np.minimum((probs[known] * _BINS).astype(np.intp), _BINS - 1)
    return ratio_or_nan(np.abs(np.bincount(bins, probs[known] - hits[known])).sum(), known.sum())
