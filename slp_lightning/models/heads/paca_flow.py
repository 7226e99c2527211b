"""PACA's densities: a neural autoregressive flow, conditioned on the label."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slp_lightning.models.heads.layers import full_precision

UNITS = 256
COMPONENTS = 16
SOFTPLUS_OF_ONE = math.log(math.e - 1)  # the input at which softplus gives 1
EPS = 1e-6


class LabelFlow(nn.Module):
    """One density over the latent space for each label.

    Each coordinate goes through a mixture of sigmoids whose parameters depend on the label and on the earlier
    coordinates, then through a scale and a shift of the label's own, onto a standard normal.
    """

    input_mask: Tensor
    summary_mask: Tensor

    def __init__(self, latent_size: int, num_labels: int) -> None:
        super().__init__()
        summary_size = 3 * (UNITS // latent_size)
        degrees = torch.arange(UNITS) % (latent_size - 1) + 1
        coordinates = torch.arange(1, latent_size + 1)
        self.register_buffer("input_mask", coordinates <= degrees[:, None], persistent=False)
        self.register_buffer(
            "summary_mask", degrees < coordinates.repeat(summary_size)[:, None], persistent=False
        )

        self.input = nn.Linear(latent_size, UNITS)
        self.label_bias = nn.Parameter(torch.randn(num_labels, UNITS))
        self.summary = nn.Linear(UNITS, summary_size * latent_size)
        self.mixture = nn.Linear(summary_size, 3 * COMPONENTS)
        self.label_scale = nn.Parameter(torch.full((num_labels, latent_size), SOFTPLUS_OF_ONE))
        self.label_shift = nn.Parameter(torch.zeros(num_labels, latent_size))
        # Start close to the identity, so that two flows agree and their log-ratio is close to 0.
        nn.init.uniform_(self.mixture.weight, -1e-3, 1e-3)
        nn.init.zeros_(self.mixture.bias)
        nn.init.constant_(self.mixture.bias[:COMPONENTS], SOFTPLUS_OF_ONE)

    def forward(self, latent: Tensor) -> Tensor:
        """Rows x labels: the log-density of each row of `latent` under each label."""
        num_labels, latent_size = self.label_shift.shape
        # The (row, label) pairs are the last axis, so that sums over components add long contiguous runs.
        hidden = F.linear(latent, self.input.weight * self.input_mask, self.input.bias)
        hidden = _elu(hidden.T.contiguous()[:, :, None] + self.label_bias.T.contiguous()[:, None]).flatten(1)
        summary = torch.addmm(self.summary.bias[:, None], self.summary.weight * self.summary_mask, hidden)
        summary = summary.view(self.mixture.in_features, -1)
        slopes, offsets, weights = (
            full_precision(torch.addmm(bias[:, None], weight, summary)).view(
                COMPONENTS, latent_size, -1, num_labels
            )
            for weight, bias in zip(self.mixture.weight.chunk(3), self.mixture.bias.chunk(3), strict=True)
        )
        points = latent.T.contiguous()[:, :, None]
        moved, log_derivative = _sigmoid_mixture(points, _softplus(slopes), offsets, weights.softmax(0))
        scale = F.softplus(self.label_scale).T[:, None]
        normal = scale * moved + self.label_shift.T[:, None]
        return (log_derivative + scale.log() - 0.5 * (normal.square() + math.log(2 * math.pi))).sum(0)


def _sigmoid_mixture(
    points: Tensor, slopes: Tensor, offsets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The log-odds of a mixture of sigmoids over axis 0, and the logarithm of their derivative."""
    inputs = torch.addcmul(offsets, slopes, points)
    # Both tails are computed, because 1 - sigmoid loses all its digits where the sigmoid nears 1.
    rising, falling = weights * inputs.sigmoid(), (-inputs).sigmoid()
    log_below = ((1 - EPS) * rising.sum(0) + EPS / 2).log()
    log_above = ((1 - EPS) * (weights * falling).sum(0) + EPS / 2).log()
    density = (1 - EPS) * (slopes * rising * falling).sum(0)
    return log_below - log_above, (density + 1e-30).log() - log_below - log_above


# PyTorch's own ELU and softplus take several times as long as these on a CPU, and would dominate the flow.
def _elu(values: Tensor) -> Tensor:
    positive = values.relu()
    return positive + (values - positive).exp() - 1


def _softplus(values: Tensor) -> Tensor:
    excess = (values - 30).relu()
    return ((values - excess).exp() + 1).log() + excess
