"""The base DataModule. It owns the loaders, so that a data set only says how to read its splits."""

import hashlib
import json
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from lightning import LightningDataModule

from slp_lightning.data.batches import Batches, Loader
from slp_lightning.data.formats.rows import Rows
from slp_lightning.data.samplers import Draws, Sampler, Shuffled
from slp_lightning.digests import row_digests, short_digests
from slp_lightning.errors import InputError, some_of
from slp_lightning.evaluation.groups import frequency_groups
from slp_lightning.inputs import Kind
from slp_lightning.models.encoders.base import TensorStore

log = logging.getLogger(__name__)

Split = Literal["train", "val", "test"]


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

    def present(self) -> dict[Split, Rows]:
        """The splits that have rows."""
        named: dict[Split, Rows | None] = {"train": self.train, "val": self.val, "test": self.test}
        return {split: rows for split, rows in named.items() if rows}

    @cached_property
    def digests(self) -> dict[Split, list[bytes]]:
        """A hash of each row's input."""
        return {split: row_digests(rows.inputs, rows.kind) for split, rows in self.present().items()}

    def among(self, split: Split, known: np.ndarray) -> np.ndarray:
        """Which of a split's rows have one of the `known` short digests."""
        return np.isin(short_digests(self.digests[split]), known)

    @cached_property
    def hashes(self) -> dict[str, str]:
        """A hash of each split's inputs and labels."""
        return {split: rows_hash(rows, self.digests[split]) for split, rows in self.present().items()}


@dataclass(kw_only=True, eq=False)
class MultiLabelDataModule(LightningDataModule):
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
        if self.batch_size < 1:
            raise InputError(f"--data.batch_size is {self.batch_size}. It must be at least 1.")
        self._pinned: dict[Split, Rows] = {}
        # The `short_digests` of what the starting weights have seen. Set it before the splits are read.
        self.inherited_rows = np.empty(0, dtype=np.int64)

    def read_splits(self) -> Splits:
        """Read the data set. Downloads belong in `prepare_data`, which runs before."""
        raise NotImplementedError

    def label_groups(self, train: Rows) -> dict[str, list[int]]:
        """The positions of the head, medium and tail labels."""
        return frequency_groups(train.label_counts, self.head_min_rows, self.medium_min_rows)

    @cached_property
    def splits(self) -> Splits:
        """The splits, read once, all with the labels of the training split."""
        splits = self.read_splits()
        if not splits.train.targets.nnz:
            raise InputError("No training row has a known label, so there is nothing to learn from.")
        names = splits.train.label_names
        return replace(
            splits,
            val=with_model_labels(splits.val, names, "val") if splits.val else None,
            test=with_model_labels(splits.test, names, "test") if splits.test else None,
        )

    def pin(self, split: Split, rows: Rows) -> None:
        """Serve these rows as the split, without reading the others."""
        self._pinned[split] = rows

    def train_dataloader(self) -> Loader:
        return self._loader("train")

    def val_dataloader(self) -> Loader | list[Loader]:
        return self._loader("val") if self._rows("val") else []

    def test_dataloader(self) -> Loader | list[Loader]:
        return self._loader("test") if self._rows("test") else []

    def _rows(self, split: Split) -> Any:
        return self._pinned.get(split) or self.splits.present().get(split)

    def _loader(self, split: Split) -> Loader:
        trainer: Any = self.trainer
        task, rows = trainer.lightning_module, self._rows(split)
        store = task.scorer.prepare(rows.inputs, cache=True)

        def batches() -> Batches:
            draws, seeds = Draws(np.arange(len(rows))), None
            if split == "train":
                # Just after a resume `trainer.current_epoch` is one too low; this count is not.
                rng = np.random.default_rng([task.seed, trainer.fit_loop.epoch_progress.current.processed])
                draws = (self.sampler or Shuffled()).draw(rows.targets, rng)
                seeds = rng.integers(2**63, size=len(draws.rows))
            return Batches(
                rows,
                store,
                draws,
                seeds=seeds,
                batch_size=self.batch_size,
                rank=trainer.global_rank,
                world_size=trainer.world_size,
            )

        workers = 0 if isinstance(store, TensorStore) else self.num_workers
        return Loader(batches, workers, pin_memory=trainer.strategy.root_device.type == "cuda")


def with_model_labels(rows: Rows, label_names: list[str], split: str) -> Rows:
    """The rows with the model's labels, matched by name. Labels that it lacks are reported and left out."""
    known = set(label_names)
    used = [name for name, count in zip(rows.label_names, rows.label_counts, strict=True) if count]
    unseen = [name for name in used if name not in known]
    if used and len(unseen) == len(used):
        raise InputError(
            f"The {split} rows share no label with the training rows: they have {some_of(unseen)}, and the "
            f"model has {some_of(label_names)}. Check the file, --data.label_columns and "
            "--data.label_aliases."
        )
    if unseen:
        log.warning(
            "%d label(s) of the %s rows have no training row, and are left out of the metrics: %s.",
            len(unseen),
            split,
            some_of(unseen),
        )
    return rows.with_labels(label_names)


def rows_hash(rows: Rows, input_digests: list[bytes]) -> str:
    digest = hashlib.sha256(json.dumps(rows.label_names).encode() + b"".join(input_digests))
    for matrix in (rows.targets, rows.unknown):
        if matrix is not None:
            digest.update(np.array(matrix.sorted_indices().nonzero(), dtype=np.int64).tobytes())
    return digest.hexdigest()
