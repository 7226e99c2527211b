"""The model of an exported folder, and how it is stored: as JSON and arrays, with nothing pickled."""

import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from slp_lightning.errors import InputError
from slp_lightning.preprocessing.inputs import Inputs, Kind, take_inputs
from slp_lightning.preprocessing.schema import Schema, frame_records
from slp_lightning.preprocessing.words import are_blank
from slp_lightning.runtime.explain import Explainer
from slp_lightning.runtime.prediction import DecisionRule
from slp_lightning.runtime.predictor import BasePredictor
from slp_lightning.runtime.scorers import (
    ColumnFeed,
    Reranked,
    Scorer,
    SparseLinear,
    parts_of,
    truncations,
    word_checks,
)
from slp_lightning.utils.class_paths import current_path, current_state

DESCRIPTION, ARRAYS, SAMPLES = "runtime.json", "runtime.npz", "samples.json"
FORMAT_VERSION = 1

_TOLERANCE = 1e-4
# An exported folder has this package under another name.
_PACKAGE = __name__.partition(".")[0]
_HOMES = ("runtime.", "reranking.", "preprocessing.")


@dataclass(frozen=True, kw_only=True)
class Contents(DecisionRule):
    """What an exported folder stores: the decision rule, and the scorer whose logits it takes.

    Attributes:
        version: That of the slp_lightning which wrote it.
        columns: The columns of a table model.
        reads_names: Whether a network weighs the labels' names.
        keeps_rows: Whether it may hold its training rows, as those that do not say so did.
        schema: How a row is read. Earlier releases stored none.
        layout: What else was found of the training file, such as its column of ids.
    """

    version: str
    kind: Kind
    columns: ColumnFeed | None
    scorer: Scorer
    reads_names: bool
    keeps_rows: bool = True
    schema: Schema | None = None
    layout: dict[str, Any] | None = None
    batch_size: int = 32
    is_linear_table: bool = False


class Model(BasePredictor):
    """An exported model, ready to use: `Model("exported").predict(["some text"])`."""

    def __init__(self, folder: str | Path) -> None:
        self.contents = stored = _load(Path(folder).expanduser())
        super().__init__(stored.kind, stored, stored.columns, stored.keeps_rows, stored.schema or Schema())
        self.layout, self.batch_size = (stored.layout or {}) | vars(self.schema), stored.batch_size
        self._word_checks = list(word_checks(stored.scorer))

    @cached_property
    def explainer(self) -> Explainer:
        stored = self.contents
        reranked = stored.scorer if isinstance(stored.scorer, Reranked) else None
        views = reranked.views if reranked else None
        return Explainer(
            self.kind,
            self.label_names,
            stored.slopes,
            self.logits,
            self.columns,
            stored.reads_names,
            reranked,
            views,
            prior_logits=stored.prior_logits,
            dates=self.schema.dates,
            truncations=truncations(stored.scorer),
            linear=[part for part in parts_of(stored.scorer) if isinstance(part, SparseLinear)],
            is_exact=stored.is_linear_table
            or (isinstance(stored.scorer, SparseLinear) and not stored.scorer.feed.embedder),
        )

    def _score(self, inputs: Inputs, batches: list[np.ndarray]) -> Iterator[np.ndarray]:
        return (self.contents.scorer.score(take_inputs(inputs, rows))[0] for rows in batches)

    def _blank(self, inputs: Any) -> np.ndarray:
        if self.kind != "text":
            return np.zeros(len(inputs), dtype=bool)
        return are_blank(inputs, self._word_checks)

    def _read_frame(self, frame: Any) -> Any:
        if self.kind == "image":
            raise InputError("This model takes a list of images. Give it one column of the DataFrame.")
        return frame_records(frame)


def is_export(path: Path) -> bool:
    return (path / DESCRIPTION).is_file() or (path / "model.onnx").is_file()


def disagreements(folder: Path) -> list[str]:
    """A sentence for each sample on which the folder's model does not give the recorded output."""
    samples, model = json.loads((folder / SAMPLES).read_bytes()), Model(folder)
    inputs = [folder / one["input"] if model.kind == "image" else one["input"] for one in samples]
    found = []
    for number, (sample, record) in enumerate(zip(samples, model.predict(inputs), strict=True), start=1):
        expected = sample["output"]
        if set(record.labels) != set(expected["labels"]):
            found.append(f"Sample {number} gets {record.labels}, and should get {expected['labels']}.")
        elif not (gap := _largest_gap(record.scores, expected["scores"])) <= _TOLERANCE:
            found.append(f"A probability of sample {number} is off by {gap:.1e}.")
    return found


def _largest_gap(first: dict[str, Any], second: dict[str, Any]) -> float:
    # Rounding may decide which label is the last of a row's best, so only those that both list are compared.
    return max((abs(first[name] - second[name]) for name in first.keys() & second.keys()), default=1.0)


def save(content: Contents, folder: Path) -> None:
    """Write builtins, arrays, sparse matrices, paths of files in the folder, and objects made of these."""
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list | tuple):
            return [encode(item) for item in value]
        if isinstance(value, dict):
            return {"dict": {key: encode(item) for key, item in value.items()}}
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = value
            return {"array": name}
        if sparse.issparse(value):
            return {"csr": encode([value.data, value.indices, value.indptr]), "shape": encode(value.shape)}
        if isinstance(value, Path):
            return {"file": value.name}
        cls = type(value)
        package, _, module = cls.__module__.partition(".")
        if package != _PACKAGE:
            raise InputError(f"{cls.__name__} cannot be exported. Use Predictor or `predict` with it.")
        state = {
            name: encode(item)
            for name, item in vars(value).items()
            if not isinstance(getattr(cls, name, None), cached_property)
        }
        return {"class": f"{module}.{cls.__name__}", "state": state}

    description = {"format_version": FORMAT_VERSION, "content": encode(content)}
    np.savez(folder / ARRAYS, **arrays)
    (folder / DESCRIPTION).write_text(json.dumps(description), encoding="utf-8")


def _load(folder: Path) -> Contents:
    """What `save` was given, with lists in the place of tuples."""
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{folder} has no {DESCRIPTION}. Name a folder that `slp-lightning export` wrote.")
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        if description["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} is from a later version. Use its own slp_runtime, or upgrade.")
        with np.load(folder / ARRAYS, allow_pickle=False) as arrays:
            return _decode(description["content"], arrays, folder)
    except InputError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        LookupError,
        AttributeError,
        ImportError,
        zipfile.BadZipFile,
    ) as error:
        raise InputError(f"{folder} is incomplete or damaged ({error}). Copy it again, whole.") from error


def _decode(value: Any, arrays: Any, folder: Path) -> Any:
    def decode(item: Any) -> Any:
        return _decode(item, arrays, folder) if isinstance(item, list | dict) else item

    if isinstance(value, list):
        return [decode(item) for item in value]
    if "dict" in value:
        return {key: decode(item) for key, item in value["dict"].items()}
    if "array" in value:
        return arrays[value["array"]]
    if "csr" in value:
        matrix = sparse.csr_array(tuple(decode(value["csr"])), tuple(value["shape"]))
        # SciPy's products trust the indices, and would read outside the arrays of a damaged file.
        matrix.check_format()
        return matrix
    if "file" in value:
        return (folder / Path(value["file"]).name).resolve(strict=True)
    module, _, name = current_path(value["class"]).rpartition(".")
    cls: Any = getattr(import_module(f"{_PACKAGE}.{module}"), name) if module.startswith(_HOMES) else None
    # A module also holds what it has imported.
    if not (isinstance(cls, type) and cls.__module__.startswith(f"{_PACKAGE}.")):
        raise ValueError(f"{value['class']} is no part of a model")
    made: Any = object.__new__(cls)
    vars(made).update({key: decode(item) for key, item in current_state(value["state"]).items()})
    return made
