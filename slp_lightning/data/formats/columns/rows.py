"""From the columns of a table to inputs, ids and labels."""

import base64
import logging
import re
from bisect import bisect
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

from slp_lightning.data.formats.columns.features import choose_features, read_features, trained_names
from slp_lightning.data.formats.columns.label_cells import read_label_cells
from slp_lightning.data.formats.columns.labels import choose_labels
from slp_lightning.data.formats.columns.long_tables import join_rows
from slp_lightning.data.formats.columns.marks import (
    OTHERS,
    UNCLEAR_OPTION,
    Mark,
    MarkReader,
    label_matrices,
    read_yes_no,
)
from slp_lightning.data.formats.columns.roles import Roles
from slp_lightning.data.formats.columns.vectors import with_class_names
from slp_lightning.data.formats.image_files import find_image_root, image_path
from slp_lightning.data.formats.options import InputFile, Layout
from slp_lightning.data.formats.rows import Rows
from slp_lightning.data.formats.tables.table import Block
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.cells import loose_name
from slp_lightning.preprocessing.dates import is_date, read_dates
from slp_lightning.preprocessing.inputs import EmbeddedImage, Inputs, Kind
from slp_lightning.utils.limits import MAX_LABELS, MAX_TEXT_LENGTH

log = logging.getLogger(__name__)

_DATA_URI = re.compile(r"data:image/[\w.+-]+;base64,((?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]{2})*+)")
# Years, counters and Unix times. Eight digits are a date, and so is 03.2024.
_TIME_AS_NUMBER = re.compile(r"(?!\d{8}$)\d{1,30}|\d{1,4}\.0|\d{5,30}\.\d+|")
_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt|合计", re.IGNORECASE)


class InputReader:
    """Settles the columns on a table's first rows, and then reads inputs and ids from any of its rows."""

    def __init__(self, block: Block, source: InputFile) -> None:
        self.roles = roles = Roles(block, source)
        self.layout = layout = roles.layout
        roles.choose_id()
        self.kind: Kind = source.kind or roles.find_kind()
        self._image_root, self._warned_of_empty_text = Path(), False
        if self.kind == "text":
            roles.choose_text()
        elif self.kind == "image":
            roles.choose_image()
            self._image_root = find_image_root(source, block.texts(layout.image_column or ""))
        if source.need_labels:
            choose_labels(roles, self.kind)
        before = source.before
        if self.kind == "image" or (self.kind == "text" and before.format and not before.feature_names):
            # The model reads no features, whatever the options say.
            layout.feature_names = []
        else:
            choose_features(roles, source.options.nominal_columns, self.kind)
        roles.finish()

    def inputs(self, block: Block) -> Inputs:
        if self.kind == "image":
            return [self._image(block, row, self.layout.image_column or "") for row in range(len(block))]
        return self._texts(block) if self.kind == "text" else read_features(self.roles, block)

    def ids(self, block: Block, rows_before: int = 0) -> list[str]:
        if self.layout.id_column:
            return block.texts(self.layout.id_column)
        if (above := block.table.rows_above) is not None:
            return [str(number - above) for number in block.numbers]
        positions = block.positions or range(rows_before, rows_before + len(block))
        skipped = (bisect(block.table.empty_rows, number) for number in block.numbers)
        return [str(row + 1 + count) for row, count in zip(positions, skipped, strict=True)]

    def describe(self) -> str:
        """The choices, in a line."""
        layout = self.layout
        typed = [
            f"{name!r} ({layout.type_of(name)})" for name in layout.feature_names * (self.kind == "text")
        ]
        parts = {
            "text from": some_of(layout.text_columns),
            "beside it": ", ".join(typed),
            "images from": layout.image_column and f"{layout.image_column!r}, in {self._image_root}",
            "features from": not typed and some_of(layout.feature_names, 4),
            "nominal:": not typed and some_of(layout.categories, 4),
            "dates:": not typed and some_of(layout.dates, 4),
            "labels from" + " the yes/no columns" * layout.yes_no: some_of(layout.label_columns, 12),
            "separated by": layout.label_separator and repr(layout.label_separator),
            "ids from": repr(layout.id_column) if layout.id_column else "row numbers",
            "groups from": layout.group_column and repr(layout.group_column),
            "times from": layout.time_column and repr(layout.time_column),
            "not used:": some_of(layout.unused_columns, 4 if self.roles.before.format else 200),
        }
        return "; ".join(f"{role} {columns}" for role, columns in parts.items() if columns)

    def _texts(self, block: Block) -> list[str]:
        column = self.layout.text_columns[0]
        texts = self.layout.texts(block.cells, block.where, trained_names(self.roles))
        longest = max(texts, key=len)
        MAX_TEXT_LENGTH.check(len(longest), block.where(texts.index(longest), column))
        if not self._warned_of_empty_text:
            self._warned_of_empty_text = _warn_if_empty(block, column, texts, "Rows without text are kept.")
        return texts

    def _image(self, block: Block, row: int, column: str) -> Path | EmbeddedImage:
        cell, text, where = block.cells(column)[row], block.texts(column)[row], block.where(row, column)
        if isinstance(cell, EmbeddedImage):
            return replace(cell, name=where)
        if encoded := _DATA_URI.fullmatch(text):
            return EmbeddedImage(base64.b64decode(f"{encoded[1]}=="), where)
        if not text:
            raise InputError(f"{where}: the image path is empty. Fill it in, or remove the row.")
        if re.match(r"https?://|s3://|gs://|data:image", text) or "\0" in text:
            raise InputError(f"{where}: this is not a path. Save the images as files, and name those.")
        return image_path(self._image_root, text)


def read_table_rows(block: Block, source: InputFile, marks: MarkReader) -> Rows:
    """Read all the rows of a labelled table."""
    reader = InputReader(block, source)
    layout, path, before = reader.layout, source.path, source.before
    block = with_class_names(block, layout, before)
    if layout.yes_no:
        MAX_LABELS.check(len(layout.label_columns), path)
        targets, unknown = read_yes_no(block, layout.label_columns, marks)
        if before.format and (marks.cutoff or 0) > 1 and "label_cutoff" not in marks.used:
            log.warning(f"{path} has no count above 1, so it is read as yes and no, and not as votes.")
        # A header in another case is still the same label.
        absent = {loose_name(name): name for name in set(before.label_names) - set(layout.label_columns)}
        names = [absent.pop(loose_name(column), column) for column in layout.label_columns]
    else:
        block, names, targets, unknown = _read_named_labels(block, layout, source, marks)
    log.info(f"{path}: {len(block):,} rows; {reader.describe()}.")

    # Totals and units look like data to a program, so they are kept, but not in silence.
    for column in block.table.columns[:2]:
        if _TOTAL.fullmatch(text := block.texts(column)[-1]):
            log.warning(f"{block.where(-1, column)} is {text!r}. If this row is not data, remove it.")
    inputs, ids, groups = reader.inputs(block), reader.ids(block), None
    if layout.id_column:
        _warn_if_empty(block, layout.id_column, ids, "If a row without an id is not data, remove it.")
    if layout.text_columns and not any(map(block.counts, layout.text_columns)):
        raise InputError(f"{path}: {some_of(layout.text_columns)} holds no text. Check --data.text_columns.")
    if layout.group_column:
        keys = block.texts(layout.group_column)
        _warn_if_empty(block, layout.group_column, keys, "Each such row is a group of its own.")
        groups = [key or f"({path.name}, row {row})" for key, row in zip(keys, block.numbers, strict=True)]
    times, unknown = _times(block, layout, before), unknown if unknown.nnz else None
    return Rows(reader.kind, inputs, ids, names, targets, unknown, groups, asdict(layout), times=times)


def _read_named_labels(
    block: Block, layout: Layout, source: InputFile, marks: MarkReader
) -> tuple[Block, list[str], sparse.csr_array, sparse.csr_array]:
    """The rows that stand for the items, the label names, the targets and the unknown entries."""
    before = source.before
    rows = read_label_cells(block, layout, source.options.label_separator, before, marks)
    are_names = not (block.table.annotations_by or layout.vector_length) and all(
        OTHERS in row for row in rows
    )
    # A training file with no labels at all has a message of its own.
    if are_names and (before.format or any(len(row) > 1 for row in rows)):
        is_empty = [not any(cells) for cells in zip(*map(block.texts, layout.label_columns), strict=True)]
        untagged = marks.untagged(is_empty, partial(block.where, column=layout.label_columns[0]))
        rows = [row for row, left_out in zip(rows, untagged, strict=True) if not left_out]
        block = block.without(untagged, "have not been tagged")
    # Whoever writes down the noes would have written the others too, had they been known.
    says_no = any(OTHERS not in row and Mark.NO in row.values() for row in rows)
    if not layout.vector_length:
        block, rows = join_rows(block, rows, layout, marks)
    blank = Mark.NO if all(OTHERS in row for row in rows) else marks.read("")
    unasked = blank if blank in (Mark.NO, Mark.UNKNOWN) else Mark.UNKNOWN if says_no else Mark.NO
    trained = [name for name in before.label_names if name not in before.aliases]
    names, targets, unknown = label_matrices(rows, unasked, trained, block.table.path)
    if unknown.nnz and unasked != blank and says_no:
        log.log(
            logging.WARNING if 2 * unknown.nnz > len(rows) * len(names) else logging.INFO,
            f"{block.table.path}: some rows say no to one label and nothing about another, which is then "
            f"unknown ({unknown.nnz:,} entries). If it means no, set {UNCLEAR_OPTION} no=blank.",
        )
    return block, names, targets, unknown


def _warn_if_empty(block: Block, column: str, texts: list[str], advice: str) -> bool:
    if count := texts.count(""):
        log.warning(
            f"{block.where(texts.index(''), column)} is empty ({count:,} of {len(texts):,}). {advice}"
        )
    return bool(count)


def _times(block: Block, layout: Layout, before: Layout) -> np.ndarray | None:
    """The time column as numbers. Without one, say if the training file has a column that could be it."""
    if not (column := layout.time_column):
        for spare in [] if before.format else [*layout.unused_columns, *layout.feature_names]:
            if (texts := block.sample(spare)[:20]) and all(map(is_date, texts)):
                log.info(
                    f"{block.table.path}: {spare!r} holds dates. If the model is for later rows, "
                    f"--data.time_column {spare!r} tests it on the latest, which gives a truer score."
                )
                break
        return None
    texts = block.present_texts(column)
    if all(map(_TIME_AS_NUMBER.fullmatch, texts)):
        times = np.array([float(text or "nan") for text in texts])
    else:
        where = partial(block.where, column=column)
        times, layout.time_day_first = read_dates(texts, where, before.time_day_first)
    _warn_if_empty(block, column, texts, "A row that has no date counts as the earliest.")
    return np.where(np.isnan(times), -np.inf, times)
