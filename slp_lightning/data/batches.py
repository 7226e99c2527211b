"""Cutting a split into global batches, and sharing each out over the ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from slp_lightning.data.formats.rows import Rows
from slp_lightning.data.samplers import Draws
from slp_lightning.distributed import Share
from slp_lightning.models.encoders.base import InputStore


@dataclass
class Batch:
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
        if index >= len(self):
            raise IndexError(index)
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
