"""Telling what a path holds, opening it, and which options apply to it."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from slp_lightning.data.formats.annotation_tools import with_plain_names
from slp_lightning.data.formats.files import (
    count_rows,
    find_encoding,
    format_suffix,
    open_seekable,
    open_text,
    read_text,
)
from slp_lightning.data.formats.image_files import is_coco, is_voc
from slp_lightning.data.formats.libsvm import looks_like_libsvm
from slp_lightning.data.formats.names import has_image_suffix
from slp_lightning.data.formats.options import InputFile, Layout, ReadOptions, given_options
from slp_lightning.data.formats.tables.delimited import delimited_table, fasttext_table, is_fasttext
from slp_lightning.data.formats.tables.json_files import json_lines_table, json_table, parse_json
from slp_lightning.data.formats.tables.table import Block, Table
from slp_lightning.data.formats.tables.typed import DataFrame, frame_table, is_frame, workbook_table
from slp_lightning.errors import InputError, did_you_mean
from slp_lightning.preprocessing.inputs import Kind
from slp_lightning.utils.limits import MAX_TEXT_LENGTH

log = logging.getLogger(__name__)

# The formats that are not tables, and the kind of input that each holds.
KIND_OF_FORMAT = {
    **dict.fromkeys(("voc", "coco", "folder", "image"), "image"),
    **dict.fromkeys(("arff", "libsvm", "mat"), "table"),
}
# Relative image paths start from the parent of this, the working directory.
_FRAME_NAME = Path("The DataFrame")
LABEL_OPTIONS = ("label_separator", "unclear_labels", "label_cutoff")
_BINARY_FORMATS = {".xlsx": "xlsx", ".xlsm": "xlsx", ".parquet": "parquet", ".pq": "parquet", ".mat": "mat"}


def identify(
    path: Path | str | DataFrame,
    options: ReadOptions | None = None,
    kind: Kind | None = None,
    like: dict[str, Any] | None = None,
    need_labels: bool = True,
) -> InputFile:
    """Find the format, by the suffix or else the text, and check that it can hold this kind of input."""
    source = InputFile(_FRAME_NAME, given_options(options), kind, Layout.from_dict(like), need_labels)
    if (root := source.options.image_root) and not Path(root).expanduser().is_dir():
        raise InputError(f"--data.image_root is {root!r}, which is not a folder.")
    if is_frame(path):
        source.format, source.document = "frame", path
        return source
    try:
        source.path = Path(path).expanduser()
        source.format = _format_by_name(source.path) or _format_by_content(source)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if not kind or (holds := KIND_OF_FORMAT.get(source.format, kind)) == kind:
        return source
    if source.format == "folder":
        raise InputError(f"{path} is a folder, but a {kind} model reads one file, with a row for each input.")
    raise InputError(
        f"{path} holds {holds} data, not {kind} data. It needs a model from configs/{holds}.yaml."
    )


def _format_by_name(path: Path) -> str | None:
    """The format of a folder or a binary file. None for text."""
    if not path.exists():
        nearby = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
        raise InputError(f"{path} does not exist.{did_you_mean(path.name, nearby)}")
    if is_voc(path) or path.is_dir():
        return "voc" if is_voc(path) else "folder"
    if not path.is_file():
        raise InputError(f"{path} is a pipe or device, which can be read only once. Save it as a file first.")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    return "image" if has_image_suffix(path.name) else _BINARY_FORMATS.get(format_suffix(path))


def _format_by_content(source: InputFile) -> str:
    """The format of a text file. The source learns its encoding, and keeps any JSON that was parsed."""
    path, suffix = source.path, format_suffix(source.path)
    source.encoding = find_encoding(path, source.options.encoding)
    with open_text(path, source.encoding) as file:
        # Up to the start of a line, however long the first is.
        head = (file.read(1 << 16) + file.readline(MAX_TEXT_LENGTH.value) + file.readline(1 << 16)).lstrip()
    # Either suffix is found on either kind of JSON.
    is_document = re.match(r"\[\s*\{|[\[{] *[\r\n]", head)
    has_records = re.match(r'(\{|\[")[^\r\n]*\}\]? *[\r\n]\s*\1', head)
    if has_records or (suffix in (".jsonl", ".ndjson") and not is_document):
        return "jsonl"
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
        source.document = parse_json(read_text(path, source.encoding), path)
        return "coco" if is_coco(source.document) else "json"
    if re.match(r"<(\?xml|!doctype|html|table)", head, re.IGNORECASE) and suffix not in (".txt", ".csv"):
        raise InputError(f"{path} is XML or HTML, not a table. Save it as xlsx or CSV, or give a VOC folder.")
    if suffix == ".arff" or is_fasttext(head):
        return "arff" if suffix == ".arff" else "fasttext"
    may_be_libsvm = source.kind in (None, "table") and suffix not in (".csv", ".tsv")
    is_libsvm = suffix in (".svm", ".libsvm", ".svmlight") or (may_be_libsvm and looks_like_libsvm(head))
    return "libsvm" if is_libsvm else "csv"


@contextmanager
def open_table(source: InputFile) -> Iterator[Table]:
    """Open a source that is a table."""
    with ExitStack() as stack:
        if source.format == "parquet":
            # Imported late, so that the other formats do not wait for pyarrow.
            from slp_lightning.data.formats.tables.parquet import parquet_table

            table = parquet_table(source, stack.enter_context(open_seekable(source.path)))
        elif source.format == "xlsx":
            table = workbook_table(source, stack.enter_context(open_seekable(source.path)))
        elif source.format == "frame":
            table = frame_table(source.path, source.document)
        elif source.format == "json":
            table = json_table(source.path, source.document)
        elif source.format == "jsonl":
            table = json_lines_table(source)
        elif source.format == "fasttext":
            table = fasttext_table(source)
        else:
            table = delimited_table(source)
        yield with_plain_names(table)


def read_table(source: InputFile) -> Block:
    """All the rows of a table. Lines of text are counted first, so that too many are refused at once."""
    has_lines = source.format in ("csv", "jsonl", "fasttext")
    counted = count_rows(source.path, source.encoding, quoted=source.format == "csv") if has_lines else 0
    with open_table(source) as table:
        table.min_rows = max(table.min_rows, counted)
        return table.read_all()


def warn_about_idle_options(source: InputFile, kind: Kind, used: Collection[str]) -> None:
    """Warn about each option that was set for this file, and has no effect on it.

    Args:
        used: Those of `LABEL_OPTIONS` that decided a cell.
    """
    options, before = source.options, source.before
    format, is_table = source.format, source.format not in KIND_OF_FORMAT
    has_features = kind == "table" or (kind == "text" and (before.feature_names or not before.text_columns))
    applies = {
        "text_columns": kind == "text",
        "image_column": kind == "image" and is_table,
        "image_root": kind == "image" and (is_table or format == "coco"),
        "feature_columns": has_features and format != "libsvm",
        "nominal_columns": has_features and is_table,
        "label_columns": is_table or format in ("arff", "mat"),
        "id_column": is_table or format == "arff",
        "header": format in ("csv", "xlsx"),
        "delimiter": format == "csv",
        "sheet": format == "xlsx",
        **{name: name in used for name in LABEL_OPTIONS},
    }
    if options.encoding and options.encoding != source.encoding:
        applies["encoding"] = options.encoding.lower().startswith("utf")
    reasons = dict.fromkeys(LABEL_OPTIONS, "no label cell needs it") | {"encoding": "it is stored as Unicode"}
    for name, value in given_options(options).items():
        if not applies.get(name, True) and value != before.options.get(name):
            reason = reasons.get(name, f"it is read as {kind} data from {format}")
            log.warning(f"--data.{name} has no effect on {source.path}, as {reason}. Drop the option.")
