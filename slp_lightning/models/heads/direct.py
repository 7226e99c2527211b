"""Heads that are fitted in one go, each on features of a label's own. See docs/dela.md.

LIFT: label-specific features from clustering (Zhang and Wu, TPAMI 2015).

For each label, on the rows where it is known:

1. Run k-means on the positives and on the negatives. Each side gets ceil(ratio x the smaller side's rows)
   clusters, or as many as it has distinct rows. Without --keep_rows, a cluster of under three is dropped.
2. Describe a row by its Euclidean distances from those centres.
3. Fit a linear SVM with the hinge loss. Above 8,000 rows LIBLINEAR stands in for LIBSVM: it solves less
   exactly, and puts a slight penalty on the intercept.
4. Fit Platt's sigmoid to five-fold cross-validated decision values, or to in-sample ones if either side has
   fewer than five rows.

The logit is the calibrated log-odds. A label that is constant in training gets -30 or 30.

LLSF: sparse label-specific features (Huang, Li, Huang and Wu, ICDM 2015).

With the rows of X scaled to unit length, and R_kl one minus the cosine between label columns k and l:

    minimise over W:  0.5 |X W - Y|^2 + (alpha / 2) trace(R W' W) + beta sum |W_jk|

Accelerated proximal gradient starts from the ridge solution. Unknown targets drop out of the squared error,
and count as 0 in R and in the starting point. R is indefinite, so a large alpha leaves no minimum. The
default, 2^-4, is from the authors' grid of 2^-10 to 2^10.
"""

import logging
import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor, nn
from torch.nn import functional as F

from slp_lightning.models.heads.base import DirectHead
from slp_lightning.models.heads.layers import full_precision, map_rows
from slp_lightning.preprocessing.privacy import is_shared
from slp_lightning.utils.settings import bounded

log = logging.getLogger(__name__)

CALIBRATION_FOLDS = 5
CERTAIN = 30.0  # the size of the logit of a label that is always, or never, true
MAX_KERNEL_ROWS = 8000  # the kernel matrix then takes 512 MB


@dataclass(eq=False, repr=False)
class LIFT(DirectHead):
    """For each label, a calibrated linear SVM on the distances to clusters of its positives and negatives.

    Args:
        ratio: The number of clusters on each side, as a share of the rows on the smaller side.
        cost: The SVM's C, the cost of a margin violation.

    Attributes:
        origin: The training rows' mean. Distances are measured around it, where float32 is most exact.
        centres: The centres of all labels, one after another, less `origin`.
        owners: The label of each centre.
        weight: What a unit of distance from each centre adds to its label's logit, calibration included.
    """

    ratio: float = bounded(0.1, above=0, at_most=1)
    cost: float = bounded(1.0, above=0)

    def build(self, in_features: int, num_labels: int) -> None:
        self.origin = nn.Buffer(torch.zeros(in_features))
        self.centres = nn.Buffer(torch.zeros(0, in_features))
        self.owners = nn.Buffer(torch.zeros(0, dtype=torch.long))
        self.weight = nn.Buffer(torch.zeros(0))
        self.bias = nn.Buffer(torch.zeros(num_labels))

    def fit(self, features: np.ndarray, targets: np.ndarray, mask: np.ndarray | None) -> None:
        origin = features.mean(axis=0, dtype=np.float64)
        seed = int(torch.randint(2**31, ()))
        features, row_ids = features - origin, np.unique(features, axis=0, return_inverse=True)[1].ravel()
        fitted = []
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            for label, positive in enumerate(targets.T):
                known = slice(None) if mask is None else mask[:, label]
                centres = self._centres(features[known], row_ids[known], positive[known], seed)
                fitted.append((centres, *self._fit_svm(features[known], centres, positive[known], seed)))
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            log.warning("While fitting LIFT: %s", message)
        all_centres, weights, biases = zip(*fitted, strict=True)
        state = {
            "origin": origin,
            "centres": np.concatenate(all_centres),
            "owners": np.repeat(np.arange(len(fitted)), list(map(len, all_centres))),
            "weight": np.concatenate(weights),
            "bias": np.array(biases),
        }
        self.load_state_dict({name: torch.from_numpy(values) for name, values in state.items()})

    def _centres(
        self, features: np.ndarray, row_ids: np.ndarray, positive: np.ndarray, seed: int
    ) -> np.ndarray:
        """Those of a label's positives, and then of its negatives. Equal rows have the same id."""
        from sklearn.cluster import KMeans  # Late, as scikit-learn takes a second.

        minority = min(positive.sum(), (~positive).sum())
        count = math.ceil(round(self.ratio * minority, 9))  # 0.14 * 50 is a little over 7 in floating point
        centres = [features[:0]]
        for side in (positive, ~positive) if minority else ():
            distinct = np.unique(row_ids[side], return_index=True)[1]
            k_means = KMeans(min(count, len(distinct)), n_init=1, random_state=seed).fit(features[side])
            sizes = np.bincount(k_means.labels_[distinct], minlength=k_means.n_clusters)
            centres.append(k_means.cluster_centers_[is_shared(sizes)])
        return np.concatenate(centres)

    def _fit_svm(
        self, features: np.ndarray, centres: np.ndarray, positive: np.ndarray, seed: int
    ) -> tuple[np.ndarray, float]:
        """The weights and the bias that turn the distances from a label's centres into its log-odds."""
        from sklearn.calibration import CalibratedClassifierCV
        from sklearn.metrics import euclidean_distances
        from sklearn.model_selection import StratifiedKFold
        from sklearn.svm import SVC, LinearSVC

        if not len(centres):
            return np.zeros(0), logit(positive.sum() / max(len(positive), 1)).clip(-CERTAIN, CERTAIN)
        # Centring moves only the intercept, and spares the solvers the large part that all distances share.
        distances = euclidean_distances(features, centres)
        distances -= (mean := distances.mean(axis=0))
        if is_exact := len(features) <= MAX_KERNEL_ROWS:
            # One matrix product gives the kernel many times faster than LIBSVM's own loop would.
            svm, inputs = SVC(C=self.cost, kernel="precomputed"), distances @ distances.T
        else:
            # LIBLINEAR penalises the intercept too, but by a hundredth as much at this scaling.
            options = {"intercept_scaling": 10, "tol": 0.1, "max_iter": 20_000, "random_state": seed}
            svm, inputs = LinearSVC(C=self.cost, loss="hinge", **options), distances
        folds = StratifiedKFold(CALIBRATION_FOLDS, shuffle=True, random_state=seed)
        if min(positive.sum(), (~positive).sum()) < CALIBRATION_FOLDS:
            folds = [(np.arange(len(positive)),) * 2]
        calibrated = CalibratedClassifierCV(svm, cv=folds, ensemble=False).fit(inputs, positive)
        (model,) = calibrated.calibrated_classifiers_
        svm, (sigmoid,) = model.estimator, model.calibrators
        weight = svm.dual_coef_[0] @ distances[svm.support_] if is_exact else svm.coef_[0]
        return -sigmoid.a_ * weight, -sigmoid.a_ * (svm.intercept_[0] - mean @ weight) - sigmoid.b_

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            rows = full_precision(features) - self.origin
            return map_rows(self._logits, rows, floats_per_row=len(self.centres), min_rows=256)

    def _logits(self, rows: Tensor) -> Tensor:
        centres = self.centres.to(rows.dtype)
        squares = rows.square().sum(1, keepdim=True) - 2 * rows @ centres.T + centres.square().sum(1)
        terms = squares.clamp(min=0).sqrt() * self.weight
        totals = terms.new_zeros(rows.shape[0], len(self.bias))
        return totals.scatter_add(1, self.owners.expand_as(terms), terms) + self.bias

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Only fitting tells how many centres there are, so make room for those that arrive.
        for name in "centres", "owners", "weight":
            if prefix + name in state_dict:
                empty = getattr(self, name)
                setattr(self, name, empty.new_zeros(len(state_dict[prefix + name]), *empty.shape[1:]))
        super()._load_from_state_dict(state_dict, prefix, *args)


@dataclass(eq=False, repr=False)
class LLSF(DirectHead):
    """Sparse least squares on rows of unit length, where unrelated labels are kept from sharing features.

    A label's features are the nonzero entries in its column of `weight`. The method's scores are not
    probabilities: the logit is 4 (score - 0.5), so that its sigmoid follows the score around the threshold.

    Args:
        alpha: The weight of the penalty on features that unrelated labels share. Too large a value leaves
            the objective without a minimum.
        beta: The weight of the L1 penalty.
        gamma: The ridge penalty of the starting point.
        max_iterations: The most steps of accelerated proximal gradient.
        tolerance: Stop once the monitored objective changes by no more than this.
    """

    alpha: float = bounded(0.0625, at_least=0)
    beta: float = bounded(0.5, at_least=0)
    gamma: float = bounded(0.01, above=0)
    max_iterations: int = bounded(50, at_least=1)
    tolerance: float = bounded(1e-4, at_least=0)

    def build(self, in_features: int, num_labels: int) -> None:
        self.weight = nn.Buffer(torch.zeros(in_features, num_labels))

    def fit(self, features: np.ndarray, targets: np.ndarray, mask: np.ndarray | None) -> None:
        rows = features.astype(np.float64)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
        known = np.ones_like(targets) if mask is None else mask
        self.weight.copy_(torch.from_numpy(self._solve(rows, (targets & known).astype(np.float64), known)))

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            rows = F.normalize(full_precision(features), dim=1)
            return 4 * (rows @ self.weight.to(rows.dtype) - 0.5)

    def _solve(self, rows: np.ndarray, targets: np.ndarray, known: np.ndarray) -> np.ndarray:
        from sklearn.linear_model import ridge_regression  # Late, as scikit-learn takes a second.

        directions = targets + np.finfo(np.float64).eps  # gives a label with no positives a direction
        directions /= np.linalg.norm(directions, axis=0)
        coupling = self.alpha * (1 - directions.T @ directions)
        weight = ridge_regression(rows, targets, self.gamma).T.reshape(-1, targets.shape[1])
        norms = np.linalg.norm(rows, 2) ** 2, np.linalg.norm(coupling, 2)
        lipschitz = max(math.sqrt(2) * math.hypot(*norms), 1e-12)

        previous, pace, previous_pace, previous_value = weight, 1.0, 1.0, math.inf
        for _ in range(self.max_iterations):
            ahead = weight + (previous_pace - 1) / pace * (weight - previous)
            gradient = rows.T @ (known * (rows @ ahead - targets)) + ahead @ coupling
            stepped = ahead - gradient / lipschitz
            shrunk = np.sign(stepped) * (np.abs(stepped) - self.beta / lipschitz).clip(min=0)
            previous, weight = weight, shrunk
            previous_pace, pace = pace, (1 + math.sqrt(1 + 4 * pace**2)) / 2

            error = np.square(known * (rows @ weight - targets)).sum()
            value = error + (weight @ coupling * weight).sum() + self.beta * np.count_nonzero(weight)
            if value < 0:
                log.warning(
                    "LLSF stopped early because its objective fell below 0, a sign that it has no minimum "
                    "with alpha = %g. Lower alpha.",
                    self.alpha,
                )
            if value <= 0 or abs(value - previous_value) <= self.tolerance:
                break
            previous_value = value
        return weight
