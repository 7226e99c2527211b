"""The table of cells, and the rows of a batch sorted into them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slp_lightning.losses.parts import on_host

POSITIVES = -1
"""The table's line for the positives."""

MAX_PADDED_ENTRIES = 2**22
"""Up to this size, an accelerator is given every possible pair rather than be stopped to count them."""

MAX_LOGIT = 1e15
"""Beyond this a logit is as good as infinite: its square would overflow a sum."""


def as_matrix(table: Tensor) -> Tensor:
    """A table as the method's C x C matrix: a row for each task, with the positives on the diagonal."""
    return table[: table.shape[1]].T.diagonal_scatter(table[POSITIVES]).contiguous()


def as_table(matrix: Tensor) -> Tensor:
    """The reverse of `as_matrix`, but for the dead cells."""
    return torch.cat([matrix.T, torch.zeros_like(matrix[:1]), matrix.diagonal()[None]])


@dataclass
class Pairs:
    """Each row of a batch, once for each group that it is in: about 4 B pairs, sorted into U groups.

    A pair stands for C entries, one in each cell of its group's line. The positives are the last group, and
    have all B rows. The N = P - B pairs before them are the *negative pairs*.

    Attributes:
        lines: (U,) the table's lines for the groups, in order.
        starts: (U,) each group's first pair.
        numbers: (P,) 0, 1, 2 and so on.
        rows: (P,) each pair's row in the batch.
        slots: (P,) each pair's position in `lines`.
        shares: (N, 1) each negative pair's part in its row's loss, which is split between the row's labels.
            It is 0 for a pair that is only padding.
    """

    lines: Tensor
    starts: Tensor
    numbers: Tensor
    rows: Tensor
    slots: Tensor
    shares: Tensor

    @classmethod
    def present(cls, targets: Tensor) -> "Pairs":
        """The pairs that occur in B x C targets. NumPy has less overhead on lists this short."""
        values = targets.cpu().numpy()
        batch_size, num_labels = values.shape
        in_group = np.empty((num_labels + 2, batch_size), dtype=bool)
        in_group[:num_labels] = values.T
        in_group[-2], in_group[-1] = ~in_group[:num_labels].any(0), True
        line_of_pair, rows = np.divmod(in_group.ravel().nonzero()[0], batch_size)
        (lines,) = np.bincount(line_of_pair).nonzero()
        starts, slots = line_of_pair.searchsorted(lines), lines.searchsorted(line_of_pair)

        negative_rows = rows[:-batch_size]
        shares = np.reciprocal(np.bincount(negative_rows)[negative_rows, None], dtype=values.dtype)
        tensors = map(torch.from_numpy, (lines, starts, np.arange(len(rows)), rows, slots, shares))
        return cls(*(tensors if targets.is_cpu else (tensor.to(targets.device) for tensor in tensors)))

    @classmethod
    def padded(cls, targets: Tensor) -> "Pairs":
        """Every row in every group, so that no shape depends on the data."""
        batch_size, num_labels = targets.shape
        lines = torch.arange(num_labels + 2, device=targets.device)
        numbers = torch.arange(len(lines) * batch_size, device=targets.device)
        in_group = torch.cat([targets.T, 1 - targets.amax(1)[None]])
        shares = (in_group / in_group.sum(0)).reshape(-1, 1)
        return cls(lines, lines * batch_size, numbers, numbers % batch_size, numbers // batch_size, shares)

    def signs(self, targets: Tensor) -> Tensor:
        """From B x C targets to P x C: 1 in a cell of negatives, -1 in one of positives, else 0."""
        signs = self.from_rows(-targets)
        signs[: len(self.shares)].add_(1).mul_(self.shares.sign())
        return signs

    def from_rows(self, values: Tensor) -> Tensor:
        """B x C to P x C."""
        return values.index_select(0, self.rows)

    def from_cells(self, values: Tensor) -> Tensor:
        """U x C to P x C."""
        return values.index_select(0, self.slots)

    def sum_by_cell(self, values: Tensor) -> Tensor:
        """P x C to U x C."""
        # A sum over runs of rows: twice as fast as index_add, and in a fixed order on a GPU too.
        return torch.embedding_bag(values, self.numbers, self.starts)[0]


def should_pad(targets: Tensor) -> bool:
    """Whether shapes that are known in advance are worth the arithmetic on absent pairs."""
    small = targets.numel() * targets.shape[1] <= MAX_PADDED_ENTRIES
    return small and not on_host(targets)


class BatchCells:
    """The logits of a batch, sorted into cells. Unknown and non-finite entries are in none.

    Args:
        pairs: The batch's pairs.
        logits: B x C.
        targets: B x C.
        mask: B x C, true where the target is known.

    Attributes:
        members: (P, C) 1 for an entry that is in its pair's cell, else 0.
        wrong_logits: (P, C) the logit of the wrong answer: u for a negative, -u for a positive. In these
            terms all cells behave alike, as a higher value is always harder. 0 outside the cells.
        sizes: (U, C) the number of rows in each cell.
        divisors: (U, C) the same, but at least 1.
    """

    def __init__(self, pairs: Pairs, logits: Tensor, targets: Tensor, mask: Tensor | None) -> None:
        # Where it is free to look, the usual batch is spared the search for non-finite logits.
        if not (on_host(logits) and float((logits * logits).sum()) < MAX_LOGIT**2):
            usable = logits.abs() < MAX_LOGIT
            logits = logits.where(usable, 0.0)
            mask = usable if mask is None else usable & mask
        signs = pairs.signs(targets)
        if mask is not None:
            signs *= pairs.from_rows(mask.to(signs.dtype))
        self.pairs = pairs
        self.wrong_logits = pairs.from_rows(logits).mul_(signs)
        self.members = signs.mul_(signs)
        self.sizes = pairs.sum_by_cell(self.members)
        self.divisors = self.sizes.clamp(min=1)

    def squared_deviations(self) -> Tensor:
        """(U, C) the sum of squared deviations from each cell's own mean."""
        means = self.pairs.sum_by_cell(self.wrong_logits).div_(self.divisors)
        deviations = self.pairs.from_cells(means).mul_(self.members).sub_(self.wrong_logits)
        return self.pairs.sum_by_cell(deviations.mul_(deviations))
