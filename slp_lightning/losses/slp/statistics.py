"""The variance of the logits in each cell: of one batch, and as a running mean over batches."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from slp_lightning.losses.slp.cells import MIN_RANGE, POSITIVES
from slp_lightning.losses.slp.pairs import Pairs

MAX_LOGIT = 1e15
"""Beyond this a logit is as good as infinite: its square would overflow a sum."""

ABOVE_ALL = 1e36
"""Larger than any variance, and finite, so that it can be multiplied by 0."""

MAX_COUNT = 2**30
"""Counts stop here, short of overflowing."""


class BatchCells:
    """The logits of a batch, sorted into cells. Unknown and non-finite entries are in none.

    Attributes:
        wrong_logits: (P, C) the logit of the wrong answer: u for a negative, -u for a positive. In these
            terms all cells behave alike, as a higher value is always harder. 0 outside the cells.
        members: (P, C) 1 for an entry that is in its pair's cell, else 0.
        sizes: (U, C) the number of rows in each cell.
        divisors: (U, C) the same, but at least 1.
    """

    def __init__(self, pairs: Pairs, logits: Tensor, targets: Tensor, mask: Tensor | None) -> None:
        usable = logits.abs() < MAX_LOGIT
        if mask is not None:
            usable &= mask
        wrong_logits = torch.addcmul(logits, logits, targets, value=-2).nan_to_num_(0.0, 0.0, 0.0)
        self.pairs = pairs
        self.members = pairs.from_rows(usable.to(logits.dtype)).mul_(pairs.members)
        self.wrong_logits = pairs.from_rows(wrong_logits).mul_(self.members)
        self.sizes = pairs.sum_by_cell(self.members)
        self.divisors = self.sizes.clamp(min=1)

    def squared_deviations(self) -> Tensor:
        """(U, C) the sum of squared deviations from each cell's own mean."""
        means = self.pairs.sum_by_cell(self.wrong_logits).div_(self.divisors)
        deviations = self.pairs.from_cells(means).mul_(self.members).sub_(self.wrong_logits)
        return self.pairs.sum_by_cell(deviations.square_())


class Scaling(NamedTuple):
    """Min-max scaling as (value - low) x factor. Each has two entries: the negatives', the positives'."""

    low: Tensor
    factor: Tensor


class RunningVariance(nn.Module):
    """The count-weighted mean of the batches' variances. It stays 0 in dead cells.

    Each line keeps its own lowest, highest and total, so a step never has to read the whole table.

    Args:
        like: A table whose shape, type and device to take.
        live_lines: Which lines have a live cell.
        unbiased: Count a batch with m rows in a cell as m - 1.
    """

    values: Tensor
    counts: Tensor
    lowest: Tensor
    highest: Tensor
    totals: Tensor

    def __init__(self, like: Tensor, live_lines: Tensor, unbiased: bool) -> None:
        super().__init__()
        self.unbiased = unbiased
        self.register_buffer("values", torch.zeros_like(like))
        self.register_buffer("counts", torch.zeros_like(like, dtype=torch.int32))
        self.register_buffer("lowest", like.new_full((len(like),), ABOVE_ALL).masked_fill_(live_lines, 0))
        self.register_buffer("highest", like.new_zeros(len(like)))
        self.register_buffer("totals", like.new_zeros(len(like)))

    def add(self, batch: BatchCells, live: Tensor) -> Tensor:
        """Take in a batch, and return the new variances of its lines. `live` is 1 or 0 for their cells."""
        lines = batch.pairs.lines
        added = batch.divisors - 1 if self.unbiased else batch.sizes
        counts = self.counts.index_select(0, lines).add_(added.int()).clamp_(max=MAX_COUNT)
        values = self.values.index_select(0, lines)
        # A mean with integer counts, since float32 sums would stop growing at 2^24.
        surprise = batch.squared_deviations().mul_(live).addcmul_(added, values, value=-1)
        values.addcdiv_(surprise, counts.to(values.dtype).clamp_(min=1))

        self.counts.index_copy_(0, lines, counts)
        self.values.index_copy_(0, lines, values)
        self.lowest.index_copy_(0, lines, values.add(1 - live, alpha=ABOVE_ALL).amin(1))
        self.highest.index_copy_(0, lines, values.amax(1))
        self.totals.index_copy_(0, lines, values.sum(1))
        return values

    def scaling(self) -> Scaling:
        low = torch.stack([self.lowest[:POSITIVES].amin(), self.lowest[POSITIVES]])
        spread = torch.stack([self.highest[:POSITIVES].amax(), self.highest[POSITIVES]]) - low
        return Scaling(low, spread.reciprocal().masked_fill_(spread <= MIN_RANGE, 0))

    def sums(self) -> Tensor:
        """The sum of all variances: the negatives', the positives'."""
        return torch.stack([self.totals[:POSITIVES].sum(), self.totals[POSITIVES]])


def scaled(values: Tensor, scaling: Scaling) -> Tensor:
    """Scale some lines of the table, of which the last is the positives'."""
    result = (values - scaling.low[0]).mul_(scaling.factor[0])
    result[POSITIVES] = (values[POSITIVES] - scaling.low[1]).mul_(scaling.factor[1])
    return result
