"""The metrics of many runs on the same resamples of the test rows.

A resample is a weight for each row: how often it was drawn. So each label is sorted once, and the sums of all
resamples are one sparse product.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from slp_lightning.errors import InputError
from slp_lightning.evaluation.decisions import decide, jaccard_by_row, micro_and_macro
from slp_lightning.evaluation.matrices import defined_mean, label_scopes, prepare, ratio, ratio_or_nan
from slp_lightning.evaluation.ranking import rank_by_row


class RowBootstrap:
    """Resamples of one test set, drawn with replacement and shared by every run that is scored on it.

    Args:
        targets: True labels, N x C.
        groups: The positions of the labels in each named group.
        mask: N x C, true where the target is known.
        resamples: How many to draw. No p-value can be below 2 / (resamples + 1).
        seed: Decides the draws.

    Attributes:
        weights: How often each row occurs, N x (1 + resamples). The first column is the test set itself.
    """

    def __init__(
        self,
        targets: np.ndarray,
        *,
        groups: Mapping[str, Sequence[int]] | None = None,
        mask: np.ndarray | None = None,
        resamples: int = 1000,
        seed: int = 0,
    ) -> None:
        if resamples < 1:
            raise InputError(f"The bootstrap needs at least 1 resample, not {resamples}.")
        zeros, self._targets = prepare(np.zeros(np.shape(targets), dtype=np.float32), targets, mask)
        self._mask, self._scopes = mask, label_scopes(groups)

        num_rows, generator = len(zeros), np.random.default_rng(seed)
        # Float32 halves the time, and its sums of counts are exact up to 16 million rows.
        self.weights = np.ones((num_rows, 1 + resamples), dtype=np.float32)
        for column in self.weights.T[1:]:
            column[:] = np.bincount(generator.integers(num_rows, size=num_rows), minlength=num_rows)
        self._num_positive = self._count(self._targets)
        self._num_known = num_rows - self._count(np.isnan(zeros))

    def evaluate(self, logits: np.ndarray, thresholds: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """What `metrics.evaluate` gives for one run, on the test set and then on each resample.

        Returns:
            For each of its keys, 1 + resamples values, NaN where undefined.
        """
        logits, targets = prepare(logits, self._targets, self._mask)
        ap, auc = np.stack([self._rank_label(logits, label) for label in range(logits.shape[1])], axis=1)

        values = self._decision_metrics(logits, thresholds)
        values |= {f"{scope}map": defined_mean(ap[labels]) for scope, labels in self._scopes.items()}
        values["macro_auc"] = defined_mean(auc)
        by_row = rank_by_row(logits, targets)
        values |= zip(by_row._fields, self._row_means(by_row).clip(min=0), strict=True)
        if thresholds is not None:
            values |= {f"at_half/{key}": value for key, value in self._decision_metrics(logits, None).items()}
        return values

    def _decision_metrics(self, logits: np.ndarray, thresholds: np.ndarray | None) -> dict[str, np.ndarray]:
        predicted, targets = decide(logits, thresholds), self._targets
        fp, fn = self._count(predicted & ~targets), self._count(targets & ~predicted)
        tp = self._num_positive - fn
        by_row = [
            jaccard_by_row(predicted[:, labels], targets[:, labels]) for labels in self._scopes.values()
        ]
        values: dict[str, np.ndarray] = {}
        for (scope, labels), jaccard in zip(self._scopes.items(), self._row_means(by_row), strict=True):
            scoped = micro_and_macro(tp[labels], fp[labels], fn[labels])
            scoped["jaccard"] = np.where(np.isnan(scoped["micro_f1"]), np.nan, jaccard)
            values |= {scope + name: value for name, value in scoped.items()}
        values["hamming_loss"] = ratio_or_nan((fp + fn).sum(axis=0), self._num_known.sum(axis=0))
        return values

    def _rank_label(self, logits: np.ndarray, label: int) -> np.ndarray:
        """One label's average precision and AUC, 2 x (1 + resamples)."""
        scores, is_positive = logits[:, label], self._targets[:, label]
        # A level is the score of a positive, highest first. Rows below the last, or unknown, drop out.
        levels = np.unique(-scores[is_positive])
        level, on_a_level = np.searchsorted(levels, -scores), np.isin(-scores, levels)

        def count_by_level(chosen: np.ndarray) -> np.ndarray:
            rows = np.flatnonzero(chosen & (level < len(levels)))
            members = (np.ones(len(rows), dtype=np.float32), (level[rows], rows))
            return sparse.csr_array(members, shape=(len(levels), len(scores))) @ self.weights

        positives = count_by_level(is_positive).astype(np.float64)
        tp, fp = _running_total(positives), _running_total(count_by_level(~is_positive))
        ties = on_a_level & ~is_positive
        outranked_by = fp - count_by_level(ties) / 2 if ties.any() else fp

        num_positive = self._num_positive[label]
        pairs = num_positive * (self._num_known[label] - num_positive)
        ap = ratio_or_nan((positives * ratio(tp, tp + fp)).sum(axis=0), num_positive)
        return np.stack([ap, 1 - ratio_or_nan((positives * outranked_by).sum(axis=0), pairs)])

    def _count(self, chosen: np.ndarray) -> np.ndarray:
        """The chosen entries of each label, C x (1 + resamples)."""
        return (sparse.csr_array(chosen.T, dtype=np.float32) @ self.weights).astype(np.float64)

    def _row_means(self, metrics: Sequence[np.ndarray]) -> np.ndarray:
        """Each metric's mean over the rows on which it is defined, len(metrics) x (1 + resamples)."""
        values = np.stack(metrics)
        totals, counts = np.split(
            np.concatenate([np.nan_to_num(values), ~np.isnan(values)]) @ self.weights, 2
        )
        return ratio_or_nan(totals, counts)


def _running_total(counts: np.ndarray) -> np.ndarray:
    # `cumsum` down the rows walks one column at a time, and is several times slower than this.
    totals = counts.copy()
    for previous, row in pairwise(totals):
        row += previous
    return totals
