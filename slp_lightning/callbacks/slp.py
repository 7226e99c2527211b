"""The callback that keeps SLP's coefficients current."""

from lightning import Callback, LightningModule
from torch import Tensor

from slp_lightning.losses import SLP

__all__ = ["SLPCallback"]


class SLPCallback(Callback):
    """Recomputes the cof matrix, the bounds and the shifts at every step, from the batch of all ranks.

    A task attaches it whenever its loss has SLP. The statistics belong to the loss, so they follow its
    device and its checkpoint.
    """

    def on_logits(self, task: LightningModule, logits: Tensor, targets: Tensor, mask: Tensor | None) -> None:
        """Called between the forward pass and the loss, with the same whole batch on every rank."""
        self._slp(task).update(logits, targets, mask)

    def step_logs(self, task: LightningModule) -> dict[str, Tensor]:
        """Called at the steps that are logged, and at a sample of the others."""
        return {f"slp/{key}": value for key, value in self._slp(task).summary().items()}

    @staticmethod
    def _slp(task: LightningModule) -> SLP:
        return task.loss.perturbation  # type: ignore[union-attr, return-value]
