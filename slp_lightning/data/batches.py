"""Cutting a split into global batches, and sharing each out over the ranks."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from slp_lightning.data.formats.rows import Rows
from slp_lightning.data.samplers import Draws
from slp_lightning.distributed import Share
from slp_lightning.models.encoders.base import InputStore


class Batch(NamedTuple):
    """One global batch as one rank sees it: its own inputs, and everybody's labels.

    Attributes:
        inputs: The model's input for this rank's share of the rows.
        share: Which of the rows those are.
        targets: Rows x labels in float32, for the whole batch.
        mask: False where a target is unknown; None if none is.
    """

    inputs: Any
    share: Share
    targets: Tensor
    mask: Tensor | None


class Batches(Dataset[Batch]):
    """The batches of one pass over a split. An item is a whole batch, so nothing is collated row by row.

    Args:
        seeds: One augmentation seed a draw, so that a row looks the same whichever rank or worker loads it.
    """

    def __init__(
        self,
        rows: Rows,
        store: InputStore,
        draws: Draws,
        *,
        seeds: np.ndarray | None,
        batch_size: int,
        rank: int,
        world_size: int,
    ) -> None:
        self.targets, self.unknown = rows.targets, rows.unknown
        self.store, self.draws, self.seeds = store, draws, seeds
        self.batch_size, self.rank, self.world_size = batch_size, rank, world_size

    def __len__(self) -> int:
        return -(-len(self.draws.rows) // self.batch_size)

    def __getitem__(self, index: int) -> Batch:
        window = slice(index * self.batch_size, (index + 1) * self.batch_size)
        rows = self.draws.rows[window]
        share = Share(len(rows), self.rank, self.world_size)
        seeds = None if self.seeds is None else self.seeds[window][share.rows]

        targets = self.targets[rows].toarray()
        mask = None if self.unknown is None else ~self.unknown[rows].toarray()
        if self.draws.only_label is not None:
            counted = ~targets
            counted[np.arange(len(rows)), self.draws.only_label[window]] = True
            mask = counted if mask is None else mask & counted
        return Batch(
            inputs=self.store.take(rows[share.rows], seeds),
            share=share,
            targets=torch.from_numpy(targets).float(),
            mask=None if mask is None else torch.from_numpy(mask),
        )


class Loader:
    """Asks for the batches anew at the start of each pass, so that the epoch decides their order.

    It is not a `DataLoader`, so Lightning does not put a sampler of its own over batches that are already
    shared out.
    """

    def __init__(self, batches: Callable[[], Batches], num_workers: int, pin_memory: bool) -> None:
        self.batches, self.num_workers, self.pin_memory = batches, num_workers, pin_memory
        self.length = len(batches())

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        # A generator, because Lightning makes the first iterator before it restores a checkpoint's epoch.
        batches = self.batches()
        if not self.num_workers:
            yield from map(batches.__getitem__, range(len(batches)))
            return
        yield from DataLoader(
            batches,
            batch_size=None,
            num_workers=self.num_workers,
            pin_memory=self.pin_memory,
            # Its own generator, or it would draw from the stream that dropout uses.
            generator=torch.Generator(),
        )
