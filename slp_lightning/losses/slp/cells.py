"""What the training labels say about each cell: whether it is live, its proportion and its co-occurrence."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from slp_lightning.losses.labels import TrainingLabels

POSITIVES = -1
"""The table's line for the positives."""

MIN_RANGE = 1e-12
"""Values that differ by no more than this are all scaled to 0."""

BLOCK_CELLS = 2**18
"""A pass over the whole table takes about this many cells at a time, so that it needs no second table."""


class Block(NamedTuple):
    """Some lines of the table."""

    lines: slice
    live: np.ndarray
    proportion: np.ndarray
    cooccurrence: np.ndarray


class Cells:
    """The two fixed characteristics, kept sparse and spelt out a block at a time."""

    def __init__(self, labels: TrainingLabels, log_proportion: bool) -> None:
        self.num_labels = labels.num_labels
        self._log_proportion = log_proportion
        self._label_counts = labels.label_counts
        self._negative_counts = np.maximum(labels.negative_counts, 1)
        by_label = labels.positives.T.tocsr().astype(np.int32)
        self._together = by_label @ labels.positives
        self._unknown = by_label @ labels.unknown

    def negatives(self) -> Iterator[Block]:
        """The lines of the negative subclasses, scaled to [0, 1] as one group. Dead cells are 0."""
        limits = np.array([_limits(self._raw_negatives(lines)) for lines in self._line_blocks()])
        low, high = limits[:, 0].min(0), limits[:, 1].max(0)
        for lines in self._line_blocks():
            yield _scaled(self._raw_negatives(lines), low, high)

    def positives(self) -> Block:
        """The line of the positives, scaled likewise."""
        sizes = self._label_counts[None]
        block = Block(slice(POSITIVES, None), sizes > 0, self._proportion(sizes), np.zeros(sizes.shape))
        return _scaled(block, *_limits(block))

    def _line_blocks(self) -> list[slice]:
        count, height = self.num_labels, block_height(self.num_labels)
        return [slice(start, min(start + height, count)) for start in range(0, count, height)]

    def _raw_negatives(self, lines: slice) -> Block:
        together = self._together[lines].toarray()
        known = self._label_counts[lines, None] - self._unknown[lines].toarray()
        sizes = known - together
        return Block(lines, sizes > 0, self._proportion(sizes), together / np.maximum(known, 1))

    def _proportion(self, sizes: np.ndarray) -> np.ndarray:
        proportion = self._negative_counts / np.maximum(sizes, 1)
        return np.log(proportion) if self._log_proportion else proportion


def block_height(num_labels: int) -> int:
    return max(BLOCK_CELLS // num_labels, 1)


def as_matrix(table: Tensor) -> Tensor:
    """A table as the method's C x C matrix: a row for each task, with the positives on the diagonal."""
    return table[: table.shape[1]].T.diagonal_scatter(table[POSITIVES]).contiguous()


def _limits(block: Block) -> np.ndarray:
    """The lowest and the highest (proportion, co-occurrence) of the live cells."""
    characteristics = (block.proportion, block.cooccurrence)
    low = [values.min(where=block.live, initial=np.inf) for values in characteristics]
    high = [values.max(where=block.live, initial=-np.inf) for values in characteristics]
    return np.array([low, high])


def _scaled(block: Block, low: np.ndarray, high: np.ndarray) -> Block:
    def scale(values: np.ndarray, low: float, high: float) -> np.ndarray:
        if high - low <= MIN_RANGE:
            return np.zeros_like(values)
        return np.where(block.live, (values - low) / (high - low), 0)

    return block._replace(
        proportion=scale(block.proportion, low[0], high[0]),
        cooccurrence=scale(block.cooccurrence, low[1], high[1]),
    )
