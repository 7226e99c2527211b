"""LIBSVM's multi-label format: `2,7 1:0.5 40:1`, a row's labels and then its non-zero features."""

import re
from array import array
from contextlib import suppress
from pathlib import Path

from scipy import sparse

from slp_lightning.data.formats.files import count_rows, read_lines
from slp_lightning.data.formats.options import InputFile
from slp_lightning.data.formats.rows import Rows, encode_labels, require_finite, row_numbers
from slp_lightning.errors import InputError
from slp_lightning.preprocessing.cells import shorten
from slp_lightning.preprocessing.inputs import FeatureTable
from slp_lightning.utils.limits import MAX_COLUMNS, MAX_LABELS, MAX_ROWS

_HEADER = re.compile(r"(\d{1,30})\s+(\d{1,30})\s+(\d{1,30})", re.ASCII)
_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")
_ROW_START = re.compile(r"(([^\s:,]++, ?)*+[^\s:,]*+\s++)?(qid:\d+\s+)?\d+:[-+]?\.?\d[-+.\de]*(\s+\d+:|\s*$)")


def looks_like_libsvm(head: str) -> bool:
    """Whether most lines at the start of a file are like LIBSVM's. The reader names the others.

    >>> looks_like_libsvm("1,3 2:0.5 7:1\\n 4:2\\n"), looks_like_libsvm("time,tags\\n12:30,a\\n")
    (True, False)
    """
    lines = [line for line in map(_content, head.splitlines()) if line and not _HEADER.fullmatch(line)]
    return 2 * sum(bool(_ROW_START.match(line)) for line in lines) > len(lines)


def read_libsvm(source: InputFile) -> Rows:
    """Read a LIBSVM file, with or without the `rows features labels` header of extreme classification.

    The feature with index 7 is `f7`, and the label 3 is `3`, whether the file counts from 0 or from 1.
    The features of the training file that this one does not use are zeros.
    """
    path, num_features = source.path, len(source.before.feature_names)
    header, labels_by_row, values = _parse(path, source.encoding)
    first = int(not (values.indices == 0).any())
    used = {name for labels in labels_by_row for name in labels}
    names = sorted(used, key=lambda name: (0, int(name), "") if _NUMBER.fullmatch(name) else (1, 0, name))
    if header:
        rows, features, labels = header
        first, num_features = first if values.shape[1] > features else 0, max(num_features, features)
        if all(map(_NUMBER.fullmatch, names)):
            start = int(str(labels) in used and "0" not in used)
            names = list(dict.fromkeys([*map(str, range(start, start + labels)), *names]))
        if len(labels_by_row) != rows or values.shape[1] - first > features or len(names) > labels:
            raise InputError(
                f"{path}: the first line declares {rows:,} rows, {features:,} features and {labels:,} "
                "labels, which the rest does not fit. Remove that line, unless the file was cut short."
            )
    values.resize((len(labels_by_row), max(values.shape[1], first + max(num_features, 1))))
    table = FeatureTable(values[:, first:], [f"f{index}" for index in range(first, values.shape[1])])
    require_finite(table, lambda row: f"{path}, row {row + 1}")
    labelled = encode_labels(labels_by_row, names) if source.need_labels else encode_labels([()] * len(table))
    return Rows("table", table, row_numbers(len(table)), *labelled)


def _content(line: str) -> str:
    return re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip() if "#" in line else line.strip()


def _parse(path: Path, encoding: str) -> tuple[list[int], list[list[str]], sparse.csr_array]:
    """The header's numbers, each row's labels, and the features under the indices that the file gives."""
    count_rows(path, encoding)
    header, labels_by_row = list[int](), list[list[str]]()
    values, indices, row_ends = array("f"), array("q"), array("q", [0])
    for number, line in enumerate(read_lines(path, encoding), start=1):
        content = _content(line)
        if not header and not labels_by_row and (match := _HEADER.fullmatch(content)):
            header = list(map(int, match.groups()))
            for limit, declared in zip((MAX_ROWS, MAX_COLUMNS, MAX_LABELS), header, strict=True):
                limit.check(declared, f"{path}, by its first line,")
        # scikit-learn writes a row with no label and no feature as one space.
        elif content or line.rstrip("\r\n") == " ":
            labels, features = _row(content, f"{path}, line {number:,}")
            labels_by_row.append(labels)
            indices.extend(features)
            values.extend(features.values())
            row_ends.append(len(values))
    MAX_ROWS.check(len(labels_by_row), path)
    if not labels_by_row:
        raise InputError(f"{path} has no rows.")
    shape = (len(labels_by_row), max(indices, default=0) + 1)
    return header, labels_by_row, sparse.csr_array((values, indices, row_ends), shape=shape).sorted_indices()


def _row(content: str, where: str) -> tuple[list[str], dict[int, float]]:
    entries = [
        entry for entry in re.sub(r", +(?=[^\s:]+(\s|$))", ",", content).split() if entry[:4] != "qid:"
    ]
    labels = entries.pop(0).split(",") if entries and ":" not in entries[0] else []
    features = {}
    with suppress(ValueError):
        features = {int(index): float(value) for index, value in (entry.split(":") for entry in entries)}
    if len(features) < len(entries) or min(features, default=0) < 0:
        raise InputError(
            f"{where}: cannot read {shorten(content)}. Write the labels with commas between them, and then "
            "each feature once, with a decimal point, as in '2,7 1:0.5 40:1'."
        )
    MAX_COLUMNS.check(max(features, default=0), where)
    # +1, 01 and 1.0 are all the label 1.
    return [re.sub(r"^\+?0*([1-9][0-9]*+|0)(\.0*)?$", r"\1", name) for name in labels if name], features
