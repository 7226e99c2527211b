"""The three slots of a loss, the training labels that they learn from, and the checks of their inputs.

A new method subclasses `BaseLoss`, `Weighting` or `Perturbation`. Parts get logits and targets of one shape
and one type, float32 or better, and change neither in place. Targets may be soft: see `hard_targets`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.utils import data

from slp_lightning.errors import InputError
from slp_lightning.utils.logging import progress

LabelMatrix: TypeAlias = Tensor | np.ndarray | sparse.sparray | sparse.spmatrix | Sequence[Sequence[float]]
LabelSource: TypeAlias = LabelMatrix | Sequence[Collection[int]] | data.DataLoader[Any]
EntryLosses: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""From logits and targets to a loss for each entry."""

_POSITIVE_FROM = 0.5
_BLOCK_ENTRIES = 2**20
_WHOLE_SET_SAMPLERS = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


class TrainingLabels:
    """Sparse N x C training targets, and the counts that follow from them. See `MultiLabelLoss.setup`.

    Attributes:
        positives: True where a row is known to have a label.
        unknown: True where it is not known whether it has.
        num_labels: C.
        label_counts: For each label, the rows known to have it.
        negative_counts: For each label, the rows known to lack it.
    """

    def __init__(
        self, targets: LabelSource, unknown: LabelMatrix | None = None, num_labels: int | None = None
    ) -> None:
        if getattr(targets, "dtype", None) == np.object_:
            targets = list(targets)  # A DataFrame's column of lists.
        if isinstance(targets, data.DataLoader):
            targets, masked = _read_loader(targets)
            unknown = masked if unknown is None else unknown
        elif isinstance(targets, Sequence) and _are_label_ids(targets, num_labels):
            targets = _from_label_ids(targets, num_labels)
        values = _sparse(targets, "train_targets")
        if num_labels not in (None, values.shape[1]):
            raise InputError(f"train_targets has {values.shape[1]} labels, but num_labels is {num_labels}.")
        unknown = sparse.csr_array(values.shape) if unknown is None else unknown
        self.unknown = _binary(_sparse(unknown, "unknown"), "unknown")
        if self.unknown.shape != values.shape:
            raise InputError(
                f"unknown has shape {self.unknown.shape} and train_targets {values.shape}: "
                "give one flag for each target."
            )
        if values.nnz and self.unknown.nnz:
            # An unknown target may hold any placeholder, such as -1 or NaN.
            values.data[self.unknown[values.tocoo().coords]] = 0
        self.positives = _binary(values, "train_targets")

        num_rows, self.num_labels = values.shape
        self.label_counts = np.bincount(self.positives.indices, minlength=self.num_labels)
        unknown_counts = np.bincount(self.unknown.indices, minlength=self.num_labels)
        self.negative_counts = num_rows - unknown_counts - self.label_counts

    @property
    def clamped_counts(self) -> np.ndarray:
        """Label counts held to [1, N - 1], safe to divide by. N counts the rows where the label is known."""
        return np.maximum(self.label_counts - (self.negative_counts == 0), 1)

    @property
    def priors(self) -> np.ndarray:
        """The share of rows that have each label, from the clamped counts: never 0 or 1."""
        return self.clamped_counts / np.maximum(self.label_counts + self.negative_counts, 2)

    def same_as(self, other: "TrainingLabels | None") -> bool:
        if other is None or other.positives.shape != self.positives.shape:
            return False
        return not ((self.positives != other.positives).nnz or (self.unknown != other.unknown).nnz)

    def blocks(self, what: str) -> Iterator[tuple[Tensor, Tensor]]:
        """The targets, and where they are known, as boolean tensors of a few rows at a time."""
        height = max(_BLOCK_ENTRIES // self.num_labels, 1)
        for start in progress(range(0, self.positives.shape[0], height), what):
            targets, unknown = (part[start : start + height] for part in (self.positives, self.unknown))
            yield torch.from_numpy(targets.toarray()), torch.from_numpy(~unknown.toarray())


class LossPart(nn.Module, ABC):
    """What all parts share: they may learn from the training labels, and never drop below float32."""

    needs_setup: ClassVar[bool] = True
    """Whether the part is unusable until it has seen the training labels."""

    lr_factor: float = 1.0
    """For a part with parameters: their learning rate, as a multiple of the model's."""

    _placement: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Empty, but follows `.to()`, so that tensors made later in `setup` start in the right place.
        self.register_buffer("_placement", torch.empty(0, dtype=torch.float32), persistent=False)

    def setup(self, labels: TrainingLabels) -> None:
        """Take what is needed from the training labels, and start afresh."""

    def register_constant(self, name: str, values: np.ndarray) -> None:
        """Keep values that follow the module's device but stay out of checkpoints, as `setup` makes them."""
        self.register_buffer(name, self._placement.new_tensor(values), persistent=False)

    def not_set_up(self) -> InputError:
        return InputError(
            f"{type(self).__name__} needs the training labels: call setup(train_targets) on its "
            "MultiLabelLoss first."
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Casting a whole model to 16 bits must not round the statistics of its loss.
        def keep_precision(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            narrowed = converted.is_floating_point() and converted.element_size() < 4
            return tensor.to(converted.device) if narrowed else converted

        return super()._apply(keep_precision, recurse)


class BaseLoss(LossPart):
    """The loss of one logit against one target."""

    needs_setup = False

    @abstractmethod
    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """One loss for each entry. The last axis is the labels; a row of the batch may come several times."""


class RankingLoss(BaseLoss):
    """A base loss that compares entries with each other, and so takes no weighting and no perturbation."""

    @abstractmethod
    def forward(self, logits: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
        """The batch's loss, a scalar on the scale of one row. Soft targets arrive rounded."""

    @staticmethod
    def sides(logits: Tensor, targets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The positives' logits, negated, and the negatives' logits. Other entries vanish in a logsumexp."""
        absent = -1e30  # Minus infinity would give an empty side a gradient of NaN.
        positives = targets.bool()
        negatives = ~positives if mask is None else ~positives & mask
        return (-logits).where(positives, absent), logits.where(negatives, absent)


class Weighting(LossPart):
    """A factor on each entry's loss, in training and evaluation alike."""

    @abstractmethod
    def forward(self, targets: Tensor) -> Tensor:
        """Weights that broadcast to the shape of `targets`, B x C. Soft targets arrive rounded."""


class Perturbation(LossPart):
    """A change to the logits that the base loss sees, in training only."""

    is_entrywise: ClassVar[bool] = False
    """Whether an entry's change depends on nothing but its own label, logit and target."""

    @abstractmethod
    def forward(self, base: BaseLoss, logits: Tensor, targets: Tensor) -> Tensor:
        """The B x C losses that `base` gives on the perturbed logits."""

    def at_start(self, base: BaseLoss, weighting: Weighting | None, labels: TrainingLabels) -> EntryLosses:
        """The losses of a typical positive (the first row) and negative (the second) before any training.

        Unless it `is_entrywise`, the perturbation is taken to average out.
        """
        return partial(self, base) if self.is_entrywise else base


def hard_targets(targets: Tensor) -> Tensor:
    """The labels that each row has, as 0 and 1. A smoothed or mixed-up target counts from 0.5 up."""
    return (targets >= _POSITIVE_FROM).to(targets.dtype)


def on_host(tensor: Tensor) -> bool:
    """Whether its values can be read for free: no accelerator has to catch up, and no graph is broken."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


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
                f"{tuple(logits.shape)}: give one value for each logit."
            )
    if num_labels is not None and logits.shape[1] != num_labels:
        raise InputError(
            f"The logits have {logits.shape[1]} labels, but the loss was set up with {num_labels}: "
            "call setup() with the targets that this model trains on. With label ids, give num_labels."
        )
    if logits.dtype != torch.float64:
        logits = logits.float()
    targets = targets.to(logits.dtype)
    if mask is None:
        return logits, targets, None
    mask = mask.bool()
    return logits.where(mask, 0.0), targets.where(mask, 0.0), mask


def _sparse(matrix: Any, name: str) -> sparse.csr_array:
    """A sparse copy, which the caller may change."""
    if isinstance(matrix, Tensor):
        matrix = matrix.detach().cpu()
        if matrix.layout == torch.strided:
            matrix = (matrix.float() if matrix.is_floating_point() else matrix).numpy()
        else:
            entries = matrix.to_sparse_coo().coalesce().float()
            matrix = sparse.coo_array((entries.values().numpy(), entries.indices().numpy()), matrix.shape)
    try:
        array = matrix if sparse.issparse(matrix) else np.asarray(matrix)
        copy = sparse.csr_array(array, dtype=np.float32, copy=True)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} is not a matrix of numbers: give rows x labels of 0 and 1, or each row's label ids."
        ) from error
    if copy.ndim != 2 or 0 in copy.shape:
        raise InputError(f"{name} has shape {copy.shape}: give rows x labels, with at least one of each.")
    copy.sum_duplicates()
    return copy


def _binary(matrix: sparse.csr_array, name: str) -> sparse.csr_array:
    wrong = np.flatnonzero(~((matrix.data >= 0) & (matrix.data <= 1)))
    if len(wrong):
        row, column = (axis[wrong[0]] for axis in matrix.tocoo().coords)
        raise InputError(f"{name}[{row}, {column}] is {matrix.data[wrong[0]]:g}: give values from 0 to 1.")
    return matrix >= _POSITIVE_FROM


def _are_label_ids(rows: Sequence[Any], num_labels: int | None) -> bool:
    """Whether each row lists distinct whole numbers, and the rows are not also a matrix of 0 and 1."""
    for row in rows:
        ids = np.array(list(row) if isinstance(row, Collection) else [None])
        if len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0 or len(np.unique(ids)) < len(ids)):
            return False
    return any(len(row) != (num_labels or len(rows[0])) or max(row, default=0) > 1 for row in rows)


def _from_label_ids(rows: Sequence[Any], num_labels: int | None) -> sparse.csr_array:
    ids, ends = np.array([int(i) for row in rows for i in row], int), np.cumsum([0, *map(len, rows)])
    width = max(ids.max(initial=-1) + 1, num_labels or 0)
    return sparse.csr_array((np.ones(len(ids)), ids, ends), shape=(len(rows), width))


def each_row_once(loader: data.DataLoader[Any]) -> Iterator[Any]:
    """Batches that hold each of a loader's rows once, whatever it drops, repeats or leaves to other ranks."""
    with torch.random.fork_rng(devices=[]):  # Training must get the random numbers that it would have had.
        if loader.batch_sampler is not None and not isinstance(loader.dataset, data.IterableDataset):
            sampler = getattr(loader.batch_sampler, "sampler", None)
            # On several devices, Lightning wraps a sampler that may draw from only a part of the data set.
            sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
            drawn = chain.from_iterable(loader.batch_sampler) if sampler is None else sampler
            rows = None if isinstance(sampler, _WHOLE_SET_SAMPLERS) else sorted(set(map(int, drawn)))
            options = {
                name: getattr(loader, name) for name in ("collate_fn", "num_workers", "worker_init_fn")
            }
            loader = data.DataLoader(loader.dataset, loader.batch_size or 32, sampler=rows, **options)
        yield from loader


def _read_loader(loader: data.DataLoader[Any]) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The targets and the unknown entries of a loader's rows."""
    targets, unknown = [], []
    for batch in each_row_once(loader):
        values, mask = _targets_and_mask(batch)
        # Something of another shape, such as the rows' numbers, is no mask.
        mask = mask if np.shape(mask) == np.shape(values) else None
        targets.append(_sparse(values, "A batch's targets"))
        unknown.append(sparse.csr_array(targets[-1].shape if mask is None else np.asarray(mask == 0)))
    if not targets:
        raise InputError("The DataLoader of training labels gave no batch.")
    return sparse.vstack(targets, format="csr"), sparse.vstack(unknown, format="csr")


def _targets_and_mask(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping) and ("targets" in batch or "labels" in batch):
        return batch.get("targets", batch.get("labels")), batch.get("mask")
    if hasattr(batch, "targets"):
        return batch.targets, getattr(batch, "mask", None)
    if isinstance(batch, Sequence) and len(batch) in (2, 3):
        return batch[1], batch[2] if len(batch) == 3 else None
    raise InputError(
        "The DataLoader gives neither (inputs, targets[, mask]) nor dicts with `labels` or `targets`: "
        "give the training labels as a matrix instead."
    )
