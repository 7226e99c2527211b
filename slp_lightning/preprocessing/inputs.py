"""A model's inputs before any preprocessing, as readers make them, and hashes of their content."""

import hashlib
import zlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

Kind: TypeAlias = Literal["text", "image", "table"]
Value: TypeAlias = float | datetime | tuple[str, ...]
"""A number, a date, or the categories in a cell. A cell that is empty has none."""
EPOCH = datetime(1970, 1, 1)
# Databases write the calendar's last moment for "never", which must not be rounded past its end.
_FIRST_DAY, _LAST_DAY = (datetime.min - EPOCH).days, (datetime.max - EPOCH).days
_ORIENTATION = 0x0112  # The EXIF tag.


class MixedRow(str):
    """A text with the `cells` of the row's feature columns. To whatever reads only text, it is that text.

    `gaps` are its places at which reading has dropped a character of what was written.
    """

    cells: dict[str, Value]
    gaps: Sequence[int]

    def __new__(
        cls, text: str, cells: dict[str, Value] | None = None, gaps: Sequence[int] = ()
    ) -> "MixedRow":
        row = super().__new__(cls, text)
        row.cells, row.gaps = cells or {}, gaps
        return row


def cells_of(text: object) -> dict[str, Value]:
    return text.cells if isinstance(text, MixedRow) else {}


def as_datetime(days: float) -> datetime:
    """The moment so many days after `EPOCH`."""
    return EPOCH + timedelta(seconds=round(min(max(float(days), _FIRST_DAY), _LAST_DAY) * 86_400))


def value_text(value: Value) -> str:
    """A cell as a person would write it."""
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return ", ".join(value) if isinstance(value, tuple) else str(np.float32(value)).removesuffix(".0")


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

    def shown(self, column: int, value: float, dates: Container[str]) -> str:
        """A cell as `name = value`. `dates` are the columns that hold days since 1970."""
        if (name := self.names[column]) in dates:
            return f"{name} = {as_datetime(value).date()}"
        categories = self.categories.get(name)
        return f"{name} = {categories[int(value)] if categories else format(value, '.6g')}"


@dataclass(frozen=True)
class EmbeddedImage:
    """The bytes of an image file that a table holds in a cell, and what messages call it."""

    content: bytes = field(repr=False)
    name: str = field(compare=False)

    def __str__(self) -> str:
        return self.name

    def __sizeof__(self) -> int:
        return len(self.content)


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


def row_digests(inputs: Inputs, kind: Kind) -> list[bytes]:
    """A 16-byte hash of each input."""
    if isinstance(inputs, FeatureTable):
        return [_digest(row) for row in _feature_rows(_canonical(inputs))]
    if kind == "text":
        rows = (f"{text}{sorted(cells_of(text).items()) or ''}" for text in inputs)
        return [_digest(row.encode("utf-8", "surrogatepass")) for row in rows]
    return [_digest(_image_bytes(image)) for image in inputs]


def short_digests(digests: list[bytes]) -> np.ndarray:
    """The first 8 bytes of each hash as an integer, which is how a model remembers its training rows."""
    return np.frombuffer(b"".join(digests), dtype="<i8")[::2].astype(np.int64)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def _image_bytes(image: Any) -> bytes:
    if isinstance(image, str | Path):
        return Path(image).read_bytes()
    if isinstance(image, EmbeddedImage):
        return image.content
    pixels = np.asarray(image)
    return f"{pixels.shape}{_how_shown(image) or ''}".encode() + pixels.tobytes()


def _how_shown(image: Any) -> list[Any]:
    """What a PIL image's look depends on beside its pixels, where that is not the usual."""
    if not hasattr(image, "getpalette"):
        return []
    found = [image.getpalette(), image.info.get("transparency"), image.getexif().get(_ORIENTATION, 1)]
    return [] if found == [None, None, 1] else found


def _canonical(table: FeatureTable) -> np.ndarray | sparse.csr_array:
    """The values, whatever the order of the columns and whichever other categories the file has."""
    order = np.argsort(table.names, kind="stable")
    if sparse.issparse(table.values):
        # Sparse files declare their categories, so a code does not depend on the other rows.
        return sparse.csr_array(table.values[:, order]).sorted_indices()
    values = table.values[:, order]
    for position, column in enumerate(order):
        if names := table.categories.get(table.names[column]):
            # 24 bits, which float32 holds exactly.
            codes = np.array([zlib.crc32(name.encode("utf-8", "surrogatepass")) >> 8 for name in names])
            known = ~np.isnan(values[:, position])
            values[known, position] = codes[values[known, position].astype(np.intp)]
    return values


def _feature_rows(values: np.ndarray | sparse.csr_array) -> list[bytes]:
    if isinstance(values, np.ndarray):
        return [row.tobytes() for row in values]
    columns, data = values.indices.astype(np.int64), values.data
    spans = map(slice, values.indptr[:-1], values.indptr[1:])
    return [columns[span].tobytes() + data[span].tobytes() for span in spans]
