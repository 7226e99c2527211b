"""PACA: probabilistic label-specific features (Hang, Zhang and others, AAAI 2022). See docs/dela.md.

Features and labels each get a Gaussian code, zx and zy, and a mixer makes u from [x ; zx]. Two normalising
flows, each conditioned on the label k, give densities of u.

    o_k = log p+(u | k) - log p-(u | k)
    L   = alpha sum_k BCE(o_k, y_k) + REC(x, u) + gamma (KL(zx || zy) + sum_k BCE(label decoder(zy)_k, y_k))

REC is the error of reconstructing the features from u, and sends no gradient into its target. An unknown
target enters the label encoder as 0. Prediction takes the mean of zx.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slp_lightning.models.heads.base import Head, TrainingPass
from slp_lightning.models.heads.layers import (
    GaussianEncoder,
    full_precision,
    known_sides,
    map_rows,
    relu_stack,
)
from slp_lightning.utils.settings import bounded

UNITS = 256
COMPONENTS = 16
SOFTPLUS_OF_ONE = math.log(math.e - 1)  # the input at which softplus gives 1
EPS = 1e-6


class LabelFlow(nn.Module):
    """One density over the latent space for each label: a neural autoregressive flow.

    Each coordinate goes through a mixture of sigmoids whose parameters depend on the label and on the earlier
    coordinates, then through a scale and a shift of the label's own, onto a standard normal.
    """

    def __init__(self, latent_size: int, num_labels: int) -> None:
        super().__init__()
        summary_size = 3 * (UNITS // latent_size)
        degrees = torch.arange(UNITS) % (latent_size - 1) + 1
        coordinates = torch.arange(1, latent_size + 1)
        self.input_mask = nn.Buffer(coordinates <= degrees[:, None], persistent=False)
        self.summary_mask = nn.Buffer(degrees < coordinates.repeat(summary_size)[:, None], persistent=False)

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


@dataclass(eq=False, repr=False)
class PACA(Head):
    """Gives each label a positive and a negative density over a latent space. The logit is their log-ratio.

    The method's objective needs a loss with `reduction: sum_labels`, whose `scale` is the paper's alpha.

    Args:
        latent_size: The number of latent coordinates, from 2 to 256.
        gamma: The weight of the term that ties the features' code to a code of the labels.
        dropout: The share of each of the encoders' hidden layers to drop in training.
        reconstruction: How the features are reconstructed: `binary` by cross-entropy, `unit` (values from 0
            to 1) by the squared error of a sigmoid, `real` by the plain squared error. `auto` takes the first
            that suits all the features seen so far.
    """

    latent_size: int = bounded(16, at_least=2, at_most=UNITS)
    gamma: float = bounded(10.0, at_least=0)
    dropout: float = bounded(0.1, at_least=0, below=1)
    reconstruction: Literal["auto", "binary", "unit", "real"] = "auto"

    def build(self, in_features: int, num_labels: int) -> None:
        size = self.latent_size
        self.feature_encoder = GaussianEncoder(relu_stack([in_features, 256, 512, 256], self.dropout), size)
        self.label_encoder = GaussianEncoder(relu_stack([num_labels, 512, 256], self.dropout), size)
        self.mixer = relu_stack([in_features + size, 256, 256]).append(nn.Linear(256, size))
        self.feature_decoder = relu_stack([size, 256, 512, 256]).append(nn.Linear(256, in_features))
        self.label_decoder = relu_stack([size, 256, 512]).append(nn.Linear(512, num_labels))
        self.positive = LabelFlow(size, num_labels)
        self.negative = LabelFlow(size, num_labels)
        self.all_binary = nn.Buffer(torch.tensor(True))
        self.all_unit = nn.Buffer(torch.tensor(True))

    def forward(self, features: Tensor) -> Tensor:
        return self._logits(self._mix(features, self.feature_encoder.centre(features)))

    def training_pass(self, features: Tensor, targets: Tensor, mask: Tensor | None) -> TrainingPass:
        positives, negatives = known_sides(targets, mask)
        feature_code = self.feature_encoder(features)
        label_code = self.label_encoder(positives.to(features.dtype))
        latent = self._mix(features, feature_code.sample(torch.randn_like(feature_code.mean)))
        label_latent = label_code.sample(torch.randn_like(label_code.mean)).to(features.dtype)

        # Detached, or a trainable encoder would learn to make its features trivial to reconstruct.
        feature_error = self._feature_error(self.feature_decoder(latent), features.detach()) / len(features)
        label_logits = full_precision(self.label_decoder(label_latent))
        label_error = F.binary_cross_entropy_with_logits(
            label_logits, positives, weight=positives + negatives, reduction="sum"
        ) / len(features)
        kl = feature_code.kl(label_code, eps=1e-8).mean()
        logs = {
            "paca/feature_error": feature_error.detach(),
            "paca/label_error": label_error.detach(),
            "paca/kl": kl.detach(),
        }
        return TrainingPass(self._logits(latent), feature_error + self.gamma * (kl + label_error), logs)

    def _mix(self, features: Tensor, code: Tensor) -> Tensor:
        return self.mixer(torch.cat([features, code.to(features.dtype)], dim=1))

    def _logits(self, latent: Tensor) -> Tensor:
        floats_per_row = self.positive.label_shift.numel() * COMPONENTS
        return map_rows(self._log_ratio, latent, floats_per_row=floats_per_row)

    def _log_ratio(self, latent: Tensor) -> Tensor:
        return self.positive(latent) - self.negative(latent)

    def _feature_error(self, outputs: Tensor, features: Tensor) -> Tensor:
        outputs, features = full_precision(outputs), full_precision(features)
        kind = self._narrowest_kind(features) if self.reconstruction == "auto" else self.reconstruction
        if kind == "binary":
            return F.binary_cross_entropy_with_logits(outputs, features, reduction="sum")
        return F.mse_loss(outputs.sigmoid() if kind == "unit" else outputs, features, reduction="sum")

    def _narrowest_kind(self, features: Tensor) -> str:
        self.all_binary.logical_and_(((features == 0) | (features == 1)).all())
        self.all_unit.logical_and_(((features - 0.5).abs() <= 0.5001).all())  # scaling may round past 0 or 1
        return "binary" if self.all_binary else "unit" if self.all_unit else "real"
