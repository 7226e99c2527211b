"""The three slots of a loss. A new method subclasses one of them.

Parts get logits and 0/1 targets of one shape and one type, float32 or better, and change neither in place.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from slp_lightning.errors import InputError
from slp_lightning.losses.labels import TrainingLabels

EntryLosses: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""From logits and targets to a loss for each entry."""


class LossPart(nn.Module, ABC):
    """What all parts share: they may learn from the training labels, and never drop below float32."""

    needs_setup: ClassVar[bool] = True
    """Whether the part is unusable until it has seen the training labels."""

    lr_factor: float = 1.0
    """For a part with parameters: their learning rate, as a multiple of the model's."""

    _placement: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Empty, but follows `.to()`, so that tensors made later in `setup` start in the right place.
        self.register_buffer("_placement", torch.empty(0, dtype=torch.float32), persistent=False)

    def setup(self, labels: TrainingLabels) -> None:
        """Take what is needed from the training labels, and start afresh."""

    def register_constant(self, name: str, values: np.ndarray) -> None:
        """Keep values that follow the module's device but stay out of checkpoints, as `setup` makes them."""
        self.register_buffer(name, self._placement.new_tensor(values), persistent=False)

    def not_set_up(self) -> InputError:
        return InputError(
            f"{type(self).__name__} needs the training labels: call setup(train_targets) on its "
            "MultiLabelLoss first."
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Casting a whole model to 16 bits must not round the statistics of its loss.
        def keep_precision(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            narrowed = converted.is_floating_point() and converted.element_size() < 4
            return tensor.to(converted.device) if narrowed else converted

        return super()._apply(keep_precision, recurse)


class BaseLoss(LossPart):
    """The loss of one logit against one target."""

    needs_setup = False

    @abstractmethod
    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """One loss for each entry. The last axis is the labels; a row of the batch may come several times."""


class RankingLoss(BaseLoss):
    """A base loss that compares entries with each other, and so takes no weighting and no perturbation."""

    @abstractmethod
    def forward(self, logits: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
        """The batch's loss, a scalar on the scale of one row."""

    @staticmethod
    def sides(logits: Tensor, targets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The positives' logits, negated, and the negatives' logits. Other entries vanish in a logsumexp."""
        absent = -1e30  # Minus infinity would give an empty side a gradient of NaN.
        positives = targets.bool()
        negatives = ~positives if mask is None else ~positives & mask
        return (-logits).where(positives, absent), logits.where(negatives, absent)


class Weighting(LossPart):
    """A factor on each entry's loss, in training and evaluation alike."""

    @abstractmethod
    def forward(self, targets: Tensor) -> Tensor:
        """Weights that broadcast to the shape of `targets`, B x C."""


class Perturbation(LossPart):
    """A change to the logits that the base loss sees, in training only."""

    is_entrywise: ClassVar[bool] = False
    """Whether an entry's change depends on nothing but its own label, logit and target."""

    @abstractmethod
    def forward(self, base: BaseLoss, logits: Tensor, targets: Tensor) -> Tensor:
        """The B x C losses that `base` gives on the perturbed logits."""

    def at_start(self, base: BaseLoss, weighting: Weighting | None, labels: TrainingLabels) -> EntryLosses:
        """The losses of a typical positive (the first row) and negative (the second) before any training.

        Unless it `is_entrywise`, the perturbation is taken to average out.
        """
        return partial(self, base) if self.is_entrywise else base
