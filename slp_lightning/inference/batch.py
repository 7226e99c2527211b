"""Labelling files a chunk at a time, with a checkpoint's model or an export's. Nothing here imports torch."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from slp_lightning.data.formats import Chunk, ReadOptions, stream_inputs
from slp_lightning.data.formats.files import format_suffix
from slp_lightning.data.formats.image_files import find_images, is_voc
from slp_lightning.data.formats.names import has_image_suffix
from slp_lightning.data.formats.read import NoRowsError
from slp_lightning.data.formats.tables.parquet import arrow_rows
from slp_lightning.data.formats.write import (
    DELIMITERS,
    JSON_LINES,
    Columns,
    as_arrow,
    format_of,
    table_writer,
)
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.schema import columns_by_name
from slp_lightning.runtime.model import Model
from slp_lightning.runtime.options import PredictOptions
from slp_lightning.runtime.prediction import blank_rows_note, warn_of_broken_rows
from slp_lightning.runtime.predictor import BasePredictor
from slp_lightning.utils.files import protect, require_free

log = logging.getLogger(__name__)

Sources: TypeAlias = dict[str, Path]
"""The inputs of one output file, by the names that the output calls them."""

_SCORES_AT_ONCE, _ROWS_AT_ONCE = 2_000_000, 4096
# An image's features can be large, and it is slow enough that small pieces cost nothing.
_IMAGES_AT_ONCE = 64
# Scoring a text takes some twenty times its own size.
_BYTES_AT_ONCE = {"text": 1_000_000, "table": 50_000_000, "image": 50_000_000}
_TABLES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx", ".arff", ".svm")

loaded_once = lru_cache(maxsize=2)(Model)
"""For processes that get one task after another, as Spark's do."""


def chunk_rows(predictor: BasePredictor, batch_size: int) -> int:
    """The most rows to hold in memory at once: a whole number of batches."""
    most = min(_ROWS_AT_ONCE, _SCORES_AT_ONCE // (predictor.rule.top_k or len(predictor.label_names)))
    return batch_size * max((_IMAGES_AT_ONCE if predictor.kind == "image" else most) // batch_size, 1)


def read_chunks(
    predictor: BasePredictor,
    source: Any,
    reading: ReadOptions | None,
    batch_size: int,
    keep: Sequence[str] | None = None,
) -> Iterator[Chunk]:
    """The rows of a file, read as the training file was, in chunks that are limited in rows and in size."""
    return stream_inputs(
        source,
        reading,
        kind=predictor.kind,
        like=predictor.layout or None,
        keep_columns=keep or (),
        chunk_rows=chunk_rows(predictor, batch_size),
        chunk_bytes=_BYTES_AT_ONCE[predictor.kind],
    )


@dataclass
class Labeller(PredictOptions):
    """A model with the options of `predict`.

    Attributes:
        reading: How to read the rows, where that differs from training.
        batch_size: How many rows are scored at once. By default, as in training.
    """

    predictor: BasePredictor
    reading: ReadOptions | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        self.rule = rule = self.predictor.rule.with_cuts(self.min_probability, self.review_above)
        self.size = self.predictor.batch_size if self.batch_size is None else self.batch_size
        self.counts: Counter[str] = Counter()
        self.written: set[Path] = set()
        for option, value in (("data.batch_size", self.size), ("top_k", self.top_k)):
            if value is not None and value < 1:
                raise InputError(f"--{option} is {value}, but must be at least 1.")
        if rule.top_k and self.top_k and self.top_k > rule.top_k:
            raise InputError(
                f"--top_k is {self.top_k}, but this model of {len(rule.label_names):,} labels gives "
                f"probabilities to each row's {rule.top_k} best only. Ask for at most {rule.top_k}."
            )

    def plan(self, source: str | Path, output: str | Path) -> dict[Path, Sources]:
        """Each file to write, with its inputs. All are checked to be free before any work is done."""
        sources, target = _find_sources(source, self.predictor.kind), Path(output).expanduser()
        plan = {target: sources}
        if is_folder(output):
            plan = {target / "predictions.csv": sources}
            if not _are_images(sources):
                plan = {
                    target / _output_name(name or path.resolve().name): {"": path}
                    for name, path in sources.items()
                }
                if len(plan) < len(sources):
                    raise InputError(f"Two files of {source} would be written under one name. Rename one.")
        elif not format_of(target):
            raise InputError(
                f"--output is {str(output)!r}, but must end in .csv, .tsv, .jsonl or .parquet, or in / for a "
                "folder."
            )
        protect([*sources.values(), *vars(self.reading or ReadOptions()).values()])
        require_free([*plan, target] if any(target.glob("[!.]*")) else plan)
        escaped = [name for name in self.rule.label_names if "|" in name or "\\" in name]
        if escaped and any(format_of(path) in DELIMITERS for path in plan):
            log.warning(
                f"{output}: | joins the labels, so a | is written as \\| and a \\ as \\\\ in "
                f"{some_of(escaped)}."
            )
        return plan

    def label_files(self, sources: Sources, target: Path, writes: bool = True) -> None:
        """Write one table, whole or not at all. Of processes that share each batch, only one `writes`."""
        suffix, append = format_of(target), None
        with ExitStack() as stack:
            for name, chunk in self._chunks(sources):
                if not writes:
                    self.predictor.decisions(chunk.inputs, self.size, self.rule)
                    continue
                append = append or stack.enter_context(table_writer(target, types=self._arrow_types()))
                stored = chunk.arrow if suffix == ".parquet" else {}
                columns: Columns = {"file": [name] * len(chunk)} if name else {}
                columns["id"] = stored.get(None, chunk.ids)
                columns |= self._columns(chunk.inputs, maps_scores=suffix in JSON_LINES)
                kept = [stored.get(column, cells) for column, cells in chunk.kept.items()]
                append(columns | dict(zip(_free_names(list(chunk.kept), columns), kept, strict=True)))
                self.written.add(target)

    def label_arrow(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """The batch's own columns as they are, and then the predictions. An empty one shows the schema."""
        by_size = _BYTES_AT_ONCE[self.predictor.kind] * len(batch) // max(batch.nbytes, 1)
        step = max(min(chunk_rows(self.predictor, self.size), by_size), 1)
        for start in range(0, max(len(batch), 1), step):
            inputs: list[Any] = arrow_rows(piece := batch.slice(start, step))
            if self.predictor.kind == "image":
                column = self.predictor.layout.get("image_column") or "image"
                inputs = columns_by_name(inputs, [column])[column]
            added = as_arrow(self._columns(self.predictor._checked(inputs)), self._arrow_types())
            names = [*_free_names(piece.schema.names, added.column_names), *added.column_names]
            yield pa.record_batch([*piece.columns, *(one.combine_chunks() for one in added.columns)], names)

    def summary(self, source: str, output: str | Path) -> list[str]:
        """What a user should know of all the rows that have been labelled."""
        if not self.counts["rows"]:
            raise InputError(f"{source} has no rows to predict.")
        folder = Path(output).expanduser()
        if others := sorted({path for path in folder.rglob("[!.]*") if format_of(path)} - self.written):
            log.warning(f"{folder} also holds {some_of(others)}, which this command did not write.")
        warn_of_broken_rows(self.counts["broken"])
        blank = [blank_rows_note(self.counts["blank"])] if self.counts["blank"] else []
        return [f"Labelled {self.counts['rows']:,} rows.", *blank]

    def _chunks(self, sources: Sources) -> Iterator[tuple[str, Chunk]]:
        if _are_images(sources):
            if self.keep_columns:
                raise InputError("--keep_columns needs a table with named columns, and images are none.")
            whole = Chunk(list(sources.values()), list(sources))
            yield from (("", chunk) for chunk in whole.split(chunk_rows(self.predictor, self.size)))
            return
        for name, path in sources.items():
            try:
                for chunk in read_chunks(self.predictor, path, self.reading, self.size, self.keep_columns):
                    yield name, chunk
            except NoRowsError as error:
                # Tools that write a table in parts leave some of them empty.
                log.warning(str(error))

    def _columns(self, inputs: Any, maps_scores: bool = False) -> Columns:
        """The scores are a column a label, or one mapping if asked or where rows list only their best."""
        found = self.predictor.decisions(inputs, self.size, self.rule)
        self.counts.update(rows=len(inputs), blank=int(found.blank.sum()), broken=int(found.broken.sum()))
        columns: Columns = {"labels": found.named(found.predicted), **found.optional_columns()}
        names = np.array(self.rule.label_names, dtype=object)
        if self.explain:
            columns["explanations"] = self.predictor.explainer.explain(inputs, columns["labels"])
        if self.top_k:
            best = np.argsort(-found.probs, axis=1, kind="stable")[:, : self.top_k]
            columns["top_labels"] = names[np.take_along_axis(found.labels, best, 1)].tolist()
            columns["top_scores"] = _shortest(np.take_along_axis(found.probs, best, 1)).tolist()
        if self.scores and (maps_scores or self.rule.top_k):
            rows = zip(found.labels, _shortest(found.probs).tolist(), strict=True)
            columns["scores"] = [dict(zip(names[at], row, strict=True)) for at, row in rows]
        elif self.scores:
            columns.update(zip("score_" + names, _shortest(found.probs).T.tolist(), strict=True))
        return columns

    def _arrow_types(self) -> dict[str, pa.DataType]:
        names, number = pa.list_(pa.string()), pa.float64()
        types = dict.fromkeys(["labels", *self.rule.optional_columns], names)
        types |= {"needs_review": pa.bool_()} if self.review_above else {}
        types |= {"top_labels": names, "top_scores": pa.list_(number)} if self.top_k else {}
        if self.scores and self.rule.top_k:
            types["scores"] = pa.map_(pa.string(), number)
        elif self.scores:
            types |= {f"score_{name}": number for name in self.rule.label_names}
        return types


def is_folder(output: str | Path) -> bool:
    return str(output).endswith(("/", os.sep)) or Path(output).expanduser().is_dir()


def _find_sources(source: Any, kind: str) -> Sources:
    """The files of a folder or a glob, named by their paths within it. Any other source has no name."""
    if not isinstance(source, str | Path):
        return {"": source}
    path = Path(source).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises for a name that no file could have)
        if kind == "image" and (is_voc(path) or find_images(path)):
            return {"": path}
        root, matches = path, [path]
    elif os.path.lexists(path) or not glob.has_magic(str(source)):
        return {"": path}
    else:
        root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
        matches = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    within = {file for match in matches for file in match.rglob("*")}
    files = {
        file.relative_to(root).as_posix(): file for file in sorted({*matches, *within}) if file.is_file()
    }
    # Spark and the like keep their own notes in files such as _SUCCESS and .part-0.crc.
    files = {name: file for name, file in files.items() if "/." not in f"/{name}" and file.stat().st_size}
    sources = {
        name: file
        for name, file in files.items()
        if "/_" not in f"/{name}" and (file not in within or format_suffix(file) in _TABLES)
    }
    if not sources:
        raise InputError(f"{source} has no file to predict, such as a .csv, .jsonl or .parquet file.")
    if passed := sorted(files.keys() - sources.keys()):
        log.warning(f"{source}: passed over {some_of(passed)}. These are no tables, or start with _.")
    if _are_images(sources) and kind != "image":
        raise InputError(f"{source} holds images, but this is a {kind} model.")
    return sources


def _are_images(sources: Sources) -> bool:
    return all(map(has_image_suffix, sources))


def _output_name(name: str) -> str:
    return name if format_of(Path(name)) else f"{name}.csv"


def _free_names(kept: list[str], ours: Any) -> list[str]:
    """The names of the input's columns in the output, where one that is taken gets the prefix `input_`."""
    taken, names = {*map(str.casefold, ours)}, []
    for name in kept:
        new = name
        while new.casefold() in taken or (new != name and new in kept):
            new = f"input_{new}"
        names.append(new)
    return names


def _shortest(probs: np.ndarray) -> np.ndarray:
    """Float32 values without the noise digits that widening them would add."""
    return probs.astype(str).astype(np.float64) if probs.dtype == np.float32 else probs.astype(np.float64)
