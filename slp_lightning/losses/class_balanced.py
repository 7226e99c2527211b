"""Class-balanced weighting."""

from torch import Tensor

from slp_lightning.losses.checks import number
from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.parts import Weighting


class ClassBalanced(Weighting):
    """Weight a label by (1 - beta) / (1 - beta^n_c), one over its effective count (Cui et al. 2019).

    Args:
        beta: 0 weights all labels alike; near 1, weights approach 1 / n_c.
    """

    weights: Tensor

    def __init__(self, beta: float = 0.9) -> None:
        super().__init__()
        self.beta = number(self, "beta", beta, at_least=0, below=1)

    def setup(self, labels: TrainingLabels) -> None:
        self.register_constant("weights", (1 - self.beta) / (1 - self.beta**labels.clamped_counts))

    def forward(self, targets: Tensor) -> Tensor:
        return self.weights
