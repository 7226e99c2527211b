"""Logit compensation."""

from torch import Tensor, nn

from slp_lightning.losses.checks import number
from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.parts import BaseLoss, Perturbation


class LC(Perturbation):
    """Learn a scale and a shift for each label's positives, and for its negatives (Guo and Wang 2021).

    The parameters are made by `setup`, so build the optimiser after it.

    Args:
        lr_factor: The parameters' learning rate, as a multiple of the model's. They see the targets, so at
            full speed they would lower the loss with no help from the network.
    """

    def __init__(self, lr_factor: float = 0.1) -> None:
        super().__init__()
        self.lr_factor = number(self, "lr_factor", lr_factor, at_least=0)

    def setup(self, labels: TrainingLabels) -> None:
        self.pos_scale = nn.Parameter(self._placement.new_ones(labels.num_labels))
        self.pos_shift = nn.Parameter(self._placement.new_zeros(labels.num_labels))
        self.neg_scale = nn.Parameter(self._placement.new_ones(labels.num_labels))
        self.neg_shift = nn.Parameter(self._placement.new_zeros(labels.num_labels))

    def forward(self, base: BaseLoss, logits: Tensor, targets: Tensor) -> Tensor:
        positives = self.pos_scale * logits + self.pos_shift
        negatives = self.neg_scale * logits + self.neg_shift
        return base(positives.where(targets.bool(), negatives), targets)
