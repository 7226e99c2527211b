"""Class-level logit perturbation: one bound for each label, where SLP has one for each pair of labels."""

import numpy as np
from torch import Tensor

from slp_lightning.losses.checks import number
from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.parts import BaseLoss, Perturbation


class ClassLevelPerturbation(Perturbation):
    """Signed bounds: -(eps + delta_eps n_c / n_max) on the head, eps + delta_eps n_min / n_c on the tail.

    Args:
        head_share: The share of the labels, most frequent first, that count as the head.
        eps: The part of the bound that all labels have.
        delta_eps: The part that grows towards the most frequent and the rarest label.
    """

    is_entrywise = True
    bounds: Tensor

    def __init__(self, head_share: float = 1 / 3, eps: float = 0.1, delta_eps: float = 1.0) -> None:
        super().__init__()
        self.head_share = number(self, "head_share", head_share, at_least=0, at_most=1)
        self.eps = number(self, "eps", eps, at_least=0)
        self.delta_eps = number(self, "delta_eps", delta_eps, at_least=0)

    def setup(self, labels: TrainingLabels) -> None:
        counts = labels.clamped_counts
        head = np.argsort(-labels.label_counts, kind="stable")[: round(self.head_share * len(counts))]
        bounds = self.eps + self.delta_eps * counts.min() / counts
        bounds[head] = -(self.eps + self.delta_eps * counts[head] / counts.max())
        self.register_constant("bounds", bounds)


class LPL(ClassLevelPerturbation):
    """Move each logit along its gradient, so that tail labels get harder and head labels easier.

    z = u + bound_c (sigmoid(u) - y), with no gradient through the added term (Li et al. 2022).
    """

    def forward(self, base: BaseLoss, logits: Tensor, targets: Tensor) -> Tensor:
        return base(logits + self.bounds * (logits.detach().sigmoid() - targets), targets)


class LPLE(ClassLevelPerturbation):
    """Lower all logits of a tail label and raise those of a head label: z = u - bound_c.

    This is our reconstruction of the multi-label loss of Li et al. (2023), whose definition we did not have.
    """

    def forward(self, base: BaseLoss, logits: Tensor, targets: Tensor) -> Tensor:
        return base(logits - self.bounds, targets)
