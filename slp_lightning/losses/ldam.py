"""Label-distribution-aware margins."""

from torch import Tensor

from slp_lightning.losses.checks import number
from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.parts import BaseLoss, Perturbation


class LDAM(Perturbation):
    """Lower a positive's logit by a margin proportional to n_c^(-1/4): the binary form of Cao et al. (2019).

    Args:
        max_margin: The margin of the rarest label.
    """

    is_entrywise = True
    margins: Tensor

    def __init__(self, max_margin: float = 0.5) -> None:
        super().__init__()
        self.max_margin = number(self, "max_margin", max_margin, at_least=0)

    def setup(self, labels: TrainingLabels) -> None:
        counts = labels.clamped_counts
        self.register_constant("margins", self.max_margin * (counts.min() / counts) ** 0.25)

    def forward(self, base: BaseLoss, logits: Tensor, targets: Tensor) -> Tensor:
        return base(logits - self.margins * targets, targets)
