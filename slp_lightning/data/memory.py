"""A DataModule of rows in memory."""

from collections.abc import Sequence
from typing import Any

from slp_lightning.data.arrays import Targets, as_inputs, labelled_rows
from slp_lightning.data.batches import SplitLoader
from slp_lightning.data.files import FileDataModule
from slp_lightning.data.formats import Rows
from slp_lightning.data.formats.rows import row_numbers
from slp_lightning.data.module import unlabelled_rows
from slp_lightning.errors import InputError
from slp_lightning.inputs import Kind

__all__ = ["InMemory"]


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

    def predict_dataloader(self) -> SplitLoader:
        if self.predict is None or hasattr(self.predict, "columns"):
            return super().predict_dataloader()
        inputs = as_inputs(self.predict, self.kind)[1]
        return SplitLoader(self, unlabelled_rows(self.kind, inputs, row_numbers(len(inputs))), "predict")

    def _labelled(self, pair: tuple[Any, Any], kind: Kind | None, like: dict[str, Any] | None = None) -> Rows:
        inputs, targets = pair
        return labelled_rows(
            inputs, Targets.of(targets, self.label_names, self.label_separator), self, kind, like
        )
