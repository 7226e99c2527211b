"""The two-way multi-label loss."""

from torch import Tensor
from torch.nn.functional import softplus

from slp_lightning.losses.checks import number
from slp_lightning.losses.parts import RankingLoss


class TwoWay(RankingLoss):
    """Rank positives above negatives, both within each row and within each label (Kobayashi 2023).

    The loss is the mean of g over the rows that have a positive, plus its mean over such columns of the
    batch. With Tp and Tn the temperatures,

        g = softplus(Tn logsumexp(z / Tn over negatives) + Tp logsumexp(-z / Tp over positives))

    A constant added to all logits changes nothing, so thresholds must be tuned.

    Args:
        pos_temperature: How evenly the positives share the gradient; near 0, the worst one takes it all.
        neg_temperature: The same for the negatives.
    """

    def __init__(self, pos_temperature: float = 4.0, neg_temperature: float = 1.0) -> None:
        super().__init__()
        self.pos_temperature = number(self, "pos_temperature", pos_temperature, above=0)
        self.neg_temperature = number(self, "neg_temperature", neg_temperature, above=0)

    def forward(self, logits: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
        positives, negatives = self.sides(logits, targets, mask)

        def along(dim: int) -> Tensor:
            worst_positive = self.pos_temperature * (positives / self.pos_temperature).logsumexp(dim)
            worst_negative = self.neg_temperature * (negatives / self.neg_temperature).logsumexp(dim)
            with_positive = targets.bool().any(dim).sum()
            return softplus(worst_positive + worst_negative).sum() / with_positive.clamp(min=1)

        return along(1) + along(0)
