"""How LIFT fits a label: k-means on each side, a linear SVM on the distances, and Platt's calibration."""

import logging
import math
import warnings
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import euclidean_distances
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC, LinearSVC

logger = logging.getLogger(__name__)

CALIBRATION_FOLDS = 5
CERTAIN = 30.0  # the size of the logit of a label that is always, or never, true
MAX_KERNEL_ROWS = 8000  # the kernel matrix then takes 512 MB


class FittedLabel(NamedTuple):
    """A label's logit is `weight` times the distances to `centres`, plus `bias`."""

    centres: np.ndarray
    weight: np.ndarray
    bias: float


def fit_labels(
    features: np.ndarray, targets: np.ndarray, mask: np.ndarray | None, ratio: float, cost: float, seed: int
) -> list[FittedLabel]:
    """Fit each label on the rows where it is known."""
    seen: dict[bytes, int] = {}
    row_ids = np.array([seen.setdefault(row.tobytes(), len(seen)) for row in features])
    fitted = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        for label in range(targets.shape[1]):
            known = slice(None) if mask is None else mask[:, label]
            fitted.append(
                _fit_label(features[known], row_ids[known], targets[known, label], ratio, cost, seed)
            )
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        logger.warning("While fitting LIFT: %s", message)
    return fitted


def _fit_label(
    features: np.ndarray, row_ids: np.ndarray, positive: np.ndarray, ratio: float, cost: float, seed: int
) -> FittedLabel:
    minority = min(positive.sum(), (~positive).sum())
    if minority == 0:
        return FittedLabel(features[:0], np.zeros(0), CERTAIN if positive.any() else -CERTAIN)

    num_clusters = math.ceil(round(ratio * minority, 9))  # 0.14 * 50 is a little over 7 in floating point
    sides = []
    for side in positive, ~positive:
        k_means = KMeans(min(num_clusters, len(np.unique(row_ids[side]))), n_init=1, random_state=seed)
        sides.append(k_means.fit(features[side]).cluster_centers_)
    centres = np.concatenate(sides)
    distances = euclidean_distances(features, centres)

    weight, bias = linear_svm(distances, positive, cost, seed)
    decisions = distances @ weight + bias
    if minority >= CALIBRATION_FOLDS:
        folds = StratifiedKFold(CALIBRATION_FOLDS, shuffle=True, random_state=seed)
        for train, held_out in folds.split(distances, positive):
            fold_weight, fold_bias = linear_svm(distances[train], positive[train], cost, seed)
            decisions[held_out] = distances[held_out] @ fold_weight + fold_bias
    slope, offset = platt_sigmoid(decisions, positive)
    return FittedLabel(centres, slope * weight, slope * bias + offset)


def linear_svm(
    features: np.ndarray, positive: np.ndarray, cost: float, seed: int
) -> tuple[np.ndarray, float]:
    """The weights and the intercept of a soft-margin SVM with the hinge loss."""
    # Centring moves only the intercept, and spares the solvers the large part that all distances share.
    mean = features.mean(axis=0)
    centred = features - mean
    if len(features) <= MAX_KERNEL_ROWS:
        # One matrix product gives the kernel many times faster than LIBSVM's own loop would.
        svm = SVC(C=cost, kernel="precomputed").fit(centred @ centred.T, positive)
        weight = svm.dual_coef_[0] @ centred[svm.support_]
    else:
        # LIBLINEAR penalises the intercept too, but by a hundredth as much at this scaling.
        svm = LinearSVC(
            C=cost, loss="hinge", intercept_scaling=10, tol=0.1, max_iter=20_000, random_state=seed
        )
        weight = svm.fit(centred, positive).coef_[0]
    return weight, float(svm.intercept_[0] - mean @ weight)


def platt_sigmoid(decisions: np.ndarray, positive: np.ndarray) -> tuple[float, float]:
    """The slope and offset that turn decision values into log-odds, fitted to Platt's smoothed targets."""
    num_positives, num_negatives = positive.sum(), (~positive).sum()
    smoothed = np.where(positive, (num_positives + 1) / (num_positives + 2), 1 / (num_negatives + 2))
    design = np.column_stack([decisions, np.ones_like(decisions)])

    def cross_entropy(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ line
        return (np.logaddexp(0, logits) - smoothed * logits).sum(), (expit(logits) - smoothed) @ design

    start = [0.0, math.log((num_positives + 1) / (num_negatives + 1))]
    slope, offset = minimize(cross_entropy, start, jac=True, method="L-BFGS-B").x
    return float(slope), float(offset)
