"""The checks and conventions that every function of score and target matrices starts from."""

import logging

import numpy as np

logger = logging.getLogger(__name__)


def prepare(
    logits: np.ndarray, targets: np.ndarray, mask: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Check three N x C matrices and fold the mask into the other two, leaving the inputs unchanged.

    In the result, an unknown entry has a false target and a NaN logit, which passes no cut and sorts last.
    A NaN from the model becomes the most wrong score there is, so a diverged model never looks good.

    >>> logits, targets = prepare(np.array([[1.0, 2.0]]), np.array([[1, 1]]), np.array([[True, False]]))
    >>> logits.tolist(), targets.tolist()
    ([[1.0, nan]], [[True, False]])
    """
    logits, targets = np.asarray(logits), np.asarray(targets, dtype=bool)
    if logits.ndim != 2 or not logits.size:
        raise ValueError(f"logits must have at least one row and one label, but have shape {logits.shape}.")
    for name, matrix in (("targets", targets), ("mask", mask)):
        if matrix is not None and np.shape(matrix) != logits.shape:
            raise ValueError(f"{name} must have the logits' shape, {logits.shape}, not {np.shape(matrix)}.")
    logits = logits.astype(np.result_type(logits.dtype, np.float32), copy=False)

    broken = np.isnan(logits)
    if mask is not None:
        known = np.asarray(mask, dtype=bool)
        logits, targets, broken = np.where(known, logits, np.nan), targets & known, broken & known
    if broken.any():
        logger.warning(
            f"{np.count_nonzero(broken):,} of {logits.size:,} logits are NaN, and count as mistakes. "
            "If training diverged, lower the learning rate."
        )
        logits = logits.copy()
        logits[broken] = np.where(targets[broken], -np.inf, np.inf)
    return logits, targets


def decide(logits: np.ndarray, thresholds: np.ndarray | None) -> np.ndarray:
    """Which labels are predicted: those whose logit is above their cut, or above 0 with no cuts."""
    if thresholds is None:
        return logits > 0
    cuts = np.asarray(thresholds)
    if cuts.shape != logits.shape[1:] or np.isnan(cuts).any():
        raise ValueError(f"thresholds must be {logits.shape[1]} cuts, one for each label and none NaN.")
    return logits > cuts


def sorted_known(logits: np.ndarray) -> np.ndarray:
    """The known entries of prepared logits, flattened, in ascending order."""
    ascending = np.sort(logits, axis=None)
    return ascending[: np.searchsorted(ascending, ascending.dtype.type(np.nan))]


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide counts, with 0 / 0 as 0."""
    return numerator / np.maximum(denominator, 1)


def mean_or_none(values: np.ndarray) -> float | None:
    """The mean of the values that are not NaN; None if there are none."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None
