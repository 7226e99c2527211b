"""Heads that end in one linear layer, and leave the whole objective to the task's loss."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from slp_lightning.models.heads.base import Head
from slp_lightning.models.heads.checks import require_dropout, require_positive
from slp_lightning.models.heads.layers import AnyBatchNorm, prior_log_odds, relu_stack


class LinearHead(Head):
    """One linear layer.

    Args:
        dropout: The share of the features to drop in training.
        prior_bias: Start each bias at its label's log-odds in the training rows, which spares the first
            epochs from learning that most labels are rare. A task moves it to where its loss rests.
    """

    label_axes: ClassVar[dict[str, int]] = {"output.weight": 0, "output.bias": 0}

    def __init__(self, dropout: float = 0.0, prior_bias: bool = False) -> None:
        super().__init__()
        require_dropout(dropout)
        self.dropout = dropout
        self.prior_bias = prior_bias

    def build(self, in_features: int, num_labels: int) -> None:
        self.output = nn.Linear(in_features, num_labels)

    @torch.no_grad()
    def setup(self, train_targets: sparse.csr_array) -> None:
        if self.prior_bias:
            self.output.bias.copy_(prior_log_odds(train_targets))

    def forward(self, features: Tensor) -> Tensor:
        return self.output(F.dropout(features, self.dropout, self.training))


class MLPHead(Head):
    """A multilayer perceptron, with ReLU and dropout after each hidden layer.

    Args:
        hidden: The widths of the hidden layers.
        dropout: The share of each hidden layer to drop in training.
        prior_bias: Start each output bias at its label's log-odds in the training rows.
    """

    label_axes: ClassVar[dict[str, int]] = {"output.weight": 0, "output.bias": 0}

    def __init__(
        self, hidden: Sequence[int] = (256, 512), dropout: float = 0.1, prior_bias: bool = False
    ) -> None:
        super().__init__()
        require_positive(**{f"hidden[{index}]": width for index, width in enumerate(hidden)})
        require_dropout(dropout)
        self.hidden = list(hidden)
        self.dropout = dropout
        self.prior_bias = prior_bias

    def build(self, in_features: int, num_labels: int) -> None:
        widths = [in_features, *self.hidden]
        self.layers = relu_stack(widths, self.dropout, nn.Linear)
        self.output = nn.Linear(widths[-1], num_labels)

    @torch.no_grad()
    def setup(self, train_targets: sparse.csr_array) -> None:
        if self.prior_bias:
            self.output.bias.copy_(prior_log_odds(train_targets))

    def forward(self, features: Tensor) -> Tensor:
        return self.output(self.layers(features))


class NeckHead(Head):
    """The SLP paper's image head: a linear neck, batch norm and dropout, then a linear layer. No activation.

    Args:
        width: The width of the neck.
        dropout: The share of the neck to drop in training.
    """

    label_axes: ClassVar[dict[str, int]] = {"output.weight": 0, "output.bias": 0}

    def __init__(self, width: int = 256, dropout: float = 0.5) -> None:
        super().__init__()
        require_positive(width=width)
        require_dropout(dropout)
        self.width = width
        self.dropout = dropout

    def build(self, in_features: int, num_labels: int) -> None:
        self.neck = nn.Linear(in_features, self.width)
        self.norm = AnyBatchNorm(self.width)
        self.output = nn.Linear(self.width, num_labels)
        nn.init.normal_(self.output.weight, std=0.01)
        nn.init.zeros_(self.output.bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(F.dropout(self.norm(self.neck(features)), self.dropout, self.training))
