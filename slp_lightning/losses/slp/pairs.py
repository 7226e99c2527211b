"""A batch as a list of (row, group) pairs, which stands in for a B x C x C tensor."""

import torch
from torch import Tensor

MAX_PADDED_ENTRIES = 2**22
"""Up to this size, an accelerator is given every possible pair rather than be stopped to count them."""


class Pairs:
    """Each row of a batch, once for each group that it is in: about 4 B pairs, in U groups.

    A pair stands for C entries, one in each cell of its group's line.

    Args:
        targets: B x C zeros and ones, with 0 where unknown.
        padded: List all pairs, the absent ones with no members. No shape then depends on the data.

    Attributes:
        lines: (U,) the table's lines for the groups, in order. The positives always come last.
        rows: (P,) each pair's row in the batch.
        slots: (P,) each pair's position in `lines`.
        targets: (P, C) the targets of each pair's row.
        members: (P, C) 1 where the entry is in its group's cell, else 0.
        shares: (P, 1) a pair's part in its entries' losses: a negative is split between its row's labels.
    """

    def __init__(self, targets: Tensor, padded: bool) -> None:
        self.batch_size, num_labels = targets.shape
        labels_per_row = targets.sum(1, keepdim=True)
        in_group = torch.cat([targets, 1 - labels_per_row.sign(), torch.ones_like(labels_per_row)], 1)
        if padded:
            self.lines = torch.arange(num_labels + 2, device=targets.device)
            line_of_pair = self.slots = self.lines.repeat_interleave(self.batch_size)
            self.rows = torch.arange(self.batch_size, device=targets.device).repeat(num_labels + 2)
        else:
            line_of_pair, self.rows = in_group.bool().T.nonzero(as_tuple=True)
            self.lines, self.slots = line_of_pair.unique_consecutive(return_inverse=True)
        self._pairs = torch.arange(len(self.rows), device=targets.device)
        self._group_starts = torch.searchsorted(line_of_pair.contiguous(), self.lines)

        negative = (line_of_pair <= num_labels).to(targets.dtype).unsqueeze(1)
        self.targets = self.from_rows(targets)
        self.members = (self.targets - negative).abs_()
        if padded:
            self.members *= in_group.T.reshape(-1, 1)
        self.shares = (self.from_rows(labels_per_row) * negative).clamp_(min=1).reciprocal_()

    def from_rows(self, values: Tensor) -> Tensor:
        """B x C to P x C."""
        return values.index_select(0, self.rows)

    def from_cells(self, values: Tensor) -> Tensor:
        """U x C to P x C."""
        return values.index_select(0, self.slots)

    def sum_by_row(self, values: Tensor) -> Tensor:
        """P x C to B x C."""
        return values.new_zeros(self.batch_size, values.shape[1]).index_add_(0, self.rows, values)

    def sum_by_cell(self, values: Tensor) -> Tensor:
        """P x C to U x C."""
        # A sum over runs of rows: twice as fast as index_add, and in a fixed order on a GPU too.
        return torch.embedding_bag(values, self._pairs, self._group_starts)[0]


def should_pad(targets: Tensor) -> bool:
    """Whether shapes that are known in advance are worth the arithmetic on absent pairs."""
    small = targets.numel() * targets.shape[1] <= MAX_PADDED_ENTRIES
    return small and (not targets.is_cpu or torch.compiler.is_compiling())
