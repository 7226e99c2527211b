"""Heads that align a code of the features with an autoencoder's code of the labels. See docs/dela.md.

C2AE: the canonical-correlated autoencoder (Yeh, Wu, Ko and Wang, AAAI 2017).

A feature encoder (features -> 512 -> 512 -> K) and a label encoder (labels -> 512 -> K) give codes Cx and Cy
between -0.5 and 0.5. The decoder H is K -> 512 -> labels, with a sigmoid. For a batch of B rows:

    B L = |Cx - Cy|^2 + 0.5 (|Cx' Cx - I|^2 + |Cy' Cy - I|^2) + output_weight sum_i pair_loss(H(Cy_i), y_i)

Prediction is H(Cx). On data with unknown targets the label encoder gets 0 for those, and a row's known
positives and known negatives share +1 and -1.

MPVAE: the multivariate probit VAE (Bai, Kong and Gomes, IJCAI 2020).

One Gaussian code comes from the features, and another from the features and labels. In each of the two
branches, a shared decoder and the branch's own output layer turn [x ; z] into o. With a learnt labels x
labels matrix S, standard normal draws xi_s, and Phi the normal CDF:

    p_s  = Phi(o + S xi_s)
    NLL  = -log mean_s prod_k p_sk^y_k (1 - p_sk)^(1 - y_k)
    RANK = mean_s pair_loss(p_s, y) / 5
    L    = likelihood_weight (NLL_x + NLL_y) + ranking_weight (RANK_x + RANK_y)
           + kl_weight KL(label code || feature code) + (weight_penalty / 2) |layer weights|^2

An unknown target enters the label encoder as 0. Prediction takes the feature code's mean, and the exact mean
over the draws: Phi(t), with t_k = o_k / sqrt(1 + |S_k|^2). The logit is a cubic in t whose sigmoid is within
0.0002 of that, and which never saturates into ties.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from slp_lightning.models.heads.base import Head, TrainingPass
from slp_lightning.models.heads.layers import (
    GaussianEncoder,
    full_precision,
    glorot_linear,
    known_sides,
    map_rows,
    relu_stack,
)
from slp_lightning.utils.settings import bounded


@dataclass(eq=False, repr=False)
class C2AE(Head):
    """Embeds features and labels in one space, and decodes the labels from it.

    The loss only orders the labels within a row, so thresholds need tuning. Its balance depends on the number
    of rows that a device sees at once; the method uses 500.

    Args:
        latent_ratio: The size of the shared space, as a share of the number of labels.
        output_weight: The weight of the decoder's ranking loss against the alignment of the two codes.
    """

    replaces_loss: ClassVar[bool] = True

    latent_ratio: float = bounded(0.8, above=0)
    output_weight: float = bounded(0.1, above=0)

    def build(self, in_features: int, num_labels: int) -> None:
        latent_size = max(1, round(self.latent_ratio * num_labels))
        self.feature_encoder = _network([in_features, 512, 512], latent_size)
        self.label_encoder = _network([num_labels, 512], latent_size)
        self.decoder = _network([latent_size, 512], num_labels)

    def forward(self, features: Tensor) -> Tensor:
        return self.decoder(_code(self.feature_encoder(features)).to(features.dtype))

    def training_pass(self, features: Tensor, targets: Tensor, mask: Tensor | None) -> TrainingPass:
        positives, negatives = known_sides(targets, mask)
        # With unknown entries, 0 has to mean "unknown", so the negatives get a sign of their own.
        labels = positives if mask is None else _shares(positives) - _shares(negatives)
        feature_code = _code(self.feature_encoder(features))
        label_code = _code(self.label_encoder(labels.to(features.dtype)))
        alignment = (feature_code - label_code).square().sum()
        alignment = alignment + 0.5 * (_non_orthonormality(feature_code) + _non_orthonormality(label_code))
        probs = full_precision(self.decoder(label_code.to(features.dtype))).sigmoid()
        ranking = _pair_loss(probs, positives, negatives).mean()
        alignment = alignment / len(features)
        with torch.no_grad():
            logits = self.decoder(feature_code.to(features.dtype))
        logs = {"c2ae/alignment": alignment.detach(), "c2ae/ranking": ranking.detach()}
        return TrainingPass(logits, alignment + self.output_weight * ranking, logs)


def _network(widths: Sequence[int], out_features: int) -> nn.Sequential:
    network = nn.Sequential()
    for fan_in, fan_out in pairwise(widths):
        layer = nn.Linear(fan_in, fan_out)
        nn.init.uniform_(layer.weight, -0.01, 0.01)
        nn.init.uniform_(layer.bias, 0, 0.1)
        network.extend([layer, nn.LeakyReLU(0.1)])
    return network.append(glorot_linear(widths[-1], out_features, gain=4.0))


def _code(outputs: Tensor) -> Tensor:
    return full_precision(outputs).sigmoid() - 0.5


def _shares(side: Tensor) -> Tensor:
    return side / side.sum(1, keepdim=True).clamp(min=1)


def _non_orthonormality(code: Tensor) -> Tensor:
    with torch.autocast(code.device.type, enabled=False):
        return (code.T @ code - torch.eye(code.shape[1], device=code.device)).square().sum()


@dataclass(eq=False, repr=False)
class MPVAE(Head):
    """Aligns a Gaussian code of the features with one of the labels. Both feed a correlated probit.

    Args:
        latent_size: The number of latent coordinates.
        likelihood_weight: The weight of the negative log-likelihood.
        ranking_weight: The weight of the pairwise ranking loss.
        kl_weight: The weight of the divergence between the two codes.
        weight_penalty: The L2 penalty on the layers' weights, which spares biases and the covariance.
        draws: The number of Monte Carlo draws of the probit's noise for each training row.
        dropout: The share of each of the encoders' hidden layers to drop in training.
    """

    replaces_loss: ClassVar[bool] = True

    latent_size: int = bounded(50, at_least=1)
    likelihood_weight: float = bounded(0.5, at_least=0)
    ranking_weight: float = bounded(10.0, at_least=0)
    kl_weight: float = bounded(1.1, at_least=0)
    weight_penalty: float = bounded(1e-5, at_least=0)
    draws: int = bounded(100, at_least=1)
    dropout: float = bounded(0.5, at_least=0, below=1)

    def build(self, in_features: int, num_labels: int) -> None:
        feature_trunk = relu_stack([in_features, 256, 512, 256], self.dropout, glorot_linear)
        label_trunk = relu_stack([in_features + num_labels, 512, 256], self.dropout, glorot_linear)
        self.feature_encoder = GaussianEncoder(feature_trunk, self.latent_size, glorot_linear)
        self.label_encoder = GaussianEncoder(label_trunk, self.latent_size, glorot_linear)
        self.decoder = relu_stack([in_features + self.latent_size, 256, 512], linear=glorot_linear)
        self.feature_output = glorot_linear(512, num_labels)
        self.label_output = glorot_linear(512, num_labels)
        self.covariance_factor = nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_labels, num_labels)))

    def forward(self, features: Tensor) -> Tensor:
        return self._logits(
            self._decode(features, self.feature_encoder.centre(features), self.feature_output)
        )

    def training_pass(self, features: Tensor, targets: Tensor, mask: Tensor | None) -> TrainingPass:
        positives, negatives = known_sides(targets, mask)
        feature_code = self.feature_encoder(features)
        label_code = self.label_encoder(torch.cat([features, positives.to(features.dtype)], dim=1))
        noise = torch.randn_like(feature_code.mean)
        from_features = self._decode(features, feature_code.sample(noise), self.feature_output)
        from_labels = self._decode(features, label_code.sample(noise), self.label_output)

        branches = torch.stack([from_features, from_labels], dim=1)
        floats_per_row = 2 * self.draws * targets.shape[1]
        terms = map_rows(self._probit_terms, branches, positives, negatives, floats_per_row=floats_per_row)
        nll, ranking = terms.mean(0)
        kl = label_code.kl(feature_code, eps=1e-6).mean()
        weights = (layer.weight for layer in self.modules() if isinstance(layer, nn.Linear))
        squares = sum(full_precision(weight).square().sum() for weight in weights)
        objective = self.likelihood_weight * nll + self.ranking_weight * ranking + self.kl_weight * kl
        logs = {"mpvae/nll": nll.detach(), "mpvae/ranking": ranking.detach(), "mpvae/kl": kl.detach()}
        return TrainingPass(
            self._logits(from_features).detach(), objective + self.weight_penalty / 2 * squares, logs
        )

    def _decode(self, features: Tensor, latent: Tensor, output: nn.Linear) -> Tensor:
        return full_precision(output(self.decoder(torch.cat([features, latent.to(features.dtype)], dim=1))))

    def _probit_terms(self, branches: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
        """Rows x 2: the negative log-likelihood and the ranking loss, each summed over the two branches."""
        num_rows, num_labels = positives.shape
        noise = self.covariance_factor.new_empty(num_rows, 1, self.draws, num_labels).normal_()
        shifted = branches[:, :, None] + noise @ self.covariance_factor.T  # rows x branches x draws x labels
        probs = 0.5 + (1 - 1e-6) / 2 * torch.erf(shifted * math.sqrt(0.5))
        positives, negatives = positives[:, None, None], negatives[:, None, None]
        # The probability of what was seen: probs for a positive, 1 - probs for a negative, 1 for an unknown.
        likelihoods = torch.addcmul(1 - positives, probs, positives - negatives)
        nll = math.log(self.draws) - likelihoods.log().sum(3).logsumexp(2)
        ranking = _pair_loss(probs, positives, negatives).mean(2) / 5
        return torch.stack([nll.sum(1), ranking.sum(1)], dim=1)

    def _logits(self, outputs: Tensor) -> Tensor:
        """The log-odds of the probit's mean over its noise, which is the normal CDF of `standardised`."""
        standardised = outputs * (1 + self.covariance_factor.square().sum(1)).rsqrt()
        # This cubic's sigmoid is within 0.0002 of that CDF, and the cubic never saturates into ties.
        return standardised * (1.5976 + 0.070566 * standardised.square())


def _pair_loss(probs: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """The mean of exp(-5 (p - q)) over each row's pairs of a positive p and a negative q; 0 if it has none.

    The mean is a product of two means, so it costs one pass over the labels, which are the last axis.
    """
    terms = (probs * (5 * (negatives - positives))).exp()
    num_pairs = positives.sum(-1) * negatives.sum(-1)
    return (terms * positives).sum(-1) * (terms * negatives).sum(-1) / num_pairs.clamp(min=1)
