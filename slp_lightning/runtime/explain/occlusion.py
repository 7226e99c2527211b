"""Reasons from any model: how far a score falls without a word, a feature or a region of an image."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from itertools import pairwise, product
from typing import Any

import numpy as np
from scipy import sparse

from slp_lightning.preprocessing.inputs import FeatureTable, Inputs, MixedRow, cells_of, value_text
from slp_lightning.preprocessing.words import WORD_PATTERN, split_words

_SPACES = re.compile(" +")
_MOST_WORDS, _WIDE_ROW, _IMAGE_SIDE = 100, 100, 512
# The words in a passage, and those from its start to the next one's.
_PASSAGE, _STRIDE = 40, 32


def has_letter(word: str) -> bool:
    return any(map(str.isalpha, word))


class Parts(ABC):
    """One input. Nothing is worked out until it is asked for, since many rows have no label to explain."""

    budget = 9
    """How many times the input may be scored with something left out."""

    def __init__(self, whole: Any) -> None:
        self.whole = whole

    @property
    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def without(self, groups: Sequence[Sequence[int]]) -> Inputs:
        """For each group of positions in `names`, the input without those parts."""

    def name_of(self, group: Sequence[int]) -> str:
        return " to ".join(dict.fromkeys([self.names[group[0]], self.names[group[-1]]]))


class Words(Parts):
    """A text's first distinct words, in lower case. A word is taken out wherever it occurs."""

    def __init__(self, whole: str) -> None:
        # Feature columns take one of the scorings.
        self.whole, self.budget = whole, self.budget - bool(cells_of(whole))

    @cached_property
    def names(self) -> list[str]:
        words = list(dict.fromkeys(split_words(self.whole)))
        return (list(filter(has_letter, words)) or words)[:_MOST_WORDS]

    def name_of(self, group: Sequence[int]) -> str:
        return " ".join(self.names[at] for at in group)

    def without(self, groups: Sequence[Sequence[int]]) -> list[str]:
        # The words are at the odd places, as they are written, for the models that read capitals.
        pieces = np.array(re.split(f"({WORD_PATTERN})", unicodedata.normalize("NFKC", self.whole)), object)
        positions = {word: at for at, word in enumerate(self.names)}
        owners = np.full(len(pieces), -1)
        owners[1::2] = [positions.get(word.lower(), -1) for word in pieces[1::2]]
        texts = ("".join(np.where(np.isin(owners, group), " ", pieces)) for group in groups)
        return [MixedRow(_SPACES.sub(" ", text).strip(), cells_of(self.whole)) for text in texts]


class Cells(Parts):
    """The filled feature columns beside a text. One that is taken out is empty.

    They are scored beside only so many `characters` of the text, so that all of them cost about one scoring.
    """

    budget = 16

    def __init__(self, whole: Any, characters: int) -> None:
        self.whole, self._characters = whole, characters

    @cached_property
    def _columns(self) -> list[str]:
        return [name for name, value in cells_of(self.whole).items() if value != ()]

    @cached_property
    def names(self) -> list[str]:
        return [f"{name} = {value_text(self.whole.cells[name])}" for name in self._columns]

    def without(self, groups: Sequence[Sequence[int]]) -> list[str]:
        emptied = (dict.fromkeys((self._columns[at] for at in group), ()) for group in groups)
        return [MixedRow(self.whole[: self._characters], self.whole.cells | own) for own in emptied]


class Features(Parts):
    """A table's row. A feature that is taken out is missing, so the model puts the training mean for it."""

    whole: FeatureTable
    # A batch of rows costs little more than one.
    budget = 64

    def __init__(self, whole: FeatureTable, dates: Container[str] = ()) -> None:
        self.whole, self._dates = whole, dates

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

    @cached_property
    def names(self) -> list[str]:
        return [self.whole.shown(column, self._values[column], self._dates) for column in self._columns]

    def without(self, groups: Sequence[Sequence[int]]) -> FeatureTable:
        rows = np.tile(self._values, (len(groups), 1))
        for row, group in zip(rows, groups, strict=True):
            row[self._columns[list(group)]] = np.nan
        return FeatureTable(rows, self.whole.names, self.whole.categories)


class Regions(Parts):
    """A grid over an image. A region that is taken out gets the image's mean colour."""

    # Across and down, in percent.
    _SPANS = tuple((x, y) for y, x in product(pairwise((0, 33, 67, 100)), repeat=2))

    @cached_property
    def _image(self) -> Any:
        # Imported late, as only an image model's export comes with Pillow.
        from slp_lightning.preprocessing.images import load_image

        image = load_image(self.whole, min_side=_IMAGE_SIDE)
        return image.resize((min(image.width, _IMAGE_SIDE), min(image.height, _IMAGE_SIDE)))

    @cached_property
    def names(self) -> list[str]:
        return [f"x {x[0]}-{x[1]}%, y {y[0]}-{y[1]}%" for x, y in self._SPANS]

    def without(self, groups: Sequence[Sequence[int]]) -> list[Any]:
        colour = tuple(round(mean) for mean in np.mean(self._image, axis=(0, 1)))
        images = [self._image.copy() for _ in groups]
        for image, group in zip(images, groups, strict=True):
            for x, y in (self._SPANS[at] for at in group):
                left, right = (image.width * share // 100 for share in x)
                top, bottom = (image.height * share // 100 for share in y)
                image.paste(colour, (left, top, right, bottom))
        return images


def occlude(parts: Parts, score: Callable[[Inputs], np.ndarray]) -> tuple[list[str], np.ndarray]:
    """Names, and names x labels falls, given a function from inputs to inputs x labels.

    Where there are more parts than the budget, half of it goes on groups of them. The other half goes on the
    parts of the groups that count most, or on smaller groups.
    """

    def split(positions: Any, count: int) -> list[list[int]]:
        return [group.tolist() for group in np.array_split(positions, count) if len(group)]

    count, left = len(parts.names), parts.budget // 2
    groups = split(np.arange(count), parts.budget - (left if count > parts.budget else 0))
    scores = score(parts.without([[], *groups]))
    falls = scores[0] - scores[1:]
    if count > parts.budget:
        # Each label has an equal say in which groups are opened.
        order = np.argsort(-(falls / falls.max(axis=0).clip(min=1e-6)).clip(min=0).sum(axis=1), kind="stable")
        opened = order[: max(left // len(groups[0]), 1)]
        inner = split([part for group in opened for part in groups[group]], left)
        inner_falls = scores[0] - score(parts.without(inner))
        # A whole group is a vague reason, so it stays only where it says more than those that were opened.
        falls *= falls > falls[opened].max(axis=0)
        groups, falls = groups + inner, np.concatenate([falls, inner_falls])
    return list(map(parts.name_of, groups)), falls


def occlude_passages(words: Parts, score: Callable[[Inputs], np.ndarray]) -> tuple[list[str], np.ndarray]:
    """`occlude` for a model that reads a whole text, at a cost that grows with its length.

    A long text's passages are scored alone, and each label's words are looked for in its best passage.
    """
    if len(words.names) < _MOST_WORDS:
        return occlude(words, score)
    text, cells = words.whole, cells_of(words.whole)
    starts = [word.start() for word in re.finditer(WORD_PATTERN, text)]
    ends = [*starts[_PASSAGE::_STRIDE], len(text)]
    passages = [MixedRow(text[start:end], cells) for start, end in zip(starts[::_STRIDE], ends, strict=False)]
    best, names, falls = score(passages).argmax(axis=0), [], []
    for number in (chosen := np.unique(best)):
        parts = Words(passages[number])
        parts.budget = 6 * len(passages) // len(chosen)
        own_names, own_falls = occlude(parts, score)
        names += own_names
        falls.append(own_falls * (best == number))
    return names, np.concatenate(falls)
