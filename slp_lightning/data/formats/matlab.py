"""MATLAB files that hold a feature matrix and a label matrix."""

import logging
import math
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from scipy import sparse
from scipy.io import loadmat, whosmat
from scipy.io.matlab import matfile_version

from slp_lightning.data.formats.files import open_seekable, refusing_damage
from slp_lightning.data.formats.options import InputFile
from slp_lightning.data.formats.rows import Rows, require_finite, row_numbers
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.cells import loose_name
from slp_lightning.preprocessing.inputs import FeatureTable
from slp_lightning.utils.limits import MAX_CELLS, MAX_COLUMNS, MAX_LABELS, MAX_ROWS, MAX_UNPACKED_BYTES

log = logging.getLogger(__name__)

Shapes: TypeAlias = dict[str, tuple[int, int]]
_COMPRESSED = 15


def read_mat(source: InputFile) -> Rows:
    """Read `data` and `target`, or `X` and `Y`, either way round. Training and test parts are pooled.

    Features are named `x1`, `x2`, ... and labels `y1`, `y2`, ... A label is 0 and 1, or -1 and 1; NaN is
    unknown.
    """
    path, given, need_labels = source.path, source.given, source.need_labels
    with open_seekable(path) as file, refusing_damage(path, "MATLAB file"):
        if matfile_version(file)[0] > 1:
            raise InputError(f"{path} is in MATLAB's 7.3 format. Save it again with save(..., '-v7').")
        MAX_UNPACKED_BYTES.check(_unpacked_size(file), path)
        listed = [entry for entry in whosmat(file) if entry[2] not in ("char", "cell", "struct")]
        shapes = {key: shape for key, shape, _ in listed if len(shape) == 2 and min(shape) > 0}
        # A logical matrix may be sparse. If it is dense, its bytes have been counted.
        sizes = [math.prod(shape) for _, shape, kind in listed if kind not in ("sparse", "logical")]
        MAX_CELLS.check(max(sizes, default=0), path)
        feature_keys = _find(shapes, given.get("feature_columns"), ("data", "x", "features"))
        label_keys = _find(shapes, given.get("label_columns"), ("target", "targets", "y", "labels", "label"))
        if not need_labels and len(shapes) == 1:
            feature_keys, label_keys = list(shapes), []
        if not feature_keys or (need_labels and len(label_keys) != len(feature_keys)):
            found = some_of(f"{key} {rows}x{columns}" for key, (rows, columns) in shapes.items())
            raise InputError(
                f"{path}: cannot tell features from labels among its matrices ({found or 'none'}). "
                "Call them X and Y, or name them with --data.feature_columns and --data.label_columns."
            )
        row_axis = dict.fromkeys(feature_keys, 0)
        for keys in zip(feature_keys, label_keys, strict=False):
            row_axis |= _row_axes(path, shapes, *keys)
        for key, axis in row_axis.items():
            MAX_ROWS.check(shapes[key][axis], path)
            (MAX_COLUMNS if key in feature_keys else MAX_LABELS).check(shapes[key][1 - axis], path)
        variables = loadmat(file, variable_names=list(row_axis))
        matrices = {key: variables[key].T if axis else variables[key] for key, axis in row_axis.items()}
        values = _stack([matrices[key] for key in feature_keys])
        labels = sparse.csr_array(_stack([matrices[k] for k in label_keys]) if need_labels else values[:, :0])
    if len(feature_keys) > 1:
        log.info("%s: the rows of %s are pooled.", path, " and ".join(feature_keys))

    table = FeatureTable(values, [f"x{number}" for number in range(1, values.shape[1] + 1)])
    require_finite(table, lambda row: f"{path}, row {row + 1}")
    labels.eliminate_zeros()
    marks = set(np.unique(labels.data[~np.isnan(labels.data)]).tolist())
    marks |= {0} if labels.nnz < math.prod(labels.shape) else set()
    if not (marks <= {0, 1} or marks <= {-1, 1}):
        raise InputError(
            f"{path}: {' and '.join(label_keys)} holds {some_of(f'{mark:g}' for mark in sorted(marks))}. "
            "Labels must be 0 and 1, or -1 and 1, with one column each and NaN where one is unknown."
        )
    names, unknown = [f"y{number}" for number in range(1, labels.shape[1] + 1)], labels != labels
    return Rows("table", table, row_numbers(len(table)), names, labels == 1, unknown if unknown.nnz else None)


def _unpacked_size(file: BinaryIO) -> int:
    """The bytes that the variables declare. Each may be compressed, with its size first."""
    total = 0
    if matfile_version(file)[0] == 1:
        tag = struct.Struct("<II" if file.read(128).endswith(b"IM") else ">II")
        while len(start := file.read(tag.size)) == tag.size:
            kind, size = tag.unpack(start)
            end = file.tell() + size
            if kind == _COMPRESSED:
                size = tag.unpack(zlib.decompressobj().decompress(file.read(1024), tag.size))[1]
            total += size
            file.seek(end)
    file.seek(0)
    return total


def _find(shapes: Shapes, given: list[str] | str | None, usual: tuple[str, ...]) -> list[str]:
    """The variable, or the training and test variables, that play one role. Empty if there are none."""
    if given:
        keys = [key.strip() for key in (given.split(",") if isinstance(given, str) else given)]
        return keys if set(keys) <= shapes.keys() else []
    by_name = {loose_name(key): key for key in shapes}
    parts = [x for part in ("train", "val", "test") for name in usual for x in (name + part, part + name)]
    return [by_name[name] for name in usual if name in by_name][:1] or [
        *filter(None, map(by_name.get, parts))
    ]


def _row_axes(path: Path, shapes: Shapes, features: str, labels: str) -> dict[str, int]:
    """The axis of each of two matrices along which they have as many rows."""
    # Where both ways fit, convention decides: `target` is labels x rows.
    for feature_axis in (0, 1):
        for label_axis in (1, 0) if "target" in labels.lower() else (0, 1):
            if shapes[features][feature_axis] == shapes[labels][label_axis]:
                return {features: feature_axis, labels: label_axis}
    raise InputError(f"{path}: {features} {shapes[features]} and {labels} {shapes[labels]} share no length.")


def _stack(parts: list[Any]) -> np.ndarray | sparse.csr_array:
    if any(part.dtype.kind not in "biuf" for part in parts):
        raise ValueError("its matrices must hold real numbers")
    with np.errstate(over="ignore"):
        if any(map(sparse.issparse, parts)):
            return sparse.vstack([sparse.csr_array(part) for part in parts], "csr", np.float32)
        return np.ascontiguousarray(np.vstack(parts, dtype=np.float32))
