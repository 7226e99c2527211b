"""Binary cross-entropy."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from slp_lightning.losses.parts import BaseLoss


class BCE(BaseLoss):
    """Binary cross-entropy: softplus(z) - y z."""

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(logits, targets, reduction="none")
