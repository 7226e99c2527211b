"""A moving average of the weights."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor


class WeightAverage(Callback):
    """Puts the average in the place of the trained weights for validation, and at the end of an epoch.

    Lightning's `WeightAveraging` swaps them back before the epoch ends, when the best epoch is saved.

    Args:
        epochs: The time constant of the exponential average. Until then, all steps count alike.
    """

    def __init__(self, epochs: float) -> None:
        self.epochs = epochs
        self.steps, self.swapped = 0, False
        self.spare: list[Tensor] = []
        """The average, or the trained weights while the average is in the task."""

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        if stage == "fit":
            # The weights may have changed since the last fit. A resume restores its state after this.
            self.steps, self.swapped, self.spare = 0, False, []

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "swapped": self.swapped, "spare": self.spare}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self.spare = [value.detach().to(task.device, copy=True) for value in self.spare or _trained(task)]

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, index: int) -> None:
        self._use_average(task, False)

    @torch.no_grad()
    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        self.steps += 1
        window = max(self.epochs * trainer.num_training_batches, 1)
        for average, weight in zip(self.spare, _trained(task), strict=True):
            average.lerp_(weight, 1 / min(self.steps, window))

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._use_average(task, self.steps > 0)

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        self._use_average(task, True)

    @torch.no_grad()
    def _use_average(self, task: LightningModule, wanted: bool) -> None:
        if wanted == self.swapped:
            return
        self.swapped = wanted
        for spare, weight in zip(self.spare, _trained(task), strict=True):
            held = weight.clone()
            weight.copy_(spare)
            spare.copy_(held)


def _trained(task: Any) -> list[Tensor]:
    return [weight for weight in task.scorer.parameters() if weight.requires_grad]
