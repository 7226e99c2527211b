"""The zero-bounded log-sum-exp pairwise ranking loss."""

from torch import Tensor
from torch.nn.functional import softplus

from slp_lightning.losses.parts import RankingLoss


class ZLPR(RankingLoss):
    """log(1 + sum of exp(z) over a row's negatives) + log(1 + sum of exp(-z) over its positives).

    Averaged over rows (Su et al. 2022).
    """

    def forward(self, logits: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
        positives, negatives = self.sides(logits, targets, mask)
        losses = softplus(positives.logsumexp(1)) + softplus(negatives.logsumexp(1))
        return losses.sum() / max(len(losses), 1)
