"""Metrics of each row's most probable labels: precision@k, nDCG@k and the calibration error."""

import numpy as np

from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.matrices import defined_mean, prepare, ratio_or_nan, row_blocks

KS = (1, 3, 5)
_BINS = 10


def inverse_propensities(label_counts: np.ndarray, num_rows: int) -> np.ndarray:
    """The weight of a hit on each label, by Jain, Prabhu and Varma (KDD 2016) with A = 0.55 and B = 1.5."""
    scale = max(np.log(max(num_rows, 1)) - 1, 0) * 2.5**0.55
    return 1 + scale * (np.asarray(label_counts) + 1.5) ** -0.55


def evaluate_top_labels(
    logits: np.ndarray,
    targets: np.ndarray,
    *,
    calibration: Calibration,
    label_weights: np.ndarray,
    mask: np.ndarray | None = None,
) -> dict[str, float | None]:
    """`precision_at_K`, `ndcg_at_K`, their `ps_` forms, `calibration_error` and `raw_calibration_error`.

    Labels are ranked by calibrated probability, as users see them. Values are fractions from 0 to 1, or None
    where undefined.

    Args:
        logits: Raw scores, N x C.
        targets: True labels, N x C.
        calibration: Turns the logits into probabilities.
        label_weights: Each label's inverse propensity.
        mask: N x C, true where the target is known. Other entries take no part.
    """
    logits, targets = prepare(logits, targets, mask)
    labels, probs = _top(logits, calibration)
    hits = np.take_along_axis(targets, labels, axis=1)
    best = np.concatenate(
        [-np.sort(-(targets[rows] * label_weights), axis=1)[:, : max(KS)] for rows in row_blocks(targets)]
    )
    values, num_rows = {}, len(hits) if mask is None else np.any(mask, axis=1).sum()
    for k in KS:
        found, ideal = hits[:, :k], best[:, :k]
        gains = found * label_weights[labels[:, :k]]
        discounts = 1 / np.log2(np.arange(found.shape[1]) + 2)
        per_ideal = ratio_or_nan(np.ones(len(found)), (ideal > 0) @ discounts)
        values[f"precision_at_{k}"] = ratio_or_nan(found.sum(), np.array(k * num_rows))
        values[f"ndcg_at_{k}"] = defined_mean(found @ discounts * per_ideal)
        values[f"ps_precision_at_{k}"] = ratio_or_nan(gains.sum(), ideal.sum())
        values[f"ps_ndcg_at_{k}"] = ratio_or_nan(
            np.nansum(gains @ discounts * per_ideal), np.nansum(ideal @ discounts * per_ideal)
        )
    values["calibration_error"] = _calibration_error(probs, hits)
    labels, probs = _top(logits, Calibration.identity(logits.shape[1]))
    values["raw_calibration_error"] = _calibration_error(probs, np.take_along_axis(targets, labels, axis=1))
    # A perfect ranking adds the same weights in another order, and can round to just above 1.
    return {key: None if np.isnan(value) else min(float(value), 1.0) for key, value in values.items()}


def _top(logits: np.ndarray, calibration: Calibration) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best labels, the earlier of two tied ones first, and their probabilities: NaN if unknown."""
    count, found = min(max(KS), logits.shape[1]), []
    for rows in row_blocks(logits):
        scores = np.nan_to_num(calibration.logits(logits[rows]), nan=-np.inf)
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
    labels = np.concatenate(found)
    chosen_maps = Calibration(calibration.slopes[labels], calibration.offsets[labels])
    return labels, chosen_maps.probabilities(np.take_along_axis(logits, labels, axis=1))


def _calibration_error(probs: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The gap between the mean probability and the share of hits, averaged over equal bins by their size."""
    known = ~np.isnan(probs)
    bins = np.minimum((probs[known] * _BINS).astype(np.intp), _BINS - 1)
    return ratio_or_nan(np.abs(np.bincount(bins, probs[known] - hits[known])).sum(), known.sum())
