"""Focal loss."""

import math

from torch import Tensor
from torch.nn.functional import softplus, threshold

from slp_lightning.losses.checks import number
from slp_lightning.losses.parts import BaseLoss

# Smaller losses get no gradient. Theirs would soon be denormal numbers, which slow a CPU's backward pass.
NEGLIGIBLE_LOSS = 1e-20


class Focal(BaseLoss):
    """scale (1 - p_t)^gamma BCE, where p_t is the probability of the right answer (Lin et al. 2017).

    Args:
        gamma: How strongly entries that are already right are played down; 0 gives BCE.
        scale: A constant factor.
    """

    def __init__(self, gamma: float = 2.0, scale: float = 1.0) -> None:
        super().__init__()
        self.gamma = number(self, "gamma", gamma, at_least=0)
        self.scale = number(self, "scale", scale, above=0)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        lowest = math.log(NEGLIGIBLE_LOSS) / (self.gamma + 1)
        wrong_logits = threshold(logits * (1 - 2 * targets), lowest, lowest)
        return self.scale * wrong_logits.sigmoid().pow(self.gamma) * softplus(wrong_logits)
