"""A split's scores with their truth, as a run collects and stores them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.top_logits import (
    Logits,
    Mask,
    SparseMask,
    Targets,
    TopLogits,
    as_dense,
    join_logits,
)
from slp_lightning.utils.files import atomic_path
from slp_lightning.utils.matrices import stacked

__all__ = ["Scores"]


@dataclass(frozen=True)
class Scores:
    """Float32 logits, boolean targets, and a mask that is false where a target is unknown.

    They are either three arrays of rows x labels, or `TopLogits`, a sparse matrix and a `SparseMask`. Every
    function of this package that takes the one form takes the other. `row_groups` numbers each row's group,
    for whatever resamples these rows or cuts them into folds. `unseen` counts each row's tags that the model
    cannot know, where those are misses in micro-F1 and recall. `repeats` marks the copies of training rows.
    """

    logits: Logits
    targets: Targets
    mask: Mask = None
    row_groups: np.ndarray | None = None
    unseen: np.ndarray | None = None
    repeats: np.ndarray | None = None

    @classmethod
    def of(cls, logits: Logits, targets: Targets, mask: Mask = None) -> "Scores":
        """Scores whose targets and mask are put in the form that suits the logits."""
        if isinstance(logits, TopLogits):
            sparse_mask = None if mask is None else SparseMask.of(mask, logits.shape)
            return cls(logits, sparse.csr_array(targets, dtype=bool), sparse_mask)
        return cls(logits, as_dense(targets), None if mask is None else as_dense(mask))

    @classmethod
    def of_rows(
        cls,
        logits: Logits,
        targets: sparse.csr_array,
        unknown: sparse.csr_array | None = None,
        left_out: np.ndarray | None = None,
    ) -> "Scores":
        """From the matrices that `Rows` hold. Rows marked in `left_out` count as wholly unknown."""
        known_rows = np.ones(len(logits), dtype=bool) if left_out is None else ~left_out
        if unknown is None and known_rows.all():
            return cls.of(logits, targets)
        unknown = sparse.csr_array(targets.shape, dtype=bool) if unknown is None else unknown
        return cls.of(logits, targets, SparseMask(unknown, known_rows))

    @classmethod
    def empty(cls, num_labels: int) -> "Scores":
        return cls(np.empty((0, num_labels), dtype=np.float32), np.empty((0, num_labels), dtype=bool))

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        """The rows of all parts, whose logits are of one form."""
        mask = None
        if any(part.mask is not None for part in parts):
            mask = SparseMask.join([SparseMask.of(part.mask, part.targets.shape) for part in parts])
        logits = join_logits([part.logits for part in parts])
        return cls.of(logits, stacked([part.targets for part in parts]), mask)

    @property
    def top_k(self) -> int | None:
        """How many labels each row lists; None if the scores are dense."""
        return self.logits.values.shape[1] if isinstance(self.logits, TopLogits) else None

    def cells(self) -> Cells:
        """The view on which the metrics are written."""
        return Cells(self.logits, self.targets, self.mask, self.unseen)

    def take(self, rows: np.ndarray | slice) -> "Scores":
        return replace(self, **{name: part[rows] for name, part in vars(self).items() if part is not None})

    def grouped(self, groups: Sequence[str] | None) -> "Scores":
        """With the groups of a split, whose first rows these are."""
        numbers = None if groups is None else np.unique_inverse(groups[: len(self.logits)])[1]
        return replace(self, row_groups=numbers)

    def without(self, labels: np.ndarray) -> "Scores":
        """These scores, in which the labels that are marked are unknown on every row."""
        if not labels.any():
            return self
        mask = SparseMask.of(self.mask, self.targets.shape)
        every_row = np.ones((len(self.logits), 1), dtype=bool)
        unknown = mask.unknown + sparse.csr_array(every_row) @ sparse.csr_array(labels[None])
        mask = SparseMask(unknown, mask.known_rows)
        return replace(self, mask=mask if self.top_k else mask.dense())

    def dense(self) -> "Scores":
        """As arrays of rows x labels, with a logit of -inf for an unlisted label."""
        dense = Scores.of(as_dense(self.logits), self.targets, self.mask)
        return replace(dense, row_groups=self.row_groups, unseen=self.unseen)

    def save(
        self,
        path: Path,
        ids: list[str],
        label_names: list[str],
        thresholds: np.ndarray,
        companions: np.ndarray | None = None,
    ) -> None:
        """Write an `.npz` file that can be read without this package."""
        arrays: dict[str, Any] = {"logits": self.logits, "targets": self.targets, "mask": self.mask}
        if isinstance(self.logits, TopLogits):
            arrays = {"top_logits": self.logits.values, "top_labels": self.logits.labels}
            arrays["target_pairs"] = np.transpose(self.targets.nonzero())
            if isinstance(self.mask, SparseMask):
                arrays["unknown_pairs"] = np.transpose(self.mask.unknown.nonzero())
                arrays["known_rows"] = self.mask.known_rows
        arrays |= {"ids": ids[: len(self.logits)], "row_groups": self.row_groups, "unseen": self.unseen}
        arrays |= {"label_names": label_names, "thresholds": thresholds, "companions": companions}
        with atomic_path(path) as draft, draft.open("wb") as file:
            np.savez(file, **{name: array for name, array in arrays.items() if array is not None})

    @classmethod
    def load(cls, path: Path) -> "Scores":
        with np.load(path) as stored:
            by_row = stored.get("row_groups"), stored.get("unseen")
            if "logits" in stored:
                return cls(stored["logits"], stored["targets"], stored.get("mask"), *by_row)
            logits = TopLogits(stored["top_logits"], stored["top_labels"], len(stored["thresholds"]))

            def matrix(pairs: np.ndarray) -> sparse.csr_array:
                return sparse.csr_array((np.ones(len(pairs), dtype=bool), tuple(pairs.T)), shape=logits.shape)

            is_masked = "known_rows" in stored
            mask = SparseMask(matrix(stored["unknown_pairs"]), stored["known_rows"]) if is_masked else None
            return cls(logits, matrix(stored["target_pairs"]), mask, *by_row)
