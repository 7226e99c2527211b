"""What a model takes in, before any preprocessing. Readers make these, and encoders consume them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

Kind: TypeAlias = Literal["text", "image", "table"]


@dataclass(frozen=True)
class FeatureTable:
    """Feature vectors as a file gave them, unscaled.

    Attributes:
        values: Rows x columns in float32, dense or CSR. NaN marks a missing value.
        names: One name a column.
        categories: For each nominal column, by name, the values that its codes 0, 1, ... stand for.
    """

    values: np.ndarray | sparse.csr_array
    names: list[str]
    categories: dict[str, list[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return int(self.values.shape[0])

    def take(self, indices: np.ndarray) -> "FeatureTable":
        return replace(self, values=self.values[indices])


@dataclass(frozen=True)
class EmbeddedImage:
    """The bytes of an image file that a table holds in a cell, and what messages call it."""

    content: bytes = field(repr=False)
    name: str = field(compare=False)

    def __str__(self) -> str:
        return self.name


class Meaning(NamedTuple):
    """What is said of a label, beside its name."""

    description: str = ""
    synonyms: tuple[str, ...] = ()


# An image is a path, an `EmbeddedImage`, or pixels in memory (a uint8 array or a PIL image).
Inputs: TypeAlias = Sequence[str] | Sequence[Path] | Sequence[Any] | FeatureTable


def take_inputs(inputs: Inputs, indices: np.ndarray) -> Inputs:
    """The inputs at the given row positions."""
    if isinstance(inputs, FeatureTable):
        return inputs.take(indices)
    return [inputs[index] for index in indices.tolist()]
