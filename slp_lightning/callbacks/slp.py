"""SLP for any LightningModule, and the forward pre-hook that updates its statistics."""

import logging
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from slp_lightning.errors import InputError
from slp_lightning.losses import SLP, MultiLabelLoss
from slp_lightning.losses.parts import LabelMatrix, LabelSource, TrainingLabels, checked_batch
from slp_lightning.utils.devices import gather_batch

__all__ = ["SLPCallback"]

log = logging.getLogger(__name__)

_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"


class SLPCallback(Callback):
    """Runs SLP in a module that has a `MultiLabelLoss(perturbation=SLP())` among its submodules.

    It gives the loss the training labels, and updates SLP's statistics before each training call of the
    loss. On several devices, that call takes the rows of all of them, so the result is that of one device.
    The statistics and the labels are in the module's state dict, so its checkpoints load without this.

        Trainer(callbacks=[SLPCallback(train_targets)]).fit(module, loader)

    Args:
        train_targets: An N x C matrix, a list of each row's label ids, or the training DataLoader. Leave it
            out if the loss is set up already, or comes from a checkpoint.
        unknown: N x C, true where a target is not known.
        num_labels: C, for label ids. By default, the highest id plus 1.
    """

    def __init__(
        self,
        train_targets: LabelSource | None = None,
        unknown: LabelMatrix | None = None,
        num_labels: int | None = None,
    ) -> None:
        self.labels = None if train_targets is None else TrainingLabels(train_targets, unknown, num_labels)
        self._hooks: list[RemovableHandle] = []
        self._first_step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._give_labels(pl_module)
        if stage == "fit":
            # Already here, since Lightning's Tuner trains with the callbacks taken away.
            self._attach_hooks(trainer, pl_module)
        if not hasattr(pl_module, _DDP_IGNORES):
            # The ranks agree on these labels x labels tables already, so DDP need not send them at each step.
            own = {id(buffer) for loss in slp_losses(pl_module) for buffer in loss.buffers()}
            names = [name for name, buffer in pl_module.named_buffers() if id(buffer) in own]
            setattr(pl_module, _DDP_IGNORES, names)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Again, for a loss that the module makes in its own `setup`, which runs after ours.
        self._give_labels(pl_module)
        losses = slp_losses(pl_module)
        if not losses:
            raise InputError(
                f"SLPCallback found no SLP loss in {type(pl_module).__name__}. Give the module one as an "
                "attribute, such as self.criterion = MultiLabelLoss(perturbation=SLP())."
            )
        if any(loss.train_labels is None for loss in losses):
            raise InputError("SLP needs the training labels. Pass them as SLPCallback(train_targets).")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._attach_hooks(trainer, pl_module)
        self._first_step = trainer.global_step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_run = any(loss.perturbation.summary() for loss in slp_losses(pl_module))  # type: ignore[union-attr, operator]
        if trainer.global_step > self._first_step and not has_run:
            log.warning("SLP had no effect: its loss was never called in training mode.")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._remove_hooks()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._remove_hooks()

    def _give_labels(self, module: LightningModule) -> None:
        # A loss that has these labels keeps its statistics, so that a second fit continues the first.
        for loss in (losses := slp_losses(module)):
            if self.labels is None or self.labels.same_as(loss.train_labels):
                continue
            if loss.train_labels is not None and len(losses) > 1:
                raise InputError(
                    f"{type(module).__name__} has several SLP losses, and one has other training labels than "
                    "the callback. Call setup(train_targets) on each, and give SLPCallback() none."
                )
            loss.setup(self.labels.positives, self.labels.unknown)

    def _attach_hooks(self, trainer: Trainer, module: LightningModule) -> None:
        self._remove_hooks()
        self._hooks = attach_slp_hooks(module, distributed=trainer.world_size > 1)

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def slp_losses(module: nn.Module) -> list[MultiLabelLoss]:
    """The losses with SLP among a module and its submodules."""
    losses = (one for one in module.modules() if isinstance(one, MultiLabelLoss))
    return [loss for loss in losses if isinstance(loss.perturbation, SLP)]


def attach_slp_hooks(module: nn.Module, distributed: bool | None = None) -> list[RemovableHandle]:
    """Make each of the module's SLP losses call `SLP.update` by itself, in training mode only.

    On several processes the loss is that of all their rows together, so every process keeps the same
    statistics, and DDP gets the gradient of a single process. Their batches may differ in size.

    Args:
        distributed: Whether to gather the batch. By default, if there is a process group.

    Returns:
        One handle for each loss, whose `remove()` takes the hook off again.
    """
    if distributed is None:
        distributed = dist.is_available() and dist.is_initialized()
    # The update's shapes depend on the batch's labels, so compiling it would recompile at every step.
    hook = torch.compiler.disable(partial(_update, distributed))
    return [loss.register_forward_pre_hook(hook, with_kwargs=True) for loss in slp_losses(module)]


def _update(distributed: bool, loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not loss.training:
        return None
    logits, targets, mask = _arguments(*args, **kwargs)
    with torch.autocast(logits.device.type, enabled=False):
        if distributed:
            logits, targets, mask = gather_batch(*checked_batch(logits, targets, mask, loss.num_labels))
        loss.perturbation.update(logits.detach(), targets, mask)
    return (logits, targets, mask), {}


def _arguments(logits: Tensor, targets: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Any]:
    return logits, targets, mask
