"""The re-balanced weighting of the Distribution-Balanced loss."""

import numpy as np
from torch import Tensor

from slp_lightning.losses.checks import number
from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.parts import Weighting


class Rebalanced(Weighting):
    """Weight an entry by offset + sigmoid(steepness (r - mu)): the "R-" of R-BCE (Wu et al. 2020).

    r is 1 / n_c over the sum of 1 / n_j for the row's labels j, so it is small for a common label on a row
    that also has a rare one. A row with no label gets offset + 1.

    Args:
        mu: The r at which the weight is halfway up. If left out, the midpoint of the mean and the median of
            r over the training set's positives.
        offset: The lowest weight.
        steepness: How quickly the weight rises around mu.
    """

    rarity: Tensor
    midpoint: float
    """The mu in use, once set up."""

    def __init__(self, mu: float | None = None, offset: float = 0.1, steepness: float = 10.0) -> None:
        super().__init__()
        self.mu = None if mu is None else number(self, "mu", mu, at_least=0)
        self.offset = number(self, "offset", offset, at_least=0)
        self.steepness = number(self, "steepness", steepness, above=0)

    def setup(self, labels: TrainingLabels) -> None:
        rarity = 1 / labels.clamped_counts
        self.register_constant("rarity", rarity)
        self.midpoint = _typical_ratio(labels, rarity) if self.mu is None else self.mu

    def forward(self, targets: Tensor) -> Tensor:
        # A row with no label divides by 0, and the sigmoid takes that infinity to 1.
        ratios = self.rarity / (targets * self.rarity).sum(1, keepdim=True)
        return self.offset + (self.steepness * (ratios - self.midpoint)).sigmoid()


def _typical_ratio(labels: TrainingLabels, rarity: np.ndarray) -> float:
    rows, columns = labels.positives.nonzero()
    if not len(rows):
        return 1.0
    ratios = rarity[columns] / (labels.positives @ rarity)[rows]
    return float(ratios.mean() + np.median(ratios)) / 2
