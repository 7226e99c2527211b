"""DELA: label-specific features by dual perturbation (Hang and Zhang, ICML 2022). See docs/dela.md.

The encoder is features -> 256 -> 512 -> 256, and the decoder [features ; latent] -> 256 -> 512. The gates'
log-odds are a shared affine map of a learnt labels x coordinates table.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from slp_lightning.errors import InputError
from slp_lightning.models.heads.base import Head, TrainingPass
from slp_lightning.models.heads.checks import require_dropout, require_non_negative, require_positive
from slp_lightning.models.heads.dela_decoder import perturbed_logits
from slp_lightning.models.heads.gaussian import Gaussian, GaussianEncoder
from slp_lightning.models.heads.layers import full_precision, he_linear, relu_stack


class ConcreteGates(nn.Module):
    """For each label and coordinate, a random gate that is 1 (non-informative: full noise) or `floor`."""

    def __init__(
        self, num_labels: int, latent_size: int, temperature: float, floor: float, lr_factor: float
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.floor = floor
        self.lr_factor = lr_factor
        self.table = nn.Parameter(torch.empty(num_labels, latent_size).uniform_(-10, 10))
        self.mixer = nn.Linear(latent_size, latent_size)
        nn.init.constant_(self.mixer.bias, 2.0)

    def log_odds(self) -> Tensor:
        """Labels x coordinates: the log-odds that a gate is 1."""
        return full_precision(self.mixer(self.table))

    def forward(self) -> Tensor:
        """One draw of all gates. The values are hard, and the gradient is that of the relaxed draw."""
        log_odds = self.log_odds()
        logistic_noise = torch.rand_like(log_odds).logit(eps=torch.finfo(log_odds.dtype).eps)
        relaxed = torch.sigmoid((log_odds + logistic_noise) / self.temperature)
        hard = torch.ones_like(relaxed).where(relaxed > 0.5, self.floor)
        return hard + (relaxed - relaxed.detach())


class DELA(Head):
    """Learns which latent coordinates say nothing about each label, and drowns them in noise while training.

    Prediction uses no noise, and is an ordinary MLP. The method's objective needs a loss with
    `reduction: sum_labels`; a mean over the labels makes `beta` too strong by their number.

    Args:
        beta: The weight of the KL term, which keeps the noise from shrinking to nothing.
        latent_size: The number of latent coordinates.
        dropout: The share of each of the encoder's hidden layers to drop in training.
        gate_lr_factor: The gates train at this multiple of the learning rate.
        temperature: The temperature of the gates' concrete relaxation.
        gate_floor: The share of the noise that an informative coordinate still gets.
    """

    label_axes: ClassVar[dict[str, int]] = {"gates.table": 0, "output.weight": 0, "output.bias": 0}

    def __init__(
        self,
        beta: float = 1.0,
        latent_size: int = 50,
        dropout: float = 0.0,
        gate_lr_factor: float = 1.0,
        temperature: float = 2 / 3,
        gate_floor: float = 0.5,
    ) -> None:
        super().__init__()
        require_non_negative(beta=beta, gate_lr_factor=gate_lr_factor)
        require_positive(latent_size=latent_size, temperature=temperature)
        require_dropout(dropout)
        if not 0 < gate_floor < 1:
            raise InputError(f"DELA's gate_floor must be above 0 and below 1, but is {gate_floor}.")
        self.beta = beta
        self.latent_size = latent_size
        self.dropout = dropout
        self.gate_lr_factor = gate_lr_factor
        self.temperature = temperature
        self.gate_floor = gate_floor

    def build(self, in_features: int, num_labels: int) -> None:
        trunk = relu_stack([in_features, 256, 512, 256], self.dropout)
        self.encoder = GaussianEncoder(trunk, 256, self.latent_size)
        self.gates = ConcreteGates(
            num_labels, self.latent_size, self.temperature, self.gate_floor, self.gate_lr_factor
        )
        self.decoder1 = he_linear(in_features + self.latent_size, 256)
        self.decoder2 = he_linear(256, 512)
        self.output = nn.Linear(512, num_labels)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self._first_layer(features, self.encoder.centre(features)).relu_()
        return self.output(self.decoder2(hidden).relu_())

    def training_pass(self, features: Tensor, targets: Tensor, mask: Tensor | None) -> TrainingPass:
        latent = self.encoder(features)
        gates = self.gates()
        logits = self.output.bias + perturbed_logits(
            clean=self._first_layer(features, latent.mean),
            noise=latent.scale * torch.randn_like(latent.mean),
            gates=gates,
            weight1=self.decoder1.weight[:, -self.latent_size :],
            weight2=self.decoder2.weight,
            bias2=self.decoder2.bias,
            heads=self.output.weight,
        )
        kl = gated_kl(latent, gates)
        logs = {
            "dela/noise_scale": latent.scale.detach().mean(),
            "dela/gate_probability": self.non_informative_scores().mean(),
            "dela/kl": kl.detach(),
        }
        return TrainingPass(logits, self.beta * kl, logs)

    @torch.no_grad()
    def non_informative_scores(self) -> Tensor:
        """Labels x latent coordinates: the probability that the label treats the coordinate as noise."""
        return self.gates.log_odds().sigmoid()

    def _first_layer(self, features: Tensor, mean: Tensor) -> Tensor:
        return self.decoder1(torch.cat([features, mean.to(features.dtype)], dim=1))


def gated_kl(latent: Gaussian, gates: Tensor) -> Tensor:
    """KL(N(mean_i, gates_k^2 variance_i) || N(0, I)), averaged over rows i and labels k, factorised."""
    of_rows = (latent.mean.square() - latent.log_variance - 1).mean(0)
    of_both = latent.log_variance.exp().mean(0) * gates.square().mean(0)
    of_labels = -2 * (gates + 1e-6).log().mean(0)
    return 0.5 * (of_rows + of_both + of_labels).sum()
