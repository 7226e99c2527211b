"""Parameter groups and the learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from slp_lightning.errors import InputError


@dataclass
class Schedule:
    """How the learning rates change: a linear warm-up, and then one of four shapes."""

    shape: Literal["constant", "linear", "cosine", "step"] = "constant"
    """`linear` and `cosine` reach 0 at the last step."""
    warmup_steps: int = 0
    """The length of the warm-up in optimiser steps."""
    warmup_epochs: float = 0.0
    """The length of the warm-up in epochs, added to `warmup_steps`."""
    warmup_start: float = 0.0
    """The share of the rate at which the warm-up begins."""
    milestones: list[int] = field(default_factory=list)
    """For `step`: multiply by `factor` after each of these numbers of epochs."""
    every: int | None = None
    """For `step`: multiply by `factor` after every so many epochs, counted from the end of the warm-up."""
    factor: float = 0.1
    """For `step`: the multiplier."""

    def __post_init__(self) -> None:
        if self.shape != "step" and (self.milestones or self.every):
            raise InputError(
                f"The schedule has milestones or `every`, which its shape {self.shape!r} would ignore. Set "
                "--model.schedule.shape step, or clear them."
            )

    def warmup(self, steps_per_epoch: int) -> int:
        """The length of the whole warm-up, in optimiser steps."""
        return self.warmup_steps + round(self.warmup_epochs * steps_per_epoch)

    def multiplier(self, step: int, steps_per_epoch: int, total_steps: float) -> float:
        """The share of the full rate, after `step` optimiser steps."""
        warmup = self.warmup(steps_per_epoch)
        share = self.warmup_start + (1 - self.warmup_start) * step / warmup if step < warmup else 1.0
        since_warmup = max(step - warmup, 0)
        progress = min(since_warmup / max(total_steps - warmup, 1), 1)
        if self.shape == "linear":
            return share * (1 - progress)
        if self.shape == "cosine":
            return share * (1 + math.cos(math.pi * progress)) / 2
        drops = sum(step >= milestone * steps_per_epoch for milestone in self.milestones)
        if self.every:
            drops += since_warmup // (self.every * steps_per_epoch)
        return share * self.factor**drops


def parameter_groups(part: nn.Module, decay_biases: bool) -> list[dict[str, Any]]:
    """The trainable parameters, grouped by their `lr_factor` and by whether weight decay applies.

    Those that the part names in its `labelwise` attribute are marked for `LabelwiseAdamW`.
    """
    labelwise = {id(getattr(part, name)) for name in getattr(part, "labelwise", ())}
    groups = defaultdict(dict)  # type: ignore[var-annotated]
    for parameter, factor in _with_lr_factors(part, 1.0):
        if parameter.requires_grad:
            # Keyed by identity, because tied weights appear in several modules.
            decay = decay_biases or parameter.ndim > 1
            groups[factor, decay, id(parameter) in labelwise][id(parameter)] = parameter
    return [
        {"params": list(parameters.values()), "lr_factor": factor}
        | ({} if decay else {"weight_decay": 0.0})
        | ({"labelwise": True} if by_label else {})
        for (factor, decay, by_label), parameters in groups.items()
    ]


def scheduler_config(scheduler: Any) -> dict[str, Any]:
    """When one of torch's schedulers is stepped: as its own documentation has it."""
    if isinstance(scheduler, ReduceLROnPlateau):
        return {"scheduler": scheduler, "monitor": "val/map" if scheduler.mode == "max" else "val/loss"}
    is_by_step = isinstance(scheduler, OneCycleLR | CyclicLR)
    return {"scheduler": scheduler, "interval": "step" if is_by_step else "epoch"}


def prefer_fused(optimizer: Optimizer) -> None:
    """Take each step in one kernel, if the optimiser can and its implementation was left open."""
    if type(optimizer) in (Adam, AdamW, SGD):
        for group in optimizer.param_groups:
            if group["fused"] is None and group["foreach"] is None:
                group["fused"] = True


def _with_lr_factors(module: nn.Module, factor: float) -> Iterator[tuple[nn.Parameter, float]]:
    factor *= getattr(module, "lr_factor", 1.0)
    for parameter in module.parameters(recurse=False):
        yield parameter, factor
    for child in module.children():
        yield from _with_lr_factors(child, factor)
