"""What a model made of one split, label by label."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from slp_lightning.data.formats import Rows
from slp_lightning.evaluation.matrices import row_blocks
from slp_lightning.evaluation.metrics import LabelMetrics, per_label
from slp_lightning.evaluation.scores import Scores
from slp_lightning.finished import FinishedModel
from slp_lightning.reports.figures import Labels, Table, defined

_LABEL_BLOCK = 512


@dataclass(frozen=True)
class Outcomes:
    """A split's scores, with what follows from them. Matrices are rows x labels; each is computed once."""

    split: str
    model: FinishedModel
    scores: Scores
    rows: Rows

    @cached_property
    def labels(self) -> Labels:
        return Labels.of(self.model.label_names, self.model.label_counts, self.model.label_groups)

    @cached_property
    def metrics(self) -> LabelMetrics:
        scores = self.scores
        return per_label(scores.logits, scores.targets, thresholds=self.model.thresholds, mask=scores.mask)

    @cached_property
    def known(self) -> np.ndarray:
        return (
            np.broadcast_to(True, self.scores.logits.shape) if self.scores.mask is None else self.scores.mask
        )

    @cached_property
    def probs(self) -> np.ndarray:
        probs = np.empty_like(self.scores.logits)
        for block in row_blocks(probs):
            probs[block] = self.model.probabilities(self.scores.logits[block])
        return probs

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.scores.logits > self.model.thresholds

    @cached_property
    def wrongly_predicted(self) -> np.ndarray:
        return self.predicted & ~self.scores.targets & self.known

    @cached_property
    def missed(self) -> np.ndarray:
        return self.scores.targets & ~self.predicted & self.known

    @cached_property
    def predicted_counts(self) -> np.ndarray:
        return (self.predicted & self.known).sum(axis=0)

    @cached_property
    def confusions(self) -> tuple[np.ndarray, np.ndarray]:
        """For each label: the one most often predicted wrongly on rows where it is missed, and how often."""
        missed = sparse.csr_array(self.missed.T).astype(np.int32)
        instead = sparse.csr_array(self.wrongly_predicted).astype(np.int32)
        rivals, counts = np.zeros((2, missed.shape[0]), dtype=int)
        for start in range(0, len(rivals), _LABEL_BLOCK):
            block = slice(start, min(start + _LABEL_BLOCK, len(rivals)))
            swaps = (missed[block] @ instead).toarray()
            rivals[block], counts[block] = swaps.argmax(axis=1), swaps.max(axis=1)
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
        return list(columns), [
            [column[label] for column in columns.values()] for label in labels.by_frequency
        ]
