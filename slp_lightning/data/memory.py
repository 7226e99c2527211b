"""Inputs and targets in memory, as scikit-learn's and PyTorch's users have them, and their DataModule."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.data import DataLoader

from slp_lightning.data.files import FileDataModule
from slp_lightning.data.formats import ReadOptions, Rows, read_rows
from slp_lightning.data.formats.columns.label_cells import read_label_cells
from slp_lightning.data.formats.columns.marks import Mark, MarkReader, marked
from slp_lightning.data.formats.names import has_image_suffix
from slp_lightning.data.formats.options import Layout, given_options
from slp_lightning.data.formats.rows import encode_labels, row_numbers, unlabelled_rows
from slp_lightning.data.formats.tables.table import Table
from slp_lightning.data.loader import Batch
from slp_lightning.data.module import Splits
from slp_lightning.errors import InputError, some_of
from slp_lightning.losses.parts import each_row_once
from slp_lightning.preprocessing.cells import clean_name
from slp_lightning.preprocessing.inputs import FeatureTable, Inputs, Kind
from slp_lightning.preprocessing.schema import Schema
from slp_lightning.utils.class_paths import builtin

__all__ = ["InMemory"]

log = logging.getLogger(__name__)

_FORMS = "Give a list of labels for each row, or a matrix of 0, 1 and NaN with a column for each label."


@dataclass(frozen=True)
class Targets:
    """The labels of N rows.

    Attributes:
        classes: The C labels as they were given, which need not be strings.
        known: N x C, true where the row has the label.
        unknown: N x C, true where a matrix had NaN.
        form: How they were given.
        is_empty: For lists, the rows that had None, NaN or an empty string instead of one.
    """

    classes: list[Any]
    known: sparse.csr_array
    unknown: sparse.csr_array | None
    form: Literal["lists", "dense", "sparse"]
    is_empty: Sequence[bool] = ()

    @classmethod
    def of(cls, y: Any, label_names: Sequence[Any] | None = None, separator: str | None = None) -> "Targets":
        """Read label lists, strings such as `a|b`, or a 0/1 matrix whose columns have these names."""
        if isinstance(y, str | Mapping) or not (isinstance(y, Iterable) or hasattr(y, "__array__")):
            raise InputError(f"The targets are a {type(y).__name__}. {_FORMS}")
        if hasattr(y, "columns"):
            label_names = list(y.columns) if label_names is None else label_names
            y = y.astype(object).where(y.notna(), np.nan).to_numpy()
        elif not sparse.issparse(y):
            y = np.asarray(y) if hasattr(y, "__array__") else list(y)
            if not _is_matrix(y):
                return cls._of_lists(y, separator)
            y = y.tolist() if isinstance(y, np.ndarray) and y.ndim == 1 else y
        return cls._of_matrix(y, label_names)

    @classmethod
    def _of_matrix(cls, y: Any, label_names: Sequence[Any] | None) -> "Targets":
        try:
            values = sparse.csr_array(y if sparse.issparse(y) else np.asarray(y, dtype=np.float32))
        except (TypeError, ValueError) as error:
            raise InputError(f"The targets are not all numbers ({error}). {_FORMS}") from None
        classes = list(range(values.shape[1])) if label_names is None else builtin(list(label_names))
        if len(classes) != values.shape[1]:
            raise InputError(f"The targets have {values.shape[1]} columns, but {len(classes)} label names.")
        rows, columns, stored = sparse.find(values)
        if len(odd := np.flatnonzero((stored != 1) & ~np.isnan(stored))):
            raise InputError(
                f"The targets have {stored[odd[0]]:g} at [{rows[odd[0]]}, {columns[odd[0]]}]. A matrix holds "
                "1, 0, or NaN for unknown; labels that are numbers go in a list for each row."
            )
        unknown = values != values  # Only NaN differs from itself.
        form: Any = "sparse" if sparse.issparse(y) else "dense"
        return cls(classes, values == 1, unknown if unknown.nnz else None, form)

    @classmethod
    def _of_lists(cls, y: Any, separator: str | None) -> "Targets":
        cells = [None if isinstance(cell, float) and np.isnan(cell) else cell for cell in builtin(list(y))]
        # Strings are read as the cells of a file are.
        texts = ([cell if isinstance(cell, str) else ""] for cell in cells)
        block = Table(Path("The targets"), ["y"], enumerate(texts)).read(len(cells))
        marks, lists = MarkReader(ReadOptions()), []
        written = read_label_cells(block, Layout(label_columns=["y"]), separator, Layout(), marks)
        for row, (cell, answers) in enumerate(zip(cells, written, strict=True)):
            labels = marked(answers, Mark.YES) if isinstance(cell, str | None) else cell
            labels = builtin(list(labels)) if isinstance(labels, list | tuple | set | frozenset) else [None]
            if Mark.UNKNOWN in answers.values() or not all(isinstance(label, str | int) for label in labels):
                raise InputError(f"The target of row {row} is {cell!r:.60}. {_FORMS}")
            lists.append({clean_name(label) if isinstance(label, str) else label for label in labels} - {""})
        classes = sorted(set().union(*lists), key=lambda label: (isinstance(label, str), label))
        is_empty = [cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells]
        return cls(classes, encode_labels(lists, classes)[1], None, "lists", is_empty)

    @property
    def label_names(self) -> list[str]:
        names = [str(label) for label in self.classes]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"Several labels are called {some_of(repeated)}. Give each a name of its own.")
        return names


def _is_matrix(y: Any) -> bool:
    """An array of numbers; or lists of one length that hold nothing but 0, 1 and NaN."""
    if isinstance(y, np.ndarray) and y.dtype.kind in "biufc":
        return y.ndim == 2
    rows = builtin(list(y))
    if not all(isinstance(row, list | tuple) for row in rows) or len(set(map(len, rows))) != 1:
        return False
    return all(isinstance(x, float) or x in (0, 1) for row in rows for x in row) and len(rows[0]) > 0


def labelled_rows(
    inputs: Any,
    targets: Targets,
    options: ReadOptions,
    kind: Kind | None = None,
    like: dict[str, Any] | None = None,
) -> Rows:
    """Inputs with their targets. A DataFrame's columns are found as in a file, or as `like` says."""
    if options.label_aliases:
        raise InputError("label_aliases is for labels in a file or a DataFrame. Rename those of the targets.")
    count, rows = targets.known.shape[0], None
    if not hasattr(inputs, "columns"):
        kind, inputs = as_inputs(inputs, kind)
        rows = Rows(kind, inputs, row_numbers(count), [], targets.known)
    if len(inputs) != count:
        raise InputError(f"There are {len(inputs):,} inputs, but targets for {count:,} rows.")
    rows = rows or _frame_rows(inputs, options, kind, like)
    rows = replace(rows, label_names=targets.label_names, targets=targets.known, unknown=targets.unknown)
    if any(untagged := MarkReader(options).untagged(targets.is_empty, "The target of row {}".format)):
        log.warning(
            "%s of %s rows have not been tagged, and are left out.", f"{sum(untagged):,}", f"{count:,}"
        )
        return rows.take(np.flatnonzero(np.logical_not(untagged)))
    return rows


def _frame_rows(frame: Any, options: ReadOptions, kind: Kind | None, like: dict[str, Any] | None) -> Rows:
    # A yes/no column is added, so that none of the frame's own is taken for labels, and no rows are joined.
    column, extended = "(targets)", frame.copy(deep=False)
    extended[column] = np.arange(len(frame)) == 0
    own = replace(ReadOptions(**given_options(options)), label_columns=[column], unclear_labels=None)
    rows = read_rows(extended, own, kind=kind, like=like)
    no_labels = {"label_columns": [], "label_names": [], "yes_no": False, "options": given_options(options)}
    return replace(rows, layout=rows.layout | no_labels)


def as_inputs(inputs: Any, kind: Kind | None = None) -> tuple[Kind, Inputs]:
    """Texts, images or a matrix of features, and which of them that is unless `kind` says."""
    if isinstance(inputs, FeatureTable):
        return "table", inputs
    if isinstance(inputs, str | bytes | os.PathLike | Mapping) or np.isscalar(inputs) or inputs is None:
        raise InputError(f"The inputs are one {type(inputs).__name__}. Give a list, with one for each row.")
    if not sparse.issparse(inputs):
        inputs = np.asarray(inputs) if hasattr(inputs, "__array__") else list(inputs)
        if not len(inputs):
            raise InputError("There are no inputs. Give at least one row.")
        kind = kind or _kind_of(inputs)
        if kind != "table":
            is_column = isinstance(inputs, np.ndarray) and inputs.shape[1:] == (1,)
            items = list(inputs[:, 0] if is_column else inputs)
            if kind == "text":
                return kind, Schema().read_texts(items)
            return kind, [Path(item) if isinstance(item, str) else item for item in items]
    return "table", _feature_table(inputs)


def _kind_of(inputs: Any) -> Kind:
    first = inputs[0]
    if any(isinstance(item, str) for item in inputs):
        return "image" if all(has_image_suffix(str(item)) for item in inputs) else "text"
    is_picture = isinstance(first, os.PathLike) or hasattr(first, "getbands") or np.ndim(first) > 1
    return "image" if is_picture else "table"


def _feature_table(matrix: Any) -> FeatureTable:
    from sklearn.utils import check_array

    try:
        values = check_array(matrix, accept_sparse="csr", dtype=np.float32, ensure_all_finite="allow-nan")
    except ValueError as error:
        raise InputError(
            f"{error}\nFeatures are a matrix of numbers, or a DataFrame if some are not."
        ) from None
    values = sparse.csr_array(values) if sparse.issparse(values) else values
    return FeatureTable(values, [f"x{column}" for column in range(values.shape[1])])


class InMemory(FileDataModule):
    """Inputs and targets that a program holds. Without `val` and `test`, those are split off as from a file.

    Args:
        inputs: Texts; image paths, PIL images or arrays; a dense or sparse matrix; or a DataFrame.
        targets: A list of labels for each row, or a matrix of 0 and 1, with NaN where that is not known.
        label_names: The names of a matrix's columns. By default a DataFrame's own, or else their numbers.
        val: The inputs and the targets to validate on.
        test: The inputs and the targets to test on.
        predict: The inputs to predict.
        kind: What the inputs are, if that should not be found from them.
        settings: Those of the DataModules for files, such as `batch_size` and `val_fraction`.
    """

    def __init__(
        self,
        inputs: Any = None,
        targets: Any = None,
        *,
        label_names: Sequence[str] | None = None,
        val: tuple[Any, Any] | None = None,
        test: tuple[Any, Any] | None = None,
        predict: Any = None,
        kind: Kind | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(val=val, test=test, predict=predict, **settings)  # type: ignore[arg-type]
        self.label_names = label_names
        if inputs is not None:
            rows = self._labelled((inputs, targets), kind)
            self.train, kind = rows, rows.kind  # type: ignore[assignment]
        elif kind is None and (pair := val or test):
            kind = self._labelled(pair, None).kind
        elif kind is None and (predict is None or hasattr(predict, "columns")):
            raise InputError("InMemory needs inputs and targets; or, to predict a DataFrame, its `kind`.")
        self.kind = kind or as_inputs(predict)[0]  # type: ignore[misc]

    def read(self, path: Any, like: dict[str, Any] | None = None) -> Rows:
        return super().read(self._labelled(path, self.kind, like) if isinstance(path, tuple) else path, like)

    def predict_dataloader(self) -> DataLoader[Batch]:
        if self.predict is None or hasattr(self.predict, "columns"):
            return super().predict_dataloader()
        inputs = as_inputs(self.predict, self.kind)[1]
        return self.loader(unlabelled_rows(self.kind, inputs, row_numbers(len(inputs))), "predict")

    def _labelled(self, pair: tuple[Any, Any], kind: Kind | None, like: dict[str, Any] | None = None) -> Rows:
        inputs, targets = pair
        return labelled_rows(
            inputs, Targets.of(targets, self.label_names, self.label_separator), self, kind, like
        )


def unpack_batch(batch: Any, kind: Kind) -> tuple[Inputs, Tensor | None, Tensor | None]:
    """The inputs, targets and mask in a batch of a user's own DataLoader. It may hold inputs alone."""
    is_tuple = isinstance(batch, list | tuple) and not isinstance(batch[0], str | os.PathLike)
    inputs, *labels = batch if is_tuple else [batch]
    shapes = {getattr(part, "shape", ()) for part in labels}
    is_sound = len(labels) <= 2 and len(shapes) <= 1 and all(len(shape) == 2 for shape in shapes)
    if isinstance(inputs, Mapping) or not is_sound:
        raise InputError(
            "A DataLoader's batches must be (inputs, targets) or (inputs, targets, mask), where the targets "
            "and the mask are tensors of rows x labels. For lists of labels, use InMemory(inputs, targets)."
        )
    if isinstance(inputs, Tensor):
        inputs = inputs.detach().cpu().to_dense()
        inputs = inputs.float() if inputs.is_floating_point() else inputs
        # torch has an image's channels first, and NumPy last.
        inputs = (inputs.movedim(1, -1) if kind == "image" and inputs.ndim == 4 else inputs).numpy()
    targets, mask, *_ = (*map(torch.as_tensor, labels), None, None)
    return as_inputs(inputs, kind)[1], targets, mask


def read_loader(loader: Any, kind: Kind, label_names: list[str] | None) -> InMemory:
    """The rows of a user's own DataLoader, all as training rows. By default, labels are named by number."""
    if not isinstance(loader, DataLoader):
        raise InputError(f"A task takes one DataLoader or a DataModule, not a {type(loader).__name__}.")
    parts: list[Any] = []
    matrices = []
    for batch in each_row_once(loader):
        inputs, targets, mask = unpack_batch(batch, kind)
        if targets is None:
            raise InputError("An untrained task needs targets: give batches of (inputs, targets[, mask]).")
        # A soft target counts as a positive from 0.5 up.
        values = targets.float().where((targets <= 0) | (targets >= 1), targets >= 0.5)
        values = values if mask is None else values.where(mask.bool(), torch.nan)
        parts.append(inputs)
        matrices.append(sparse.csr_array(values.numpy(force=True)))
    if not parts:
        raise InputError("The DataLoader gave no batch, so there is nothing to learn from.")
    if kind == "table":
        blocks = [part.values for part in parts]
        whole = sparse.vstack(blocks) if sparse.issparse(blocks[0]) else np.concatenate(blocks)
    else:
        whole = [one for part in parts for one in part]
    data = InMemory(whole, sparse.vstack(matrices), label_names=label_names, kind=kind)
    return data.with_splits(Splits(data.train))  # type: ignore[arg-type]
