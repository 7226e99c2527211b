"""A linear head for sparse features."""

from typing import ClassVar

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from slp_lightning.models.heads.base import Head
from slp_lightning.models.heads.checks import require_dropout, require_positive
from slp_lightning.models.heads.layers import prior_log_odds
from slp_lightning.models.sparse_rows import SparseRows


class SparseLinearHead(Head):
    """One linear layer that reads only the features that a row has. Train it with `LabelwiseAdamW`.

    The weights start at 0 and each bias at its label's log-odds, so a rare term carries no noise.

    Args:
        dropout: The share of a row's features to drop in training.
        max_weights: The most features x labels. The vocabulary is cut to fit, which bounds the time of a
            step and the size of the model, at 4 bytes a weight.
    """

    takes_sparse = True
    label_axes: ClassVar[dict[str, int]] = {"weight": 1, "bias": 0}
    labelwise: ClassVar[tuple[str, ...]] = ("weight",)

    def __init__(self, dropout: float = 0.0, max_weights: int = 20_000_000) -> None:
        super().__init__()
        require_dropout(dropout)
        require_positive(max_weights=max_weights)
        self.dropout, self.max_weights = dropout, max_weights

    def feature_limit(self, num_labels: int) -> int:
        return max(self.max_weights // num_labels, 100)

    def build(self, in_features: int, num_labels: int) -> None:
        self.weight = nn.Parameter(torch.zeros(in_features, num_labels))
        self.bias = nn.Parameter(torch.zeros(num_labels))

    @torch.no_grad()
    def setup(self, train_targets: sparse.csr_array) -> None:
        self.bias.copy_(prior_log_odds(train_targets))

    def forward(self, features: Tensor | SparseRows) -> Tensor:
        if isinstance(features, Tensor):
            return F.dropout(features, self.dropout, self.training) @ self.weight + self.bias
        values = F.dropout(features.values, self.dropout, self.training)
        return self.bias + F.embedding_bag(
            features.columns,
            self.weight,
            features.ends,
            mode="sum",
            per_sample_weights=values,
            include_last_offset=True,
        )
