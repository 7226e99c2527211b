"""How far each cell of a batch is pushed, given its hardness h.

All three return the shift of the wrong answer's logit, U x C, which lies between 0 and h. The gradient of a
cell's mean BCE with respect to it is the mean probability of the wrong answer.
"""

from collections.abc import Iterable
from itertools import repeat
from typing import Literal

import torch
from torch import Tensor

from slp_lightning.losses.slp.statistics import BatchCells

Solver = Literal["pgd", "fixed", "bound"]

OUT_OF_REACH = 1e4
"""A logit this far below 0 has a probability of exactly 0, whatever the shift."""


def pgd(batch: BatchCells, hardness: Tensor, step: float) -> Tensor:
    """floor(|h| / step) gradient steps of size `step`. A cell that has taken its steps stays put."""
    signed_steps = (hardness / step).trunc_()
    steps = signed_steps.abs()
    units = steps.clamp(min=1).mul_(batch.divisors).reciprocal_().mul_(step)
    # hardshrink zeroes the cells that are done, at a third of the cost of a boolean mask.
    return _ascend(batch, (signed_steps.hardshrink(taken).mul_(units) for taken in range(int(steps.max()))))


def fixed(batch: BatchCells, hardness: Tensor, steps: int) -> Tensor:
    """`steps` gradient steps of size h / `steps`."""
    return _ascend(batch, repeat(hardness / (batch.divisors * steps), steps))


def bound(hardness: Tensor) -> Tensor:
    """The end of the interval."""
    return hardness.clone()


def _ascend(batch: BatchCells, rates_by_step: Iterable[Tensor]) -> Tensor:
    """Step by step, add rate x the sum of the cell's wrong-answer probabilities."""
    pairs = batch.pairs
    # Entries outside the cells add nothing to the sums, with no mask inside the loop.
    wrong_logits = batch.wrong_logits.add(batch.members - 1, alpha=OUT_OF_REACH)
    shifts = torch.zeros_like(batch.sizes)
    for rates in rates_by_step:
        probs = pairs.from_cells(shifts).add_(wrong_logits).sigmoid_()
        shifts.addcmul_(rates, pairs.sum_by_cell(probs))
    return shifts
