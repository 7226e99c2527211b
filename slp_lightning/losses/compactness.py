"""A penalty that draws each label's logits together: the "compactness" of the SLP paper's analysis."""

from torch import Tensor

from slp_lightning.losses.checks import number
from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.parts import BaseLoss, Perturbation


class Compactness(Perturbation):
    """Add k / 2N (u - m)^2 to each entry's loss, where N is the number of training rows.

    m is the batch's mean logit of the label's positives, or of its negatives, whichever the entry is among.
    It is meant for a linear model on texts whose labels have no useful names.

    Args:
        k: The strength.
    """

    factor: float

    def __init__(self, k: float = 100.0) -> None:
        super().__init__()
        self.k = number(self, "k", k, at_least=0)

    def setup(self, labels: TrainingLabels) -> None:
        self.factor = self.k / (2 * labels.positives.shape[0])

    def forward(self, base: BaseLoss, logits: Tensor, targets: Tensor) -> Tensor:
        # An unknown entry arrives as a negative with a logit of exactly 0, and must not move the mean.
        negatives = (1 - targets) * (logits != 0)
        positive_means, negative_means = (
            (logits * side).sum(0) / side.sum(0).clamp(min=1) for side in (targets, negatives)
        )
        gaps = logits - positive_means.where(targets > 0, negative_means)
        return base(logits, targets) + self.factor * gaps.square()
