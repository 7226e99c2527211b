"""The training set's labels, as the parts of a loss see them."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from slp_lightning.errors import InputError
from slp_lightning.progress import progress

LabelMatrix: TypeAlias = Tensor | np.ndarray | sparse.sparray | sparse.spmatrix | Sequence[Sequence[float]]

_BLOCK_ENTRIES = 2**20


class TrainingLabels:
    """Sparse N x C training targets, and the counts that follow from them.

    Attributes:
        positives: True where a row is known to have a label.
        unknown: True where it is not known whether it has.
        num_labels: C.
        label_counts: For each label, the rows known to have it.
        negative_counts: For each label, the rows known to lack it.
    """

    def __init__(self, targets: LabelMatrix, unknown: LabelMatrix | None = None) -> None:
        values = _sparse(targets, "train_targets")
        if unknown is None:
            self.unknown = sparse.csr_array(values.shape, dtype=bool)
        else:
            self.unknown = _binary(_sparse(unknown, "unknown"), "unknown")
            if self.unknown.shape != values.shape:
                raise InputError(
                    f"unknown has shape {self.unknown.shape} and train_targets {values.shape}: "
                    "give one flag for each target."
                )
            if values.nnz:
                # An unknown target may hold any placeholder, such as -1 or NaN.
                values.data[self.unknown[values.tocoo().coords]] = 0
        self.positives = _binary(values, "train_targets")

        num_rows, self.num_labels = values.shape
        self.label_counts = np.bincount(self.positives.indices, minlength=self.num_labels)
        unknown_counts = np.bincount(self.unknown.indices, minlength=self.num_labels)
        self.negative_counts = num_rows - unknown_counts - self.label_counts

    @property
    def clamped_counts(self) -> np.ndarray:
        """Label counts held to [1, N - 1], safe to divide by. N counts the rows where the label is known."""
        return np.maximum(self.label_counts - (self.negative_counts == 0), 1)

    @property
    def priors(self) -> np.ndarray:
        """The share of rows that have each label, from the clamped counts: never 0 or 1."""
        return self.clamped_counts / np.maximum(self.label_counts + self.negative_counts, 2)

    def blocks(self, what: str) -> Iterator[tuple[Tensor, Tensor]]:
        """The targets, and where they are known, as boolean tensors of a few rows at a time."""
        height = max(_BLOCK_ENTRIES // self.num_labels, 1)
        for start in progress(range(0, self.positives.shape[0], height), what):
            targets, unknown = (part[start : start + height] for part in (self.positives, self.unknown))
            yield torch.from_numpy(targets.toarray()), torch.from_numpy(~unknown.toarray())


def _sparse(matrix: LabelMatrix, name: str) -> sparse.csr_array:
    """A sparse copy, which the caller may change."""
    if isinstance(matrix, Tensor):
        tensor = matrix.detach().cpu().to_dense()
        matrix = (tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).numpy()
    try:
        array = matrix if sparse.issparse(matrix) else np.asarray(matrix)
        copy = sparse.csr_array(array, dtype=np.float32, copy=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a matrix of numbers: give rows x labels of 0 and 1.") from error
    if copy.ndim != 2 or 0 in copy.shape:
        raise InputError(f"{name} has shape {copy.shape}: give rows x labels, with at least one of each.")
    copy.sum_duplicates()
    return copy


def _binary(matrix: sparse.csr_array, name: str) -> sparse.csr_array:
    matrix.eliminate_zeros()
    wrong = np.flatnonzero(matrix.data != 1)
    if len(wrong):
        row, column = (axis[wrong[0]] for axis in matrix.tocoo().coords)
        raise InputError(f"{name}[{row}, {column}] is {matrix.data[wrong[0]]:g}: give only 0 and 1.")
    return matrix.astype(bool)
