"""The base DataModule. It owns the loaders, so that a data set only says how to read its splits."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from slp_lightning.data.batches import Batches
from slp_lightning.data.formats.options import ReadOptions
from slp_lightning.data.formats.rows import Rows
from slp_lightning.data.samplers import Draws, Sampler, Shuffled
from slp_lightning.errors import InputError, some_of
from slp_lightning.evaluation.groups import frequency_groups
from slp_lightning.inputs import Inputs, Kind
from slp_lightning.models.encoders.base import InputStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    """A data set's rows.

    Attributes:
        caveats: Why results on these rows cannot be compared with published ones, such as a partial copy.
    """

    train: Rows
    val: Rows | None = None
    test: Rows | None = None
    caveats: list[str] = field(default_factory=list)


@dataclass(kw_only=True, eq=False)
class MultiLabelDataModule(ReadOptions, LightningDataModule):
    """Rows with labels, in global batches. A subclass sets `kind` and implements `read_splits`."""

    kind: ClassVar[Kind]

    batch_size: int = 32
    """The global batch, shared out over the devices."""
    sampler: Sampler | None = None
    """How training rows are drawn. By default each is seen once an epoch."""
    num_workers: int = 0
    """Loader processes for each device."""
    head_min_rows: int = 100
    """A head label has at least this many training rows."""
    medium_min_rows: int = 20
    """A tail label has fewer training rows than this."""

    def __post_init__(self) -> None:
        LightningDataModule.__init__(self)

    def read_splits(self) -> Splits:
        """Read the data set. Downloads belong in `prepare_data`, which runs before, on one rank."""
        raise NotImplementedError

    def label_groups(self, train: Rows) -> dict[str, list[int]]:
        """The positions of the head, medium and tail labels."""
        return frequency_groups(train.label_counts, self.head_min_rows, self.medium_min_rows)

    @cached_property
    def splits(self) -> Splits:
        """The splits, read once, all with the labels of the training split."""
        splits = self.read_splits()
        names = splits.train.label_names
        return replace(
            splits,
            val=splits.val and splits.val.with_labels(names),
            test=splits.test and splits.test.with_labels(names),
        )
