"""Asymmetric loss."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from slp_lightning.losses.checks import number
from slp_lightning.losses.parts import BaseLoss


class ASL(BaseLoss):
    """-y (1 - p)^gamma_pos log p - (1 - y) q^gamma_neg log(1 - q), q = max(p - margin, 0).

    No gradient flows through the powers (Ridnik et al. 2021).

    Args:
        gamma_pos: How strongly easy positives are played down.
        gamma_neg: How strongly easy negatives are played down.
        margin: Negatives with a probability below this add no loss.
    """

    def __init__(self, gamma_pos: float = 0.0, gamma_neg: float = 4.0, margin: float = 0.05) -> None:
        super().__init__()
        self.gamma_pos = number(self, "gamma_pos", gamma_pos, at_least=0)
        self.gamma_neg = number(self, "gamma_neg", gamma_neg, at_least=0)
        self.margin = number(self, "margin", margin, at_least=0, below=1)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        probs = logits.detach().sigmoid()
        log_rejection = logsigmoid(-logits)
        if self.margin > 0:
            log_margin = logits.new_full((), math.log(self.margin))
            log_rejection = torch.logaddexp(log_rejection, log_margin).clamp(max=0)
        positive = (1 - probs).pow(self.gamma_pos) * logsigmoid(logits)
        negative = (probs - self.margin).clamp(min=0).pow(self.gamma_neg) * log_rejection
        return -(targets * positive + (1 - targets) * negative)
