"""Diagonal Gaussians over a latent space, which DELA, MPVAE and PACA all encode their inputs as."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from slp_lightning.models.heads.layers import full_precision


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
    """A trunk with outputs of size `width`, then a linear layer each for the mean and the log-variance."""

    def __init__(
        self,
        trunk: nn.Module,
        width: int,
        latent_size: int,
        linear: Callable[[int, int], nn.Linear] = nn.Linear,
    ) -> None:
        super().__init__()
        self.trunk = trunk
        self.mean = linear(width, latent_size)
        self.log_variance = linear(width, latent_size)

    def forward(self, inputs: Tensor) -> Gaussian:
        hidden = self.trunk(inputs)
        return Gaussian(full_precision(self.mean(hidden)), full_precision(self.log_variance(hidden)))

    def centre(self, inputs: Tensor) -> Tensor:
        """The mean alone, which is all that prediction needs."""
        return self.mean(self.trunk(inputs))
