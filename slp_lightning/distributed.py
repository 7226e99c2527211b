"""Sharing a global batch out over the ranks, and joining the results again."""

from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor


class Share:
    """One rank's part of a batch of `total` rows. The parts are consecutive, and differ by at most a row.

    A rank whose part is empty still runs the batch's first row, with no weight, so that every rank makes
    the same collective calls.
    """

    def __init__(self, total: int, rank: int = 0, world_size: int = 1) -> None:
        self.total, self.rank, self.world_size = total, rank, world_size
        edges = [-(-total * part // world_size) for part in range(world_size + 1)]
        self.sizes = [stop - start for start, stop in pairwise(edges)]
        self.rows = slice(edges[rank], edges[rank + 1]) if self.sizes[rank] else slice(0, 1)

    @property
    def weight(self) -> float:
        """What a mean over this rank's rows must be multiplied by, given that DDP averages the ranks."""
        return self.sizes[self.rank] * self.world_size / self.total

    def join(self, local: Tensor) -> Tensor:
        """All ranks' rows, in order. A loss on the result gives DDP the gradient of a single process."""
        if self.world_size == 1:
            return local
        padded = local.new_zeros(max(self.sizes), *local.shape[1:])
        padded[: len(local)] = local.detach()
        parts = [torch.empty_like(padded) for _ in self.sizes]
        dist.all_gather(parts, padded)
        parts[self.rank] = _ScaleGradient.apply(local, self.world_size)
        return torch.cat([part[:size] for part, size in zip(parts, self.sizes, strict=True)])


class _ScaleGradient(torch.autograd.Function):
    """Undoes DDP's averaging: each rank holds a part of one gradient, not an estimate of all of it."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, values: Tensor, factor: int) -> Tensor:
        ctx.factor = factor  # type: ignore[attr-defined]
        return values.view_as(values)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None  # type: ignore[attr-defined]
