"""Noticing a training that never reaches its learning rate."""

import logging
import math
from collections.abc import Callable

from lightning import Callback, LightningModule, Trainer

log = logging.getLogger(__name__)

INSIDE_WARMUP = "inside the warm-up"


class WarmupWatch(Callback):
    """Warns of a training that ends inside its warm-up: at the start if that is certain, else at the end.

    Args:
        length: From the steps in an epoch to those of the warm-up.

    Attributes:
        note: The warning, if there was one.
    """

    def __init__(self, length: Callable[[int], int]) -> None:
        self.length, self.note = length, ""

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self.note = ""
        self._check(trainer, trainer.estimated_stepping_batches)

    def on_train_end(self, trainer: Trainer, task: LightningModule) -> None:
        self._check(trainer, trainer.global_step)

    def _check(self, trainer: Trainer, steps: float) -> None:
        warmup = self.length(math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
        if self.note or trainer.fast_dev_run or not 0 < steps <= warmup:  # type: ignore[attr-defined]
            return
        self.note = (
            f"The training ends {INSIDE_WARMUP}, after {steps:,} of its {warmup:,} steps, and so never gets "
            "the full learning rate. Train for longer, or lower --model.schedule.warmup_steps or "
            "warmup_epochs."
        )
        if trainer.is_global_zero:
            log.warning(self.note)


def warmup_notes(trainer: Trainer) -> list[str]:
    """What the trainer's watch has warned of."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [one.note for one in callbacks if isinstance(one, WarmupWatch) and one.note]
