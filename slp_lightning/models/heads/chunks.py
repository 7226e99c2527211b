"""Bounded memory for the heads that run a network for every (row, label) pair."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# All three count the floats of the widest activation.
CPU_CHUNK = 2**18  # about a core's cache
ACCELERATOR_CHUNK = 2**23  # enough work to hide the cost of launching kernels
RECOMPUTE_ABOVE = 2**23


def rows_per_chunk(floats_per_row: int, device: torch.device) -> int:
    """How many rows to work on at once, when the widest activation holds `floats_per_row` for each."""
    budget = CPU_CHUNK if device.type == "cpu" else ACCELERATOR_CHUNK
    return max(1, budget // max(1, floats_per_row))


def map_rows(
    function: Callable[..., Tensor], *tensors: Tensor, floats_per_row: int, min_rows: int = 1
) -> Tensor:
    """`function(*tensors)`, a chunk of rows at a time. The function must treat rows independently.

    A large batch keeps no activations for the backward pass, which computes each chunk again.
    An exported graph takes the batch whole, since a loop would fix its size.
    """
    if torch.compiler.is_exporting():
        return function(*tensors)
    size = max(min_rows, rows_per_chunk(floats_per_row, tensors[0].device))
    chunks = zip(*(tensor.split(size) for tensor in tensors), strict=True)
    if torch.is_grad_enabled() and len(tensors[0]) * floats_per_row > RECOMPUTE_ABOVE:
        return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks])
    return torch.cat([function(*chunk) for chunk in chunks])
