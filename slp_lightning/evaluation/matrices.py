"""Array helpers of the metrics: sums and ratios of counts, and logits sorted label by label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

_BLOCK_ENTRIES = 1 << 17


def row_blocks(matrix: np.ndarray) -> list[slice]:
    """Slices of rows small enough for their 64-bit temporaries to stay in the processor's cache."""
    step = max(1, _BLOCK_ENTRIES // matrix.shape[1])
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def search_segments(
    flat: np.ndarray, starts: np.ndarray, sizes: np.ndarray | int, values: np.ndarray, or_tied: bool = False
) -> np.ndarray:
    """For each value, how many entries are lower in its own ascending segment of `flat`.

    >>> search_segments(np.array([1, 5, 2, 3]), np.array([0, 2]), 2, np.array([4, 4])).tolist()
    [1, 2]
    """
    found, is_before = np.zeros(len(values), dtype=np.int64), np.less_equal if or_tied else np.less
    for bit in reversed(range(int(np.max(sizes, initial=0)).bit_length())):
        trial = found + (1 << bit)
        passed = (trial <= sizes) & is_before(flat.take(starts + trial - 1, mode="clip"), values)
        np.copyto(found, trial, where=passed)
    return found


def ordered_bits(bits: np.ndarray) -> np.ndarray:
    """From the bits of float32 values to int32 values of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def weighted_sum(by_row: sparse.sparray | np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """From M x N values and N x B weights of the rows to M x B sums, in float64. None is one column of 1."""
    weights = np.ones((by_row.shape[1], 1)) if weights is None else weights
    return (by_row @ weights).astype(np.float64, copy=False)


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide counts, with 0 / 0 as 0."""
    return numerator / np.maximum(denominator, 1)


def ratio_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide by counts, with NaN and no warning where the count is 0."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def defined_mean(values: np.ndarray) -> np.ndarray:
    """The mean along the first axis of the values that are not NaN; NaN if all are."""
    return ratio_or_nan(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))


@dataclass(frozen=True)
class Columns:
    """Some logits of each label, ascending. Those of unlisted entries, which are -inf, need not be stored.

    Attributes:
        logits: The stored logits, one label after another.
        starts: Where each label's begin.
        stored: How many of each label's are stored.
        sizes: How many each label has in all.
    """

    logits: np.ndarray
    starts: np.ndarray
    stored: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, logits: np.ndarray, sizes: np.ndarray) -> "Columns":
        """From logits in any order, each with its label."""
        if logits.dtype == np.float32:
            # Sorting integers that hold the label above the logit is many times faster than `lexsort`.
            keys = labels.astype(np.int64)
            keys <<= 32
            keys += ordered_bits(logits.view(np.int32))
            keys.sort()
            ascending = ordered_bits(keys.astype(np.int32)).view(np.float32)
        else:
            ascending = logits[np.lexsort((logits, labels))]
        stored = np.bincount(labels, minlength=len(sizes))
        return cls(ascending, stored.cumsum() - stored, stored, sizes)

    def below(self, labels: np.ndarray, logits: np.ndarray, or_tied: bool = False) -> np.ndarray:
        """For each (label, logit), how many of the label's logits are lower."""
        stored = self.stored[labels]
        unlisted = (self.sizes[labels] - stored) * (or_tied | (logits > -np.inf))
        return unlisted + search_segments(self.logits, self.starts[labels], stored, logits, or_tied)

    def num_above(self, cuts: np.ndarray) -> int:
        """How many logits, of all labels, are above their label's cut."""
        return int((self.sizes - self.below(np.arange(len(cuts)), cuts, or_tied=True)).sum())

    def upper_quartiles(self) -> np.ndarray:
        """For each label, the logit that at most a quarter of its logits exceed; 0 if it has none."""
        places = self.sizes * 3 // 4 - (self.sizes - self.stored)
        quartiles = np.where(self.sizes > 0, -np.inf, 0).astype(self.logits.dtype)
        is_stored = (places >= 0) & (self.sizes > 0)
        quartiles[is_stored] = self.logits[(self.starts + places)[is_stored]]
        return quartiles

    def gathered(self, labels: Sequence[int] | slice) -> np.ndarray:
        """The stored logits of these labels, one label after another."""
        spans = zip(self.starts[labels].tolist(), self.stored[labels].tolist(), strict=True)
        return np.concatenate([self.logits[start : start + size] for start, size in spans])
