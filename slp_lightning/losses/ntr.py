"""Negative-tolerant regularisation."""

from scipy.special import logit
from torch import Tensor

from slp_lightning.losses.checks import number
from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.parts import BaseLoss, Perturbation


class NTR(Perturbation):
    """Shift logits by the label's prior, and let go of negatives once they are right (Wu et al. 2020).

    z = u - kappa log(N / n_c - 1). A negative's z is multiplied by `neg_scale`, and its loss divided by it.

    Args:
        kappa: How much of the prior's log-odds is added.
        neg_scale: How sharply a negative's gradient falls off below 0.
    """

    is_entrywise = True
    shifts: Tensor

    def __init__(self, kappa: float = 0.05, neg_scale: float = 2.0) -> None:
        super().__init__()
        self.kappa = number(self, "kappa", kappa, at_least=0)
        self.neg_scale = number(self, "neg_scale", neg_scale, above=0)

    def setup(self, labels: TrainingLabels) -> None:
        self.register_constant("shifts", self.kappa * logit(labels.priors))

    def forward(self, base: BaseLoss, logits: Tensor, targets: Tensor) -> Tensor:
        scales = targets + (1 - targets) * self.neg_scale
        return base((logits + self.shifts) * scales, targets) / scales
