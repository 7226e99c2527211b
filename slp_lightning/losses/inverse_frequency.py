"""Re-weighting by inverse label frequency."""

from torch import Tensor

from slp_lightning.losses.checks import number
from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.parts import Weighting


class InverseFrequency(Weighting):
    """Weight a label by (N / n_c)^power, divided by the largest such weight: the "RW" baseline.

    Args:
        power: 0 weights all labels alike, and 1 in inverse proportion to their counts.
    """

    weights: Tensor

    def __init__(self, power: float = 0.5) -> None:
        super().__init__()
        self.power = number(self, "power", power, at_least=0)

    def setup(self, labels: TrainingLabels) -> None:
        self.register_constant("weights", (labels.priors.min() / labels.priors) ** self.power)

    def forward(self, targets: Tensor) -> Tensor:
        return self.weights
