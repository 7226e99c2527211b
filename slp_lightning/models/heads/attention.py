"""A head in which each label looks at the tokens or patches that concern it."""

from typing import ClassVar

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from slp_lightning.models.heads.base import Head
from slp_lightning.models.heads.checks import require_dropout
from slp_lightning.models.heads.layers import prior_log_odds


class AttentionHead(Head):
    """One attention query for each label, as in CAML (Mullenbach et al., NAACL 2018).

    A label's logit is the mean of its linear score over the tokens, weighted by softmax(query . token).
    Queries start at 0, so the head starts as a linear layer on the mean token. It takes rows x tokens x
    features, from an encoder with `pooling: none`; a token that is all zeros is padding.

    Args:
        dropout: The share of the features to drop in training.
    """

    takes_tokens = True
    label_axes: ClassVar[dict[str, int]] = {"queries": 0, "output.weight": 0, "output.bias": 0}

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        require_dropout(dropout)
        self.dropout = dropout

    def build(self, in_features: int, num_labels: int) -> None:
        self.queries = nn.Parameter(torch.zeros(num_labels, in_features))
        self.output = nn.Linear(in_features, num_labels)
        nn.init.zeros_(self.output.weight)

    @torch.no_grad()
    def setup(self, train_targets: sparse.csr_array) -> None:
        self.output.bias.copy_(prior_log_odds(train_targets))

    def forward(self, features: Tensor) -> Tensor:
        features = features if features.ndim == 3 else features[:, None]
        padding = features.abs().sum(-1, keepdim=True) == 0
        attention = F.linear(features, self.queries).masked_fill(padding, -1e4).softmax(1)
        return (attention * self.output(F.dropout(features, self.dropout, self.training))).sum(1)
