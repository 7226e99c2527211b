"""SLP as a part of a loss."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from slp_lightning.errors import InputError
from slp_lightning.losses.parts import (
    BaseLoss,
    EntryLosses,
    Perturbation,
    TrainingLabels,
    Weighting,
    checked_batch,
    hard_targets,
    on_host,
)
from slp_lightning.losses.slp import solver as solvers
from slp_lightning.losses.slp.cells import POSITIVES, BatchCells, Pairs, as_matrix, as_table, should_pad
from slp_lightning.losses.slp.coefficients import Characteristic, Coefficients, fixed_characteristics, mixes
from slp_lightning.losses.slp.solver import Solver, even_shifts, negatives_by_hardness
from slp_lightning.utils.settings import bounded, check_choice, check_fields

_METHOD_BEHIND = {"cof": "coefficient", "eta": "threshold", "hardness": "bound", "bounds": "bound"}


@dataclass(frozen=True)
class _Step:
    """What the last update found. `active`, `hardness` and `shifts` are U x C, for the lines in `pairs`."""

    targets: Tensor
    pairs: Pairs
    eta: Tensor
    active: Tensor
    hardness: Tensor
    shifts: Tensor


@dataclass(eq=False, repr=False)
class SLP(Perturbation):
    """Subclass-wise logit perturbation (Zhu, Wu and Su 2024).

    In each label's binary task, the positives and the negatives that have each other label are *cells*, and
    each gets its own shift in training. Rare, high-variance and often co-occurring cells are made harder.
    Call `update` on each batch before the loss, or let `SLPCallback` do it. For a variant of the method,
    override `coefficient`, `threshold` or `bound`.

    The matrix properties are C x C, with a row for each task and the positives on the diagonal. They are
    built when asked for, and are 0 in cells that the training set leaves empty.

    Args:
        delta_eps: The strength: the bounds are proportional to it, and 0 turns SLP off.
        v: Left out, cells above the mean coefficient get harder: SLP(M). From 0 to 5, the threshold lies v
            fifths of the way from the highest coefficient to the lowest: SLP(V).
        solver: `pgd` is the paper's algorithm. `fixed` follows the same path in `steps` steps, and is
            faster. `bound` shifts each cell by its whole bound.
        alpha: The weight of proportion in a negative cell's coefficient.
        beta: The share of the remaining weight that goes to variance rather than co-occurrence.
        floor: Lower coefficients are raised to this, so that their logarithm is finite.
        relax: A factor on the bounds of the cells below the threshold, which get easier. With 0 none does, as
            in the paper's equation 22. Its Algorithm 1 has 1, which cost mAP and F1 in our runs.
        log_proportion: Use the logarithm of the proportion, so that the rarest cells do not flatten the rest.
        step: The step size of `pgd`.
        steps: The number of steps of `fixed`.
        characteristics: What the coefficients are made of. Leave some out for an ablation.
        unbiased_variance: Count a batch with m rows in a cell as m - 1. The paper counts m, which
            understates the variance of rare cells.
    """

    delta_eps: float = bounded(3.0, at_least=0)
    v: float | None = bounded(None, at_least=0, at_most=5)
    solver: Solver = "pgd"
    alpha: float = bounded(1 / 3, at_least=0, at_most=1)
    beta: float = bounded(0.5, at_least=0, at_most=1)
    floor: float = bounded(0.01, above=0, below=1)
    relax: float = bounded(0.0, at_least=0)
    log_proportion: bool = False
    step: float = bounded(0.1, above=0)
    steps: int = bounded(8, at_least=1)
    characteristics: Sequence[Characteristic] = ("proportion", "variance", "cooccurrence")
    unbiased_variance: bool = False

    def __post_init__(self) -> None:
        super().__init__()
        check_fields(self)
        if isinstance(self.characteristics, str):
            raise InputError(f"SLP got characteristics={self.characteristics!r}: give a list of names.")
        self.characteristics = tuple(self.characteristics)
        for name in self.characteristics:
            check_choice(self, "characteristics", name, get_args(Characteristic))
        self._mixes = mixes(self.alpha, self.beta, self.characteristics)
        if not any(self._mixes[0]):
            raise InputError(
                f"SLP got characteristics={list(self.characteristics)} with alpha={self.alpha:g} and "
                f"beta={self.beta:g}, which leaves nothing with a weight: keep a characteristic that has one."
            )
        self.coefficients: Coefficients | None = None
        self._last: _Step | None = None
        self._fresh = False
        # Our own formulas are worked out for a batch's lines alone. A subclass's get the whole matrices.
        self._is_variant = (
            type(self).coefficient is not SLP.coefficient or type(self).threshold is not SLP.threshold
        )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _METHOD_BEHIND.keys() & vars(cls):
            raise InputError(
                f"{cls.__name__} overrides `{name}`, which only reports what SLP does. To change the loss, "
                f"override the method `{_METHOD_BEHIND[name]}`."
            )

    def coefficient(self, proportion: Tensor, variance: Tensor, cooccurrence: Tensor) -> Tensor:
        """The C x C coefficients, from the three characteristics: each C x C, and scaled to [0, 1]."""
        negatives, positives = (
            mix.proportion * proportion + mix.variance * variance + mix.cooccurrence * cooccurrence
            for mix in self._mixes
        )
        return negatives.diagonal_scatter(positives.diagonal())

    def threshold(self, cof: Tensor) -> Tensor:
        """eta, a scalar, from a vector of the live cells' coefficients."""
        return cof.mean() if self.v is None else cof.amax().lerp(cof.amin(), self.v / 5)

    def bound(self, cof: Tensor, eta: Tensor) -> Tensor:
        """h, entry by entry: how far a cell's logits may move towards the wrong answer, or away if below 0.

        `cof` holds any of the coefficients, in any shape. It and `eta` are already raised to `floor`.
        """
        return leaky_relu((cof / eta).log() * self.delta_eps, self.relax)

    def setup(self, labels: TrainingLabels) -> None:
        self.coefficients, self._last, self._fresh = None, None, False
        self._labels = labels
        blocks = fixed_characteristics(labels, self.log_proportion)
        like = self._placement.new_empty(labels.num_labels)
        self.coefficients = Coefficients(blocks, self._mixes, self.unbiased_variance, like)
        if self._is_variant:
            matrices = torch.stack([self.scaled_proportion, self.scaled_cooccurrence])
            self.register_buffer("_fixed_matrices", matrices, persistent=False)

    @torch.no_grad()
    def update(self, logits: Tensor, targets: Tensor, mask: Tensor | None = None) -> None:
        """Add a batch to the statistics, and find its shifts for the next call of the loss.

        The arguments are those of the loss. In evaluation mode this does nothing.
        """
        if not self.training:
            if logits.requires_grad:
                warnings.warn(
                    "SLP is off, as its loss is in evaluation mode. To train, call loss.train().",
                    stacklevel=3,
                )
            return
        coefficients = self._set_up()
        logits, targets, mask = checked_batch(logits, targets, mask, self._labels.num_labels)
        if not len(logits):
            raise InputError("SLP.update got a batch with no rows: give at least one.")
        logits, hard = logits.to(self._placement.dtype), hard_targets(targets).to(self._placement.dtype)

        padded = should_pad(hard)
        pairs = Pairs.padded(hard) if padded else Pairs.present(hard)
        batch = BatchCells(pairs, logits, hard, mask)
        cof, live, eta = coefficients.add(batch, self.v)
        if self._is_variant:
            cof, eta = as_table(self.cof)[pairs.lines], self.eta
        active = live.mul_(batch.sizes.clamp(max=1))
        hardness = self._hardness(cof, eta) * active
        if self.solver == "bound":
            shifts = hardness.clone()
        elif self.solver == "fixed":
            shifts = solvers.fixed(batch, hardness, self.steps)
        elif padded:
            shifts = solvers.pgd_on_host(logits, hard, mask, hardness, self.step)
        else:
            shifts = solvers.pgd(batch, hardness, self.step)
        shifts[POSITIVES].mul_(-1)
        self._last = _Step(targets, pairs, eta, active, hardness, shifts)
        self._fresh = True

    def forward(self, base: BaseLoss, logits: Tensor, targets: Tensor) -> Tensor:
        if self._last is None or not self._fresh or not _same_batch(self._last.targets, targets):
            raise InputError(
                "SLP has no shifts for this batch: give the Trainer an SLPCallback, or "
                "call slp.update(logits, targets, mask) before each training call of the loss, with the same "
                "arguments. To validate, call loss.eval() first."
            )
        self._fresh = False
        # The negative pairs carry the positives too: an entry that is alike in all of them is its own mean.
        pairs, shifts = self._last.pairs, self._last.shifts
        rows, slots = pairs.rows[: -len(logits)], pairs.slots[: -len(logits)]
        is_positive = hard_targets(targets).to(shifts.dtype).index_select(0, rows)
        pair_shifts = shifts.index_select(0, slots).lerp_(shifts[POSITIVES], is_positive)
        shifted = logits.index_select(0, rows) + pair_shifts
        losses = base(shifted, targets.index_select(0, rows).to(shifted.dtype)) * pairs.shares
        return losses.new_zeros(logits.shape).index_add_(0, rows, losses)

    def at_start(self, base: BaseLoss, weighting: Weighting | None, labels: TrainingLabels) -> EntryLosses:
        fixed, eta = self._set_up().fixed, self.eta
        cof = as_table(self.cof) if self._is_variant else fixed  # No cell has a variance yet.

        def hardness_of(lines: Tensor | slice) -> Tensor:
            return self._hardness(cof[lines], eta).where(fixed[lines] >= 0, 0)

        negatives, shares = negatives_by_hardness(hardness_of, weighting, labels, fixed)
        hardness = torch.cat([hardness_of(slice(POSITIVES, None)), negatives])

        def losses(logits: Tensor, targets: Tensor) -> Tensor:
            sides = [0] + [1] * len(negatives)
            logits, targets, signs = logits[sides], targets[sides], 1 - 2 * targets[sides]
            shifts = hardness if self.solver == "bound" else even_shifts(signs * logits.detach(), hardness)
            values = base(logits + signs * shifts, targets)
            return torch.stack([values[0], (values[1:] * shares).sum(0)])

        return losses

    def summary(self, groups: Mapping[str, Sequence[int]] | None = None) -> dict[str, Tensor]:
        """Means over the live cells that had rows in the last batch, for logging; empty before the first.

        `eta` is the threshold, `harder_share` the share of cells above it, and `positive_shift` and
        `negative_shift` the mean shift of the positive and of the negative cells. Each group of labels adds
        `GROUP/bound`, the mean size of its tasks' bounds, and `GROUP/shift`, the mean shift of its positives.
        """
        if (last := self._last) is None:
            return {}

        def mean(table: Tensor, cells: Any) -> Tensor:
            return table[cells].sum() / last.active[cells].sum().clamp(min=1)

        values = {
            "eta": last.eta,
            "harder_share": mean(last.hardness > 0, ...),
            "positive_shift": mean(last.shifts, POSITIVES),
            "negative_shift": mean(last.shifts, slice(POSITIVES)),
        }
        for group, labels in (groups or {}).items():
            if len(labels):
                values[f"{group}/bound"] = mean(last.hardness.abs(), (..., list(labels)))
                values[f"{group}/shift"] = mean(last.shifts, (POSITIVES, list(labels)))
        return values

    @property
    def cof(self) -> Tensor:
        """The coefficients, from 0 to 1: the weighted sum of the three scaled characteristics."""
        if not self._is_variant:
            return as_matrix(self._set_up().table())
        variance, (proportion, cooccurrence) = self.scaled_variance, self.get_buffer("_fixed_matrices")
        return self.coefficient(proportion, variance, cooccurrence).where(self.live, 0)

    @property
    def eta(self) -> Tensor:
        """The threshold, a scalar: cells with a higher coefficient are made harder."""
        if self._is_variant and (live := self.live).any():
            return torch.as_tensor(self.threshold(self.cof[live])).to(self._placement)
        return self._set_up().eta(self.v)

    @property
    def hardness(self) -> Tensor:
        """h, from `bound`: above 0 where a cell is made harder, below 0 where easier."""
        return self._hardness(self.cof, self.eta) * self.live

    @property
    def bounds(self) -> Tensor:
        """The paper's signed bounds: -h on the diagonal and h off it. A shift lies between 0 and these."""
        bounds = self.hardness
        bounds.diagonal().neg_()
        return bounds

    @property
    def shifts(self) -> Tensor:
        """What the last update added to each cell's logits; 0 for cells with no row in that batch."""
        table = torch.zeros_like(self._set_up().fixed)
        if self._last is not None:
            table[self._last.pairs.lines.to(table.device)] = self._last.shifts.to(table)
        return as_matrix(table)

    @property
    def live(self) -> Tensor:
        """True for the cells that have a coefficient."""
        return as_matrix(self._set_up().fixed >= 0)

    @property
    def variance(self) -> Tensor:
        """The running variance of each task's logit over each cell's rows."""
        return as_matrix(self._set_up().variance.values)

    @property
    def scaled_variance(self) -> Tensor:
        """The variance, scaled to [0, 1]."""
        return as_matrix(self._set_up().variance.scaled())

    @property
    def scaled_proportion(self) -> Tensor:
        """The task's negatives over the cell's size, or the logarithm of that, scaled to [0, 1]."""
        return self._fixed_characteristic(0)

    @property
    def scaled_cooccurrence(self) -> Tensor:
        """The share of the column label's rows that also have the row's label, scaled to [0, 1]."""
        return self._fixed_characteristic(1)

    def _fixed_characteristic(self, position: int) -> Tensor:
        table = torch.zeros_like(self._set_up().fixed)
        for block in fixed_characteristics(self._labels, self.log_proportion):
            table[block.lines] = table.new_tensor(block.characteristics[position])
        return as_matrix(table)

    def _set_up(self) -> Coefficients:
        if self.coefficients is None:
            raise self.not_set_up()
        return self.coefficients

    def _hardness(self, cof: Tensor, eta: Tensor) -> Tensor:
        return self.bound(cof.clamp(min=self.floor), eta.clamp(min=self.floor))


def _same_batch(seen: Tensor, targets: Tensor) -> bool:
    return torch.equal(seen, targets) if on_host(targets) else seen.shape == targets.shape
