"""The floor for a comparison: a head that ignores its input."""

import numpy as np
import torch
from torch import Tensor

from slp_lightning.models.heads.base import DirectHead


class LabelFrequency(DirectHead):
    """Gives every row the same logits: each label's log-odds in the training rows."""

    log_odds: Tensor

    def build(self, in_features: int, num_labels: int) -> None:
        self.register_buffer("log_odds", torch.zeros(num_labels))

    def fit(self, features: np.ndarray, targets: np.ndarray, mask: np.ndarray | None) -> None:
        known = np.ones_like(targets) if mask is None else mask
        positives, negatives = (targets & known).sum(axis=0), (~targets & known).sum(axis=0)
        # Half a row on each side keeps a constant label finite.
        self.log_odds.copy_(torch.from_numpy(np.log((positives + 0.5) / (negatives + 0.5))))

    def forward(self, features: Tensor) -> Tensor:
        return self.log_odds.repeat(features.shape[0], 1)
