"""Checks of what a user hands to a loss: its settings, and each batch."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from slp_lightning.errors import InputError, did_you_mean, some_of


def number(
    owner: object,
    name: str,
    value: float,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> float:
    """`value`, if it is a finite number within the limits."""
    if (
        isinstance(value, Real)
        and math.isfinite(value)
        and (at_least is None or value >= at_least)
        and (above is None or value > above)
        and (at_most is None or value <= at_most)
        and (below is None or value < below)
    ):
        return float(value)
    limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    wanted = " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if limit is not None)
    raise InputError(f"{type(owner).__name__} got {name}={value!r}: give a finite number that is {wanted}.")


def check_choice(owner: object, name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(
            f"{type(owner).__name__} got {value!r} for {name}: choose from {some_of(choices)}."
            + did_you_mean(str(value), choices)
        )


def checked_batch(
    logits: Tensor, targets: Tensor, mask: Tensor | None, num_labels: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Logits and targets in float32 or better, and a boolean mask.

    Unknown entries are set to 0, so that whatever stood there, even NaN, reaches no loss and no gradient.
    """
    if logits.ndim != 2:
        raise InputError(f"The logits have shape {tuple(logits.shape)}: give rows x labels.")
    for name, tensor in (("targets", targets), ("mask", mask)):
        if tensor is not None and tensor.shape != logits.shape:
            raise InputError(
                f"The shape of the {name} is {tuple(tensor.shape)}, and that of the logits "
                f"{tuple(logits.shape)}: give one 0 or 1 for each logit."
            )
    if num_labels is not None and logits.shape[1] != num_labels:
        raise InputError(
            f"The logits have {logits.shape[1]} labels, but the loss was set up with {num_labels}: "
            "call setup() with the targets that this model trains on."
        )
    if logits.dtype != torch.float64:
        logits = logits.float()
    targets = targets.to(logits.dtype)
    if mask is None:
        return logits, targets, None
    mask = mask.bool()
    return logits.where(mask, 0.0), targets.where(mask, 0.0), mask
