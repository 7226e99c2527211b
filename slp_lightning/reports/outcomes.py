"""What a model made of one split, label by label."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from slp_lightning.data.formats import Rows
from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.context import NO_COMPANION, ContextErrors
from slp_lightning.evaluation.metrics import LabelMetrics, label_metrics
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.top_logits import as_dense
from slp_lightning.finished import FinishedModel
from slp_lightning.reports.figures import Labels, Table, defined

_LABEL_BLOCK = 512


@dataclass(frozen=True)
class Outcomes:
    """A split's scores, with what follows from them. `_cells` are sparse rows x labels, of known entries."""

    split: str
    model: FinishedModel
    scores: Scores
    rows: Rows

    @cached_property
    def labels(self) -> Labels:
        return Labels.of(self.model.label_names, self.model.label_counts, self.model.label_groups)

    @cached_property
    def cells(self) -> Cells:
        return Cells.of(self.scores.logits, self.scores.targets, self.scores.mask)

    @cached_property
    def metrics(self) -> LabelMetrics:
        return label_metrics(self.cells, self.model.thresholds)

    @cached_property
    def context(self) -> ContextErrors:
        companions = self.model.companions
        companions = np.full(self.cells.num_labels, NO_COMPANION) if companions is None else companions
        return ContextErrors.of(self.cells, companions, self.model.thresholds)

    @cached_property
    def wrongly_predicted_cells(self) -> sparse.csr_array:
        return self.predicted_cells > self.cells.truth

    @cached_property
    def missed_cells(self) -> sparse.csr_array:
        return self.cells.truth > self.predicted_cells

    @cached_property
    def predicted_counts(self) -> np.ndarray:
        return self.predicted_cells.sum(axis=0)

    @cached_property
    def predicted_cells(self) -> sparse.csr_array:
        return self.cells.predicted(self.model.thresholds)

    def true_labels(self, row: int) -> list[str]:
        return self.labels.named(self.cells.truth[[row]].indices)

    def predicted_labels(self, row: int) -> list[str]:
        """All that `predict` would give the row, also where its target is unknown."""
        logits = as_dense(self.scores.logits[row : row + 1])[0]
        return self.labels.named(np.flatnonzero(logits > self.model.thresholds))

    @cached_property
    def confusions(self) -> tuple[np.ndarray, np.ndarray]:
        """For each label: the one most often predicted wrongly on rows where it is missed, and how often."""
        missed = sparse.csr_array(self.missed_cells.T, dtype=np.int32)
        instead = self.wrongly_predicted_cells.astype(np.int32)
        rivals, counts = np.zeros((2, missed.shape[0]), dtype=int)
        for start in range(0, len(rivals), _LABEL_BLOCK):
            block = slice(start, min(start + _LABEL_BLOCK, len(rivals)))
            swaps = missed[block] @ instead
            rivals[block], counts[block] = swaps.argmax(axis=1), swaps.max(axis=1).toarray()
        return rivals, counts

    @cached_property
    def table(self) -> Table:
        """A row for each label, the most frequent first. The threshold is a probability."""
        labels, metrics, (rivals, swaps) = self.labels, self.metrics, self.confusions
        columns = {
            "label": labels.names,
            "group": labels.groups.tolist(),
            "train_rows": labels.counts.tolist(),
            "support": metrics.support.tolist(),
            "predicted": self.predicted_counts.tolist(),
            "threshold": defined(self.model.probabilities(self.model.thresholds)),
            **{name: defined(getattr(metrics, name)) for name in ("precision", "recall", "f1", "ap")},
            "confused_with": [
                labels.names[at] if count else None for at, count in zip(rivals, swaps, strict=True)
            ],
            "confused_rows": swaps.tolist(),
        }
        if unproven := set(self.model.unproven_labels):
            columns["unproven"] = [int(name in unproven) for name in labels.names]
        return list(columns), [
            [column[label] for column in columns.values()] for label in labels.by_frequency
        ]

    # The first release's arrays of rows x labels. Reports avoid them, as many labels make them too large.

    @cached_property
    def known(self) -> np.ndarray:
        mask = self.scores.mask
        return np.broadcast_to(True, self.scores.logits.shape) if mask is None else as_dense(mask)

    @cached_property
    def probs(self) -> np.ndarray:
        logits = as_dense(self.scores.logits)
        return self.model.probabilities(logits).astype(logits.dtype, copy=False)

    @cached_property
    def predicted(self) -> np.ndarray:
        return as_dense(self.scores.logits) > self.model.thresholds

    @cached_property
    def wrongly_predicted(self) -> np.ndarray:
        return self.wrongly_predicted_cells.toarray()

    @cached_property
    def missed(self) -> np.ndarray:
        return self.missed_cells.toarray()
