"""SLP as it acts at the start, when each label has one logit for all rows, and so no cell has a variance."""

from collections.abc import Callable

import torch
from torch import Tensor

from slp_lightning.losses.labels import TrainingLabels
from slp_lightning.losses.parts import Weighting

_STEPS = 16
_REACH = 8


@torch.no_grad()
def negatives_by_hardness(
    hardness_of: Callable[[Tensor], Tensor], weighting: Weighting | None, labels: TrainingLabels, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Each label's negatives in a few groups of like hardness, which spares the search a C x C table.

    Args:
        hardness_of: From some lines of the table to their cells' hardness.

    Returns:
        The groups' mean hardness, and their shares of the negatives' weight: both groups x C.
    """
    masses, totals = like.new_zeros(2, 2 * _REACH + 1, labels.num_labels)
    for targets, known in labels.blocks("Finding where SLP starts"):
        targets = targets.to(like)
        weights = (1 - targets) * known.to(like) * (weighting(targets) if weighting else 1)
        (rows, lines), per_row = targets.nonzero(as_tuple=True), targets.sum(1, keepdim=True)
        hardness, pair_weights = hardness_of(lines), weights[rows] / per_row[rows]
        groups = hardness.round().clamp_(-_REACH, _REACH).long() + _REACH
        masses.scatter_add_(0, groups, pair_weights)
        totals.scatter_add_(0, groups, pair_weights * hardness)
        masses[_REACH] += (weights * (per_row == 0)).sum(0)
    masses[_REACH] += torch.finfo(masses.dtype).eps  # For a label that has no negative.
    return (totals / masses).nan_to_num_(0), masses / masses.sum(0)


def even_shifts(wrong_logits: Tensor, hardness: Tensor) -> Tensor:
    """Where the path of `pgd` and `fixed` ends, for cells whose rows all have the same logit."""
    shifts = torch.zeros_like(hardness)
    for _ in range(_STEPS):
        shifts += hardness / _STEPS * (wrong_logits + shifts).sigmoid()
    return shifts
