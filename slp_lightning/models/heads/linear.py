"""Heads that end in one linear layer, and leave the whole objective to the task's loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from slp_lightning.models.encoders.base import SparseRows
from slp_lightning.models.heads.base import Head
from slp_lightning.models.heads.layers import AnyBatchNorm, prior_log_odds, relu_stack
from slp_lightning.utils.settings import bounded, number


class _DenseHead(Head):
    """A head that ends in the layer `output`. With `prior_bias`, its biases start at the labels' log-odds."""

    label_axes: ClassVar[dict[str, int]] = {"output.weight": 0, "output.bias": 0}
    prior_bias: bool = False
    output: nn.Linear

    @torch.no_grad()
    def setup(self, train_targets: sparse.csr_array) -> None:
        if self.prior_bias:
            self.output.bias.copy_(prior_log_odds(train_targets))


@dataclass(eq=False, repr=False)
class LinearHead(_DenseHead):
    """One linear layer.

    Args:
        dropout: The share of the features to drop in training.
        prior_bias: Start each bias at its label's log-odds in the training rows, so that no epoch goes into
            learning that most labels are rare. A task moves it to where its loss has zero gradient.
    """

    dropout: float = bounded(0.0, at_least=0, below=1)
    prior_bias: bool = False

    def build(self, in_features: int, num_labels: int) -> None:
        self.output = nn.Linear(in_features, num_labels)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(F.dropout(features, self.dropout, self.training))


@dataclass(eq=False, repr=False)
class MLPHead(_DenseHead):
    """A multilayer perceptron, with ReLU and dropout after each hidden layer.

    Args:
        hidden: The widths of the hidden layers.
        dropout: The share of each hidden layer to drop in training.
        prior_bias: Start each output bias at its label's log-odds in the training rows.
    """

    hidden: Sequence[int] = (256, 512)
    dropout: float = bounded(0.1, at_least=0, below=1)
    prior_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hidden = [int(number(self, "hidden", width, at_least=1)) for width in self.hidden]

    def build(self, in_features: int, num_labels: int) -> None:
        widths = [in_features, *self.hidden]
        self.layers = relu_stack(widths, self.dropout, nn.Linear)
        self.output = nn.Linear(widths[-1], num_labels)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(self.layers(features))


@dataclass(eq=False, repr=False)
class NeckHead(_DenseHead):
    """The SLP paper's image head: a linear neck, batch norm and dropout, then a linear layer. No activation.

    Args:
        width: The width of the neck.
        dropout: The share of the neck to drop in training.
    """

    width: int = bounded(256, at_least=1)
    dropout: float = bounded(0.5, at_least=0, below=1)

    def build(self, in_features: int, num_labels: int) -> None:
        self.neck = nn.Linear(in_features, self.width)
        self.norm = AnyBatchNorm(self.width)
        self.output = nn.Linear(self.width, num_labels)
        nn.init.normal_(self.output.weight, std=0.01)
        nn.init.zeros_(self.output.bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(F.dropout(self.norm(self.neck(features)), self.dropout, self.training))


@dataclass(eq=False, repr=False)
class SparseLinearHead(Head):
    """One linear layer that reads only the features that a row has. Train it with `LabelwiseAdamW`.

    The weights start at 0 and each bias at its label's log-odds, so a rare term carries no noise.

    Args:
        dropout: The share of a row's features to drop in training.
        max_weights: The most features x labels. The vocabulary is cut to fit, which bounds the size of
            the model, at 2 bytes a weight in `best.ckpt` and 4 in memory.
    """

    takes_sparse = True
    label_axes: ClassVar[dict[str, int]] = {"weight": 1, "bias": 0}
    labelwise: ClassVar[tuple[str, ...]] = ("weight",)
    sparse_gradient = False
    """Give `weight` a gradient only for the batch's features. The task sets it where that is enough."""
    learns: Tensor | None = field(default=None, init=False)
    """Which labels' weights are trained, if not all. Those of a label with one row would spell that row."""

    dropout: float = bounded(0.0, at_least=0, below=1)
    max_weights: int = bounded(20_000_000, at_least=1)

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
        product = _SparseGradient.apply if self.sparse_gradient and torch.is_grad_enabled() else _product
        sums = product(self.weight, features.columns, values, features.ends)
        return self.bias + (
            sums if self.learns is None else sums.where(self.learns.to(sums.device), sums.detach())
        )


def _product(weight: Tensor, columns: Tensor, values: Tensor, ends: Tensor) -> Tensor:
    return F.embedding_bag(
        columns, weight, ends, mode="sum", per_sample_weights=values, include_last_offset=True
    )


class _SparseGradient(torch.autograd.Function):
    """`embedding_bag`'s own sparse gradient has a row for each entry of the batch; this has one a feature."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, columns: Tensor, values: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(columns, values, ends)
        ctx.shape = weight.shape
        return _product(weight.detach(), columns, values, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        columns, values, ends = ctx.saved_tensors
        columns, order = columns.sort(stable=True)
        used, counts = columns.unique_consecutive(return_counts=True)
        rows = torch.repeat_interleave(ends.diff())[order]
        sums = _product(gradient.float().contiguous(), rows, values[order], F.pad(counts.cumsum(0), (1, 0)))
        by_feature = torch.sparse_coo_tensor(used[None], sums, ctx.shape, check_invariants=False)
        return by_feature, None, None, None


@dataclass(eq=False, repr=False)
class AttentionHead(_DenseHead):
    """One attention query for each label, as in CAML (Mullenbach et al., NAACL 2018).

    A label's logit is the mean of its linear score over the tokens, weighted by softmax(query . token).
    Queries start at 0, so the head starts as a linear layer on the mean token. It takes rows x tokens x
    features, from an encoder with `pooling: none`; a token that is all zeros is padding.

    Args:
        dropout: The share of the features to drop in training.
    """

    takes_tokens = True
    prior_bias = True
    label_axes: ClassVar[dict[str, int]] = {"queries": 0, "output.weight": 0, "output.bias": 0}

    dropout: float = bounded(0.0, at_least=0, below=1)

    def build(self, in_features: int, num_labels: int) -> None:
        self.queries = nn.Parameter(torch.zeros(num_labels, in_features))
        self.output = nn.Linear(in_features, num_labels)
        nn.init.zeros_(self.output.weight)

    def forward(self, features: Tensor) -> Tensor:
        features = features if features.ndim == 3 else features[:, None]
        padding = features.abs().sum(-1, keepdim=True) == 0
        attention = F.linear(features, self.queries).masked_fill(padding, -1e4).softmax(1)
        return (attention * self.output(F.dropout(features, self.dropout, self.training))).sum(1)
