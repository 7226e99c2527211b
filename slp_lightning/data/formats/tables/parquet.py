"""Parquet files, with the classes and images of Hugging Face."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from slp_lightning.data.formats.files import refusing_damage
from slp_lightning.data.formats.image_files import image_in_cell
from slp_lightning.data.formats.names import LABEL_NAMES
from slp_lightning.data.formats.options import InputFile
from slp_lightning.data.formats.tables.table import Record, Table
from slp_lightning.preprocessing.cells import clean_name, loose_name
from slp_lightning.utils.limits import MAX_UNPACKED_BYTES

_BATCH_ROWS, _BATCH_BYTES = 512, 2_000_000


def parquet_table(source: InputFile, file: BinaryIO) -> Table:
    """The fields of a struct are columns called `outer.inner`."""
    path, streamed = source.path, not source.need_labels
    with refusing_damage(path, "Parquet file"):
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        types = [(name, column.type) for name, column in _columns(parquet.schema_arrow.empty_table())]
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    MAX_UNPACKED_BYTES.check(sum(group.total_byte_size for group in groups), path)
    held: list[pa.RecordBatch] = []

    def take_arrow(count: int) -> list[pa.ChunkedArray]:
        rows = pa.Table.from_batches(held)
        held[:] = rows.slice(count).to_batches()
        return [column for _, column in _columns(rows.slice(0, count))]

    def records() -> Iterator[Record]:
        number, size = 1, 0
        with refusing_damage(path, "Parquet file"):
            # A row group at a time, or the reader keeps what it has read.
            for position, group in enumerate(groups):
                rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
                for batch in parquet.iter_batches(rows, row_groups=[position], use_threads=False):
                    # Parquet stores a repeated value once, so the declared size can be far too small.
                    MAX_UNPACKED_BYTES.check(size := size + batch.nbytes, path)
                    if streamed:
                        held.append(batch)
                    columns = [_values(column) for _, column in _columns(batch)]
                    yield from enumerate(zip(*columns, strict=True), number)
                    number += batch.num_rows

    table = Table(path, [name for name, _ in types], records(), min_rows=parquet.metadata.num_rows)
    table.take_arrow = take_arrow if streamed else None
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        features = json.loads(parquet.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        table.class_names = dict(_class_names(features, ""))
    table.label_candidates = [n for n, kind in types if n in table.class_names and pa.types.is_nested(kind)]
    return table


def arrow_rows(batch: pa.RecordBatch) -> list[dict[str, object]]:
    """Arrow's rows by column name, with the cells that they would have in a Parquet file."""
    columns = {clean_name(name): _values(column) for name, column in _columns(batch)}
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _columns(batch: pa.RecordBatch | pa.Table) -> Iterator[tuple[str, pa.Array]]:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        is_struct = pa.types.is_struct(column.type) and not _may_be_images(column.type)
        if is_struct and loose_name(name) not in LABEL_NAMES:
            yield from zip((f"{name}.{field.name}" for field in column.type), column.flatten(), strict=True)
        else:
            yield name, column


def _values(column: pa.Array) -> list[object]:
    # Python's own times hold neither nanoseconds nor every time zone.
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp(column.type.unit)).cast(pa.timestamp("us"), safe=False)
    if pa.types.is_map(column.type):
        return [pairs and {str(key): value for key, value in pairs} for pairs in column.to_pylist()]
    return list(map(image_in_cell, column.to_pylist())) if _may_be_images(column.type) else column.to_pylist()


def _may_be_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return {field.name for field in kind} == {"bytes", "path"}
    return kind in (pa.binary(), pa.large_binary())


def _class_names(feature: Any, column: str) -> Iterator[tuple[str, list[str]]]:
    """The names of each `ClassLabel` column, from Hugging Face's description of the features."""
    if isinstance(feature, list):
        yield from _class_names(feature[0], column)
    elif isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        yield column, [clean_name(str(name)) for name in feature["names"]]
    elif isinstance(feature, dict):
        for name, inner in feature.items():
            yield from _class_names(inner, column if "_type" in feature else f"{column}.{name}".lstrip("."))
