"""What the server needs of a model, whether that comes from a checkpoint or from an exported folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slp_lightning.inputs import Kind
from slp_lightning.runtime.feeds import ColumnFeed
from slp_lightning.runtime.model import Model


@dataclass(frozen=True)
class Served:
    """A model's description and its functions, each of which takes inputs and `min_probability`.

    Attributes:
        columns: For a table model, each column's categories, or None where it holds numbers.
    """

    kind: Kind
    label_names: list[str]
    columns: dict[str, list[str] | None] | None
    predict: Callable[..., list[Any]]
    explain: Callable[..., list[Any]]
    unproven_labels: Sequence[str] = ()

    @classmethod
    def of_folder(cls, folder: Path) -> "Served":
        model = Model(folder)
        return cls.of(model, model.kind, model.contents.columns)

    @classmethod
    def of(cls, model: Any, kind: Kind, table: ColumnFeed | None) -> "Served":
        columns = {name: table.categories.get(name) for name in table.names} if table else None
        return cls(kind, model.label_names, columns, model.predict, model.explain, model.unproven_labels)
