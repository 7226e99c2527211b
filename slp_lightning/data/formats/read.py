"""Reading a file of any format: all its labelled rows, or its inputs to predict a chunk at a time."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from slp_lightning.data.formats.annotation_tools import as_plain_table
from slp_lightning.data.formats.arff import read_arff
from slp_lightning.data.formats.checks import warn_about_rows
from slp_lightning.data.formats.columns.marks import MarkReader
from slp_lightning.data.formats.columns.rows import InputReader, read_table_rows
from slp_lightning.data.formats.image_files import read_coco, read_images, read_voc
from slp_lightning.data.formats.label_file import merge_labels, read_aliases
from slp_lightning.data.formats.libsvm import read_libsvm
from slp_lightning.data.formats.options import InputFile, Layout, ReadOptions
from slp_lightning.data.formats.rows import Rows
from slp_lightning.data.formats.sources import (
    KIND_OF_FORMAT,
    LABEL_OPTIONS,
    identify,
    open_table,
    read_table,
    warn_about_idle_options,
)
from slp_lightning.data.formats.tables.typed import DataFrame
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.inputs import FeatureTable, Inputs, Kind, take_inputs
from slp_lightning.utils.limits import MAX_CELLS, MAX_LABELS

log = logging.getLogger(__name__)

# The columns are settled on this much at least, however small the chunks are.
_ROWS_TO_JUDGE_BY, _BYTES_TO_JUDGE_BY = 1000, 8_000_000


def read_rows(
    path: Path | str | DataFrame,
    options: ReadOptions | None = None,
    *,
    kind: Kind | None = None,
    like: dict[str, Any] | None = None,
) -> Rows:
    """Read labelled rows, and log how. Images are not opened.

    Args:
        path: A table, a VOC folder or list, a COCO, ARFF, LIBSVM or MATLAB file, or a pandas DataFrame.
        options: What the user has said about it. The rest is found, or refused if it is ambiguous.
        kind: The kind of input that the model takes. By default, the kind that the file seems to hold.
        like: The `layout` of the training rows, if this is a later file that should be read the same way.
    """
    source = identify(path, options, kind, like)
    path, own = source.path, source.options
    if source.format in ("folder", "image"):
        raise InputError(
            f"{path} has no labels, so it can only be predicted. To train or test, put its texts or image "
            "paths in one table with their labels, or give a VOC folder (Annotations/*.xml) or COCO file."
        )
    marks = MarkReader(own, nan_is_blank=source.format not in ("csv", "xlsx"))
    if source.format in KIND_OF_FORMAT:
        rows = read_whole(source)
        log.info(f"{path}: {len(rows):,} rows, read as {source.format.upper()}.")
        for option, found in (("group_column", rows.groups), ("time_column", rows.times)):
            if (column := getattr(own, option)) and found is None:
                raise InputError(f"{path} has no column {column!r} for --data.{option}. Use a CSV file.")
    else:
        if not len(block := read_table(source)):
            raise InputError(f"{path} has no rows below its header ({some_of(block.table.columns)}).")
        rows = read_table_rows(as_plain_table(block), source, marks)
    warn_about_idle_options(source, rows.kind, marks.used)
    MAX_LABELS.check(len(rows.label_names), path)
    if not rows.targets.nnz and not like:
        raise InputError(
            f"{path} has no labels at all: none of its {len(rows):,} rows has one. Check the label cells and "
            "--data.label_columns. A file without labels can only be predicted."
        )

    layout = replace(Layout.from_dict(rows.layout), format=source.format, options=source.given)
    layout.label_names = rows.label_names
    layout.aliases = read_aliases(own.label_aliases) if own.label_aliases else source.before.aliases
    if isinstance(rows.inputs, FeatureTable):
        layout.feature_names, layout.categories = rows.inputs.names, rows.inputs.categories
    if own.label_aliases and not like:
        _report_aliases(own.label_aliases, layout.aliases, rows.label_names)
    rows = replace(merge_labels(rows, layout.aliases), layout=asdict(layout))
    warn_about_rows(path, rows, layout)
    return rows


def read_whole(source: InputFile) -> Rows:
    """Read one of the formats that say themselves what their inputs and labels are."""
    if source.format in ("folder", "image"):
        return read_images(source.path)
    if source.format == "voc":
        return read_voc(source.path, need_labels=source.need_labels)
    if source.format == "coco":
        return read_coco(source)
    if source.format == "arff":
        return read_arff(source)
    if source.format == "libsvm":
        return read_libsvm(source)
    # Imported late, so that the other formats do not wait for scipy.io.
    from slp_lightning.data.formats.matlab import read_mat

    return read_mat(source)


def _report_aliases(path: str, aliases: dict[str, str], label_names: list[str]) -> None:
    if used := [name for name in label_names if name in aliases]:
        log.info(f"{path}: merged {some_of(f'{name} -> {aliases[name]}' for name in used)}.")
    if unused := sorted(aliases.keys() - set(label_names)):
        log.warning(f"{path}: no label is called {some_of(unused)}, so those aliases change nothing here.")


class NoRowsError(InputError):
    """A table to predict has only its header."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a file.

    Attributes:
        kept: The cells of the columns that are kept for the output.
        arrow: From a Parquet file, those columns as it stores them, and under None its column of ids.
    """

    inputs: Inputs
    ids: list[str]
    kept: dict[str, list[Any]] = field(default_factory=dict)
    arrow: dict[str | None, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def split(self, max_rows: int) -> Iterator["Chunk"]:
        for start in range(0, len(self), max_rows):
            rows = slice(start, min(start + max_rows, len(self)))
            kept = {name: cells[rows] for name, cells in self.kept.items()}
            arrow = {name: cells[rows] for name, cells in self.arrow.items()}
            yield Chunk(take_inputs(self.inputs, np.arange(start, rows.stop)), self.ids[rows], kept, arrow)


def stream_inputs(
    path: Path | str | DataFrame,
    options: ReadOptions | None = None,
    *,
    kind: Kind,
    like: dict[str, Any] | None = None,
    keep_columns: Sequence[str] | str = (),
    chunk_rows: int = 4096,
    chunk_bytes: int | None = None,
) -> Iterator[Chunk]:
    """Every row of a file, in order. Labels are not needed, and are ignored if there are any.

    Args:
        path: Whatever `read_rows` takes, a folder of images, one image, or text with one input a line.
        options: What the user has said about it.
        kind: The kind of input that the model takes.
        like: The `layout` of the training rows.
        keep_columns: The columns whose cells come along in `Chunk.kept`.
        chunk_rows: The most rows in a chunk.
        chunk_bytes: A chunk of a table also ends once its cells take this much memory.
    """
    source = identify(path, options, kind, like, need_labels=False)
    path = source.path
    warn_about_idle_options(source, kind, LABEL_OPTIONS)
    if source.format in KIND_OF_FORMAT:
        if keep_columns:
            raise InputError(f"--keep_columns needs a table with named columns, and {path} is none.")
        if not (rows := read_whole(source)):
            raise InputError(f"{path} holds no rows or images to predict.")
        log.info(f"{path}: {len(rows):,} rows to predict.")
        yield from Chunk(rows.inputs, rows.ids).split(chunk_rows)
        return
    with open_table(source) as table:
        kept = table.select(keep_columns, "--keep_columns")
        first_rows = max(chunk_rows, _ROWS_TO_JUDGE_BY)
        MAX_CELLS.check(min(first_rows, table.min_rows) * len(table.columns), path)
        block = table.read(first_rows, chunk_bytes and max(chunk_bytes, _BYTES_TO_JUDGE_BY), peek=True)
        if not len(block):
            raise NoRowsError(f"{path} has no rows to predict, only the header {some_of(table.columns)}.")
        reader = InputReader(block, source)
        log.info(f"{path}: {reader.describe()}.")
        rows_before = 0
        while len(block := table.read(chunk_rows, chunk_bytes)):
            cells, arrow = {column: list(block.cells(column)) for column in kept}, {}
            if table.take_arrow:
                stored = dict(zip(table.columns, table.take_arrow(len(block)), strict=True))
                wanted = [(None, reader.layout.id_column), *zip(kept, kept, strict=True)]
                arrow = {key: stored[column] for key, column in wanted if column}
            yield Chunk(reader.inputs(block), reader.ids(block, rows_before), cells, arrow)
            rows_before += len(block)
