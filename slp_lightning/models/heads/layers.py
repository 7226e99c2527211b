"""Layers, initialisations and small formulas that several heads share."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F


def he_linear(fan_in: int, fan_out: int, slope: float = 0.0) -> nn.Linear:
    """A layer to go before a ReLU with this negative slope: He-uniform weights, small positive biases."""
    layer = nn.Linear(fan_in, fan_out)
    bound = math.sqrt(6 / ((1 + slope**2) * fan_in))
    nn.init.uniform_(layer.weight, -bound, bound)
    nn.init.uniform_(layer.bias, 0, 0.1)
    return layer


def glorot_linear(fan_in: int, fan_out: int, gain: float = 1.0) -> nn.Linear:
    """A layer with Glorot-uniform weights and zero biases."""
    layer = nn.Linear(fan_in, fan_out)
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def relu_stack(
    widths: Sequence[int], dropout: float = 0.0, linear: Callable[[int, int], nn.Linear] = he_linear
) -> nn.Sequential:
    """Layers through `widths`, which starts with the input's, each followed by ReLU and dropout."""
    stack = nn.Sequential()
    for fan_in, fan_out in pairwise(widths):
        stack.extend([linear(fan_in, fan_out), nn.ReLU(), nn.Dropout(dropout)])
    return stack


class AnyBatchNorm(nn.BatchNorm1d):
    """Batch norm that uses its running statistics on a single row, which has no variance of its own."""

    def forward(self, rows: Tensor) -> Tensor:
        if self.training and len(rows) == 1:
            mean, variance = self.running_mean, self.running_var
            return F.batch_norm(rows, mean, variance, self.weight, self.bias, eps=self.eps)
        return super().forward(rows)


def full_precision(values: Tensor) -> Tensor:
    """`values` in float32 at least, for the exponentials, logarithms and sums that half precision spoils."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def known_sides(targets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The known positives and the known negatives, as two 0/1 matrices. An unknown entry is in neither."""
    positives = full_precision(targets)
    if mask is None:
        return positives, 1 - positives
    return positives.where(mask, 0), (1 - positives).where(mask, 0)


def pair_loss(probs: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """The mean of exp(-5 (p - q)) over each row's pairs of a positive p and a negative q; 0 if it has none.

    The mean is a product of two means, so it costs one pass over the labels, which are the last axis.
    """
    terms = (probs * (5 * (negatives - positives))).exp()
    num_pairs = positives.sum(-1) * negatives.sum(-1)
    return (terms * positives).sum(-1) * (terms * negatives).sum(-1) / num_pairs.clamp(min=1)


def cooccurrences(train_targets: sparse.csr_array) -> tuple[Tensor, Tensor]:
    """How many rows each pair of different labels shares (the diagonal is 0), and the label counts."""
    targets = train_targets.astype(np.float64)
    shared = torch.from_numpy((targets.T @ targets).toarray())
    label_counts = shared.diagonal().clone()
    return shared.fill_diagonal_(0), label_counts


def prior_log_odds(train_targets: sparse.csr_array) -> Tensor:
    """Each label's log-odds in the training rows. Half a row on either side keeps them finite."""
    label_counts = torch.as_tensor(train_targets.count_nonzero(axis=0), dtype=torch.float64)
    return ((label_counts + 0.5) / (train_targets.shape[0] - label_counts + 0.5)).log().float()
