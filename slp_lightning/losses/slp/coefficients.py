"""The cells' three characteristics, the coefficients that are mixed from them, and their threshold eta."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import threshold

from slp_lightning.losses.parts import TrainingLabels
from slp_lightning.losses.slp.cells import POSITIVES, BatchCells
from slp_lightning.utils.matrices import slices

Characteristic = Literal["proportion", "variance", "cooccurrence"]

MIN_RANGE = 1e-12
"""Values that differ by no more than this are all scaled to 0."""

BLOCK_CELLS = 2**18
"""A pass over the whole table takes about this many cells at a time, so that it needs no second table."""

ABOVE_ALL = 1e36
"""Larger than any variance, and finite, so that it can be multiplied by 0."""

DEAD = -ABOVE_ALL
"""Marks a dead cell in the table of fixed parts, which saves a table of flags."""

MAX_COUNT = 2**30
"""Counts stop here, short of overflowing."""


class Block(NamedTuple):
    """Some lines of the table: which cells are live, and their proportion above their co-occurrence."""

    lines: slice
    live: np.ndarray
    characteristics: np.ndarray


def fixed_characteristics(labels: TrainingLabels, log_proportion: bool) -> Iterator[Block]:
    """The negatives' lines, scaled to [0, 1] as one group, and then the positives'. Dead cells are 0."""
    counts, by_label = labels.label_counts, labels.positives.T.tocsr().astype(np.int32)
    together, unknown = by_label @ labels.positives, by_label @ labels.unknown

    def block(lines: slice, sizes: np.ndarray, cooccurrence: np.ndarray) -> Block:
        proportion = np.maximum(labels.negative_counts, 1) / np.maximum(sizes, 1)
        proportion = np.log(proportion) if log_proportion else proportion
        return Block(lines, sizes > 0, np.stack([proportion, cooccurrence]))

    def negatives() -> Iterator[Block]:
        for lines in slices(len(counts), _block_height(len(counts))):
            both = together[lines].toarray()
            known = counts[lines, None] - unknown[lines].toarray()
            yield block(lines, known - both, both / np.maximum(known, 1))

    yield from _scaled(negatives)
    yield from _scaled(lambda: [block(slice(POSITIVES, None), counts[None], np.zeros((1, len(counts))))])


def _scaled(blocks: Callable[[], Iterable[Block]]) -> Iterator[Block]:
    """Min-max scale each characteristic over the live cells of all blocks, which are made twice."""
    low, high = np.full((2, 1, 1), np.inf), np.full((2, 1, 1), -np.inf)
    for _, live, values in blocks():
        low = np.minimum(low, values.min((1, 2), where=live, initial=np.inf, keepdims=True))
        high = np.maximum(high, values.max((1, 2), where=live, initial=-np.inf, keepdims=True))
    span = high - low
    for lines, live, values in blocks():
        scaled = np.divide(values - low, span, out=np.zeros_like(values), where=live & (span > MIN_RANGE))
        yield Block(lines, live, scaled)


def _block_height(num_labels: int) -> int:
    return max(BLOCK_CELLS // num_labels, 1)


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
        self.lowest.index_copy_(0, lines, values.sub(live - 1, alpha=ABOVE_ALL).amin(1))
        self.highest.index_copy_(0, lines, values.amax(1))
        self.totals.index_copy_(0, lines, values.sum(1))
        return values

    def scaling(self) -> tuple[Tensor, Tensor]:
        """`low` and `span` of each line, as columns, for (variance - low) / span. The negatives share theirs.

        Where the variances are all alike, an infinite span scales them to 0.
        """
        low, high = self.lowest[:, None].clone(), self.highest[:, None].clone()
        low[:POSITIVES] = low[:POSITIVES].amin()
        high[:POSITIVES] = high[:POSITIVES].amax()
        return low, threshold(high - low, MIN_RANGE, math.inf)

    def scaled(self) -> Tensor:
        """The whole table, scaled to [0, 1]."""
        low, span = self.scaling()
        return (self.values - low).div_(span).clamp_(min=0)


class Mix(NamedTuple):
    """Each characteristic's weight in a coefficient."""

    proportion: float
    variance: float
    cooccurrence: float

    def keeping(self, kept: Collection[Characteristic]) -> "Mix":
        """Drop the others, and rescale to a sum of 1. All weights are 0 if nothing is left."""
        weights = [weight if name in kept else 0.0 for name, weight in self._asdict().items()]
        return Mix(*(weight / (sum(weights) or 1) for weight in weights))


def mixes(alpha: float, beta: float, kept: Collection[Characteristic]) -> tuple[Mix, Mix]:
    """The mix for the negatives, and that for the positives."""
    variance = (1 - alpha) * beta
    negatives = Mix(alpha, variance, (1 - alpha) * (1 - beta))
    positives = Mix(1 - variance, variance, 0.0)
    return negatives.keeping(kept), positives.keeping(kept)


class Coefficients(nn.Module):
    """cof = a part fixed by the training labels + a weight x the scaled running variance.

    Args:
        blocks: The fixed characteristics.
        mixes: The weights for the negatives, and for the positives.
        unbiased: Whether the variance counts m - 1 for m rows.
        like: A vector with an entry for each label, whose type and device to take.
    """

    fixed: Tensor
    live_counts: Tensor
    variance_weights: Tensor

    def __init__(self, blocks: Iterable[Block], mixes: tuple[Mix, Mix], unbiased: bool, like: Tensor) -> None:
        super().__init__()
        fixed = like.new_full((len(like) + 2, len(like)), DEAD)
        live_counts, variance_weights = np.zeros((2, len(fixed), 1))
        self._fixed_total = 0.0
        for lines, live, (proportion, cooccurrence) in blocks:
            mix = mixes[1] if lines.start == POSITIVES else mixes[0]
            if any(mix):  # Positives with no characteristic have no coefficient, and so stay dead.
                values = mix.proportion * proportion + mix.cooccurrence * cooccurrence
                fixed[lines] = fixed.new_tensor(np.where(live, values, DEAD))
                live_counts[lines, 0], variance_weights[lines] = live.sum(1), mix.variance
                self._fixed_total += float(values.sum())

        self._num_live = max(int(live_counts.sum()), 1)
        self.register_buffer("fixed", fixed, persistent=False)
        self.register_buffer("live_counts", like.new_tensor(live_counts), persistent=False)
        self.register_buffer("variance_weights", like.new_tensor(variance_weights), persistent=False)
        self.variance = RunningVariance(fixed, self.live_counts[:, 0] > 0, unbiased)

    def add(self, batch: BatchCells, v: float | None) -> tuple[Tensor, Tensor, Tensor]:
        """Take in a batch. Returns the new cof of its lines, their live cells as 1 and 0, and eta."""
        lines = batch.pairs.lines
        fixed = self.fixed.index_select(0, lines)
        live = (fixed + 1).clamp_(0, 1)
        variance = self.variance.add(batch, live)
        low, span = self._weighted_scaling()
        cof = _cof(fixed, variance, low.index_select(0, lines), span.index_select(0, lines))
        return cof, live, self._eta(low, span, v)

    def table(self) -> Tensor:
        """Every coefficient, with 0 in dead cells."""
        return _cof(self.fixed, self.variance.values, *self._weighted_scaling()).clamp_(min=0)

    def eta(self, v: float | None) -> Tensor:
        """The live cells' mean if `v` is None, else v fifths of the way from highest to lowest."""
        return self._eta(*self._weighted_scaling(), v)

    def _eta(self, low: Tensor, span: Tensor, v: float | None) -> Tensor:
        if v is None:
            moving = (self.variance.totals[:, None] - self.live_counts * low) / span
            return (moving.sum() + self._fixed_total) / self._num_live
        # The one pass over the whole table.
        height = _block_height(self.fixed.shape[1]) * (1 if self.fixed.is_cpu else 64)
        tables = (self.fixed, self.variance.values, low, span)
        lows, highs = [], []
        for block in zip(*(table.split(height) for table in tables), strict=True):
            cof = _cof(*block)
            highs.append(cof.amax())
            lows.append(cof.abs_().amin())  # Dead cells go from far below everything to far above.
        highest = torch.stack(highs).amax().clamp_(min=0)
        lowest = torch.stack(lows).amin().minimum(highest)
        return highest.lerp(lowest, v / 5)

    def _weighted_scaling(self) -> tuple[Tensor, Tensor]:
        low, span = self.variance.scaling()
        return low, span / self.variance_weights


def _cof(fixed: Tensor, variance: Tensor, low: Tensor, span: Tensor) -> Tensor:
    return (variance - low).div_(span).add_(fixed)
