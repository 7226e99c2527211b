"""Where a loss would have a model begin that knows nothing yet."""

import math

import torch
from torch import Tensor

from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.parts import EntryLosses, Weighting

_REACH = 20.0
_HALVINGS = 24


def resting_logits(
    entry_losses: EntryLosses, weighting: Weighting | None, labels: TrainingLabels, like: Tensor
) -> Tensor:
    """For each label, the one logit for all its rows at which the loss has no gradient.

    Args:
        entry_losses: From logits and targets of 2 x C, a positive above a negative, to their losses.
        like: A tensor whose type and device the loss works with.
    """
    masses = _masses(weighting, labels, like)
    targets = like.new_tensor([[1.0], [0.0]]).expand_as(masses)
    logits, step = like.new_zeros(labels.num_labels), _REACH
    with torch.enable_grad():
        for _ in range(_HALVINGS):
            probe, step = logits.clone().requires_grad_(), step / 2
            losses = entry_losses(probe.expand_as(masses), targets)
            (gradient,) = torch.autograd.grad((losses * masses).sum(), probe)
            logits = logits - step * gradient.sign()
    # ASL never comes to rest for a label on nearly all rows, so none goes past the most extreme log-odds.
    limit = math.log(2 * labels.positives.shape[0] + 1)
    return logits.clamp(-limit, limit)


@torch.no_grad()
def _masses(weighting: Weighting | None, labels: TrainingLabels, like: Tensor) -> Tensor:
    """2 x C: the weight of each label's positives and negatives. Half a row more keeps the logits finite."""
    counts = torch.stack([like.new_tensor(labels.label_counts), like.new_tensor(labels.negative_counts)])
    if weighting is None:
        return counts + 0.5
    totals = torch.zeros_like(counts)
    for targets, known in labels.blocks("Finding where the loss starts"):
        targets = targets.to(like)
        weights = weighting(targets) * known.to(like)
        totals += torch.stack([(weights * targets).sum(0), (weights * (1 - targets)).sum(0)])
    # A side with no row takes the mean weight of the other.
    means = (totals / counts).where(counts > 0, totals.sum(0) / counts.sum(0).clamp(min=1))
    return means * (counts + 0.5)
