"""An input as parts that can be taken out: a text's words, or a row's features."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from slp_lightning.errors import InputError
from slp_lightning.inputs import FeatureTable, Inputs, Kind
from slp_lightning.models.words import WORD_PATTERN, split_words

if TYPE_CHECKING:
    from slp_lightning.runtime.feeds import ColumnFeed

_SPACES = re.compile(" +")
_WIDE_ROW = 100


class Parts(ABC):
    """One input. Nothing is worked out until it is asked for, since many rows have no label to explain."""

    def __init__(self, whole: Any) -> None:
        self.whole = whole

    @cached_property
    def names(self) -> list[str]:
        return self._names()

    @abstractmethod
    def _names(self) -> list[str]: ...

    @abstractmethod
    def without(self, groups: Sequence[Sequence[int]]) -> Inputs:
        """For each group of positions in `names`, the input without those parts."""


class Words(Parts):
    """A text's distinct words, in lower case. A word is taken out wherever it occurs."""

    def _names(self) -> list[str]:
        return list(dict.fromkeys(split_words(self.whole)))

    def without(self, groups: Sequence[Sequence[int]]) -> list[str]:
        # The words are at the odd places, as they are written, for the models that read capitals.
        pieces = np.array(re.split(f"({WORD_PATTERN})", unicodedata.normalize("NFKC", self.whole)), object)
        positions = {word: at for at, word in enumerate(self.names)}
        owners = np.full(len(pieces), -1)
        owners[1::2] = [positions.get(word.lower(), -1) for word in pieces[1::2]]
        texts = ("".join(np.where(np.isin(owners, group), " ", pieces)) for group in groups)
        return [_SPACES.sub(" ", text).strip() for text in texts]


class Features(Parts):
    """A table's row. A feature that is taken out is missing, so the model puts the training mean for it."""

    whole: FeatureTable

    @cached_property
    def _values(self) -> np.ndarray:
        values: Any = self.whole.values
        return (values.toarray() if sparse.issparse(values) else values)[0]

    @cached_property
    def _columns(self) -> np.ndarray:
        is_part = ~np.isnan(self._values)
        if len(is_part) > _WIDE_ROW and np.count_nonzero(self._values) < len(is_part) / 2:
            # Of sparse features, such as word counts, only those that are present make a reason.
            is_nominal = np.array([name in self.whole.categories for name in self.whole.names])
            is_part &= (self._values != 0) | is_nominal
        return np.flatnonzero(is_part)

    def _names(self) -> list[str]:
        def shown(name: str, value: float) -> str:
            categories = self.whole.categories.get(name)
            return f"{name} = {categories[int(value)] if categories else format(value, '.6g')}"

        return [shown(self.whole.names[column], self._values[column]) for column in self._columns]

    def without(self, groups: Sequence[Sequence[int]]) -> FeatureTable:
        rows = np.tile(self._values, (len(groups), 1))
        for row, group in zip(rows, groups, strict=True):
            row[self._columns[list(group)]] = np.nan
        return FeatureTable(rows, self.whole.names, self.whole.categories)


def parts_of(kind: Kind, columns: "ColumnFeed | None", inputs: Any) -> Iterator[Parts]:
    """The parts of each input, which may come in any form that the model takes."""
    if kind == "text":
        return map(Words, inputs)
    if kind == "image":
        from slp_lightning.explaining.regions import Regions

        return map(Regions, inputs)
    if columns is None:
        raise InputError(
            "A table model is explained by marking its features as missing, which needs FeatureEncoder. "
            "This model has an encoder of its own."
        )
    table = columns.table(inputs)
    return (Features(table.take(np.array([row]))) for row in range(len(table)))
