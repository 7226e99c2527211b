"""Batches of sparse feature vectors."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor


class SparseRows(NamedTuple):
    """Rows in CSR form: row i has `values[ends[i]:ends[i + 1]]` at the same span of `columns`."""

    columns: Tensor
    values: Tensor
    ends: Tensor

    def dense(self, width: int) -> Tensor:
        rows = torch.repeat_interleave(self.ends.diff())
        return self.values.new_zeros(len(self.ends) - 1, width).index_put_((rows, self.columns), self.values)


class SparseRowStore:
    """A sparse matrix, cut into batches that stay sparse."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self.matrix = matrix

    def take(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> SparseRows:
        rows = self.matrix[indices]
        columns, ends = (torch.from_numpy(positions).long() for positions in (rows.indices, rows.indptr))
        return SparseRows(columns, torch.from_numpy(rows.data).float(), ends)
