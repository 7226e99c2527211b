"""What several heads share: layers, initialisations, Gaussian codes, and working in chunks of rows."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

# All three count the floats of the widest activation.
CPU_CHUNK = 2**18  # about a core's cache
ACCELERATOR_CHUNK = 2**23  # enough work to hide the cost of launching kernels
RECOMPUTE_ABOVE = 2**23

MakeLinear = Callable[[int, int], nn.Linear]


def he_linear(fan_in: int, fan_out: int, slope: float = 0.0) -> nn.Linear:
    """A layer to go before a ReLU with this negative slope: He-uniform weights, small positive biases."""
    layer = nn.Linear(fan_in, fan_out)
    nn.init.kaiming_uniform_(layer.weight, slope)
    nn.init.uniform_(layer.bias, 0, 0.1)
    return layer


def glorot_linear(fan_in: int, fan_out: int, gain: float = 1.0) -> nn.Linear:
    """A layer with Glorot-uniform weights and zero biases."""
    layer = nn.Linear(fan_in, fan_out)
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def relu_stack(widths: Sequence[int], dropout: float = 0.0, linear: MakeLinear = he_linear) -> nn.Sequential:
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


def prior_log_odds(train_targets: sparse.csr_array) -> Tensor:
    """Each label's log-odds in the training rows. Half a row on either side keeps them finite."""
    label_counts = torch.as_tensor(train_targets.count_nonzero(axis=0), dtype=torch.float64)
    return ((label_counts + 0.5) / (train_targets.shape[0] - label_counts + 0.5)).log().float()


def rows_per_chunk(floats_per_row: int, device: torch.device) -> int:
    """How many rows to work on at once, when the widest activation holds `floats_per_row` for each."""
    budget = CPU_CHUNK if device.type == "cpu" else ACCELERATOR_CHUNK
    return max(1, budget // max(1, floats_per_row))


def map_rows(
    function: Callable[..., Tensor], *tensors: Tensor, floats_per_row: int, min_rows: int = 1
) -> Tensor:
    """`function(*tensors)`, a chunk of rows at a time. The function must treat rows independently.

    A large batch keeps no activations for the backward pass, which computes each chunk again.
    An exported graph takes the batch whole, since a loop would fix its size.
    """
    if torch.compiler.is_exporting():
        return function(*tensors)
    size = max(min_rows, rows_per_chunk(floats_per_row, tensors[0].device))
    chunks = zip(*(tensor.split(size) for tensor in tensors), strict=True)
    if torch.is_grad_enabled() and len(tensors[0]) * floats_per_row > RECOMPUTE_ABOVE:
        return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks])
    return torch.cat([function(*chunk) for chunk in chunks])


class Gaussian(NamedTuple):
    """One diagonal Gaussian for each row. Both fields are rows x coordinates."""

    mean: Tensor
    log_variance: Tensor

    @property
    def scale(self) -> Tensor:
        return (self.log_variance / 2).exp()

    def sample(self, standard_noise: Tensor) -> Tensor:
        return self.mean + self.scale * standard_noise

    def kl(self, other: "Gaussian", eps: float) -> Tensor:
        """Each row's KL(self || other). `eps` guards the division by the other's variance."""
        log_ratio = self.log_variance - other.log_variance
        distance = (self.mean - other.mean).square() / (other.log_variance.exp() + eps)
        return 0.5 * (log_ratio.exp() - log_ratio - 1 + distance).sum(1)


class GaussianEncoder(nn.Module):
    """A trunk, then a linear layer each for the mean and the log-variance."""

    def __init__(self, trunk: nn.Sequential, latent_size: int, linear: MakeLinear = nn.Linear) -> None:
        super().__init__()
        self.trunk = trunk
        width = [layer for layer in trunk if isinstance(layer, nn.Linear)][-1].out_features
        self.mean = linear(width, latent_size)
        self.log_variance = linear(width, latent_size)

    def forward(self, inputs: Tensor) -> Gaussian:
        hidden = self.trunk(inputs)
        return Gaussian(full_precision(self.mean(hidden)), full_precision(self.log_variance(hidden)))

    def centre(self, inputs: Tensor) -> Tensor:
        """The mean alone, which is all that prediction needs."""
        return self.mean(self.trunk(inputs))
