"""One view of a split's scores, whole or as `TopLogits`, on which every metric and rule is written."""

import logging
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from slp_lightning.evaluation.matrices import Columns, defined_mean, ratio, search_segments
from slp_lightning.evaluation.top_logits import Logits, Mask, SparseMask, Targets, TopLogits, listed_labels

log = logging.getLogger(__name__)


class Cells:
    """The listed entries as a grid of N rows, each with K labels in ascending order. Dense logits list all C.

    Attributes:
        logits: N x K. Where the target is unknown it is NaN, which passes no cut and sorts last.
        hits: N x K, true where the row is known to have the label.
        labels: N x K, the label of each cell.
        truth: N x C, all known positives, listed or not.
        mask: Which targets are known.
        unseen: Each row's number of further tags, which are misses in the overall micro-F1 and recall.
    """

    def __init__(
        self, logits: Logits, targets: Targets, mask: Mask = None, unseen: np.ndarray | None = None
    ) -> None:
        self._top = logits if isinstance(logits, TopLogits) else None
        values = np.asarray(logits if self._top is None else self._top.values)
        shape = values.shape if self._top is None else self._top.shape
        if len(shape) != 2 or not all(shape):
            raise ValueError(f"logits must have at least one row and one label, but have shape {shape}.")
        for name, matrix in (("targets", targets), ("mask", mask)):
            if matrix is not None and (own := np.shape(matrix)) != shape:
                raise ValueError(f"{name} must have the logits' shape, {shape}, not {own}.")

        self.labels, self.num_labels = listed_labels(self._top or values), shape[1]
        self.mask = SparseMask.of(mask, shape)
        self.truth = self.mask.known(targets if sparse.issparse(targets) else np.asarray(targets, dtype=bool))
        self.hits = self.grid(self.truth)
        self.logits = values.astype(np.result_type(values.dtype, np.float32), copy=False)
        self.unseen = np.zeros(shape[0], int) if unseen is None else unseen * (self.known_by_row > 0)
        broken = np.isnan(self.logits)
        if mask is not None:
            known = ~self.grid(self.mask.unknown) & self.mask.known_rows[:, None]
            self.logits, broken = np.where(known, self.logits, np.nan), broken & known
        if broken.any():
            log.warning(
                f"{np.count_nonzero(broken):,} of {broken.size:,} logits are NaN, and count as mistakes. "
                "If training diverged, lower the learning rate."
            )
            self.logits = self.logits.copy()
            self.logits[broken] = np.where(self.hits[broken], -np.inf, np.inf)

    @cached_property
    def support(self) -> np.ndarray:
        """Each label's number of positives."""
        return np.bincount(self.truth.indices, minlength=self.num_labels)

    @cached_property
    def known_by_row(self) -> np.ndarray:
        return (self.num_labels - self.mask.unknown.sum(axis=1)) * self.mask.known_rows

    @cached_property
    def known_by_label(self) -> np.ndarray:
        rows = self.mask.known_rows
        return rows.sum() - self.mask.unknown[rows].sum(axis=0)

    def matrix(self, chosen: np.ndarray) -> sparse.csr_array:
        """N x C, true at the chosen cells."""
        row_ends = np.append(0, np.count_nonzero(chosen, axis=1).cumsum())
        entries = (np.ones(row_ends[-1], dtype=bool), self.labels[chosen], row_ends)
        return sparse.csr_array(entries, shape=(len(chosen), self.num_labels))

    def grid(self, matrix: sparse.csr_array) -> np.ndarray:
        """N x K, true at the cells that are true in this N x C matrix."""
        if self._top is None:
            return matrix.toarray()
        rows, labels = matrix.nonzero()
        places, listed = self._top.find(rows, labels)
        grid = np.zeros(self.labels.shape, dtype=bool)
        grid[rows[listed], places[listed]] = True
        return grid

    def predicted(self, thresholds: np.ndarray | None) -> sparse.csr_array:
        """N x C, true at the known entries whose logit is above its label's threshold; by default 0."""
        cuts = np.zeros(self.num_labels, self.logits.dtype) if thresholds is None else np.asarray(thresholds)
        if cuts.shape != (self.num_labels,) or np.isnan(cuts).any():
            raise ValueError(f"thresholds must be {self.num_labels} cuts, one for each label and none NaN.")
        return self.matrix(self.logits > self.spread(cuts))

    @cached_property
    def positives(self) -> Columns:
        """Each label's logits on the rows that have it, with -inf where it is unlisted."""
        return self.columns(self.truth)

    def columns(self, entries: sparse.csr_array) -> Columns:
        """Each label's logits at these entries of N x C."""
        rows, labels = entries.nonzero()
        return Columns.of(labels, self.logits_at(rows, labels), entries.sum(axis=0))

    @cached_property
    def negatives(self) -> Columns:
        """Each label's logits on the rows known not to have it."""
        sizes = self.known_by_label - self.support
        if self._top is not None:
            listed = ~(self.hits | np.isnan(self.logits))
            return Columns.of(self.labels[listed], self.logits[listed], sizes)
        by_label = self.logits.T.copy()
        by_label[self.truth.nonzero()[::-1]] = np.nan
        by_label.sort(axis=1)
        return Columns(by_label.ravel(), np.arange(self.num_labels) * len(self.logits), sizes, sizes)

    def spread(self, by_label: np.ndarray, rows: slice | None = None) -> np.ndarray:
        """A value for each label, laid out to broadcast over the cells of these rows; by default of all."""
        return by_label if self._top is None else by_label.take(self.labels[rows or slice(None)])

    def add_by_label(self, totals: np.ndarray, values: Any, rows: slice) -> None:
        """Add a tensor's value for each cell of these rows to its label's total."""
        if self._top is None:
            totals += values.sum(0).numpy()
        else:
            np.add.at(totals, self.labels[rows].ravel(), values.double().numpy().ravel())

    def logits_at(self, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The logit of each (row, label), with -inf where it is unlisted."""
        if self._top is None:
            return self.logits[rows, labels]
        return replace(self._top, values=self.logits).at(rows, labels)

    def unlisted_ranks(self) -> tuple[np.ndarray, np.ndarray]:
        """The row of each unlisted positive, and its rank from 0: after the listed labels, in label order."""
        if self._top is None:
            return np.empty(0, dtype=np.intp), np.empty(0, dtype=np.intp)
        rows, labels = (self.truth > self.matrix(self.hits)).nonzero()
        known = ~np.isnan(self.logits)
        unknown = (self.mask.unknown > self.matrix(~known)).sorted_indices()
        starts = unknown.indptr
        unknown_before = search_segments(unknown.indices, starts[rows], np.diff(starts)[rows], labels)
        listed_before, _ = self._top.find(rows, labels)
        return rows, known.sum(axis=1)[rows] + labels - listed_before - unknown_before


def confusion(predicted: Targets, targets: Targets) -> np.ndarray:
    """True positives, false positives and false negatives of each label, 3 x C."""
    tp = (predicted * targets).sum(axis=0)
    return np.stack([tp, predicted.sum(axis=0) - tp, targets.sum(axis=0) - tp])


def precision_recall_f1(tp: np.ndarray, fp: np.ndarray, fn: np.ndarray) -> np.ndarray:
    """The three, stacked. They are undefined with no positive, and 0 if positives exist but none is found."""
    values = [ratio(tp, tp + fp), ratio(tp, tp + fn), ratio(2 * tp, 2 * tp + fp + fn)]
    return np.where(tp + fn > 0, values, np.nan)


def micro_and_macro(
    tp: np.ndarray, fp: np.ndarray, fn: np.ndarray, unseen: np.ndarray | int = 0
) -> dict[str, np.ndarray]:
    """Averages over the labels, along the counts' first axis. `unseen` tags are misses in the micro ones."""
    precision, recall, f1 = precision_recall_f1(tp.sum(axis=0), fp.sum(axis=0), fn.sum(axis=0) + unseen)
    macro_f1 = defined_mean(precision_recall_f1(tp, fp, fn)[2])
    return {"micro_f1": f1, "macro_f1": macro_f1, "micro_precision": precision, "micro_recall": recall}
