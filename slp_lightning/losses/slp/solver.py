"""How far each cell is shifted, given its hardness h: in a batch, and at the start of training.

The solvers return the shift of the wrong answer's logit, U x C, which lies between 0 and h. The gradient of a
cell's mean BCE with respect to it is the mean probability of the wrong answer.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Literal

import torch
from torch import Tensor

from slp_lightning.losses.parts import TrainingLabels, Weighting, on_host
from slp_lightning.losses.slp.cells import BatchCells, Pairs

Solver = Literal["pgd", "fixed", "bound"]

Rates = Callable[[Tensor, Tensor], Iterable[Tensor]]
"""From some cells' hardness and divisors to their rates at each step."""

OUT_OF_REACH = 1e4
"""A logit this far below 0 has a probability of exactly 0, whatever the shift."""

CACHED_ENTRIES = 2**16
"""A CPU thread solves about this many of the pairs' entries at a time, so that all steps run in its cache."""

MIN_TASKS = 256
"""It takes at least this many tasks at a time, since narrow lines are slow to copy."""

# At the start, a path takes this many steps, and a hardness is rounded to at most this far from 0.
_STEPS, _REACH = 16, 8


def pgd(batch: BatchCells, hardness: Tensor, step: float) -> Tensor:
    """floor(|h| / step) gradient steps of size `step`. A cell that has taken its steps stays put."""

    def rates(hardness: Tensor, divisors: Tensor) -> Iterator[Tensor]:
        signed_steps = (hardness / step).trunc_()
        steps = signed_steps.abs()
        units = steps.clamp(min=1).mul_(divisors).reciprocal_().mul_(step)
        # hardshrink zeroes the cells that are done, at a third of the cost of a boolean mask.
        return (signed_steps.hardshrink(taken).mul_(units) for taken in range(int(steps.max())))

    return _solve(batch, hardness, rates)


def pgd_on_host(
    logits: Tensor, targets: Tensor, mask: Tensor | None, hardness: Tensor, step: float
) -> Tensor:
    """`pgd` for a batch on an accelerator, with a line of `hardness` for every group, present or not.

    Its steps are hundreds of tiny operations, which the host does itself in less time than it would take to
    start them on the device. It has to wait for the device anyway, to count them.
    """
    known = torch.ones_like(targets) if mask is None else mask.to(targets.dtype)
    parts = (logits, targets, known, hardness)
    logits, targets, known, table = torch.cat(parts).cpu().split([len(part) for part in parts])
    pairs = Pairs.present(targets)
    batch = BatchCells(pairs, logits, targets, None if mask is None else known.bool())
    shifts = torch.zeros_like(table).index_copy_(0, pairs.lines, pgd(batch, table[pairs.lines], step))
    # Only CUDA promises to have read the host's tensor by the time that it is freed.
    return shifts.to(hardness.device, non_blocking=hardness.is_cuda)


def fixed(batch: BatchCells, hardness: Tensor, steps: int) -> Tensor:
    """`steps` gradient steps of size h / `steps`."""
    return _solve(batch, hardness, lambda hardness, divisors: repeat(hardness / (divisors * steps), steps))


def _solve(batch: BatchCells, hardness: Tensor, rates: Rates) -> Tensor:
    """The tasks do not depend on each other, so a CPU takes a block of them at a time."""
    # Entries outside the cells add nothing to the sums, with no mask inside the loop.
    wrong_logits = batch.wrong_logits.add(batch.members - 1, alpha=OUT_OF_REACH)
    if hardness.shape[1] <= MIN_TASKS or not on_host(hardness):
        return _ascend(batch.pairs, wrong_logits, rates(hardness, batch.divisors))
    width = max(CACHED_ENTRIES * torch.get_num_threads() // len(wrong_logits), MIN_TASKS)
    blocks = zip(*(table.split(width, 1) for table in (wrong_logits, hardness, batch.divisors)), strict=True)
    shifts = [_ascend(batch.pairs, logits.contiguous(), rates(*cells)) for logits, *cells in blocks]
    return torch.cat(shifts, 1)


def _ascend(pairs: Pairs, wrong_logits: Tensor, rates_by_step: Iterable[Tensor]) -> Tensor:
    """Step by step, add rate x the sum of the cell's wrong-answer probabilities."""
    shifts = wrong_logits.new_zeros(len(pairs.lines), wrong_logits.shape[1])
    for rates in rates_by_step:
        probs = pairs.from_cells(shifts).add_(wrong_logits).sigmoid_()
        shifts.addcmul_(rates, pairs.sum_by_cell(probs))
    return shifts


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
