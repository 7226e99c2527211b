"""MATLAB files that hold a feature matrix and a label matrix."""

import io
import logging
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from slp_lightning.data.formats.feature_checks import first_infinite
from slp_lightning.data.formats.names import loose_name
from slp_lightning.data.formats.options import ReadOptions
from slp_lightning.data.formats.rows import Rows, row_numbers
from slp_lightning.data.formats.text_files import open_bytes
from slp_lightning.errors import InputError, some_of
from slp_lightning.inputs import FeatureTable
from slp_lightning.limits import MAX_LABELS, MAX_ROWS

log = logging.getLogger(__name__)

Matrix: TypeAlias = np.ndarray | sparse.csr_array
_FEATURE_NAMES = ("data", "x", "features")
_LABEL_NAMES = ("target", "targets", "y", "labels", "label")


def read_mat(path: Path | str, options: ReadOptions, *, need_labels: bool = True) -> Rows:
    """Read `data` and `target`, or `X` and `Y`, either way round. Training and test parts are pooled.

    Features are named `x1`, `x2`, ... and labels `y1`, `y2`, ... A label is 0 and 1, or -1 and 1; NaN is
    unknown. `options.feature_columns` and `options.label_columns` name other variables.

    Args:
        need_labels: If false, the labels are skipped, and may be absent.
    """
    path = Path(path)
    matrices = _load(path)
    feature_keys = _find(matrices, options.feature_columns, _FEATURE_NAMES)
    label_keys = _find(matrices, options.label_columns, _LABEL_NAMES)
    if not feature_keys and not need_labels and len(matrices) == 1:
        feature_keys = list(matrices)
    has_labels = len(label_keys) == len(feature_keys)
    if not feature_keys or (need_labels and not has_labels):
        shapes = [f"{key} {matrix.shape[0]}x{matrix.shape[1]}" for key, matrix in matrices.items()]
        raise InputError(
            f"{path}: cannot tell features from labels among its matrices ({some_of(shapes) or 'none'}). "
            "Call them X and Y, or name them with --data.feature_columns and --data.label_columns."
        )
    features, labels = [matrices[key] for key in feature_keys], []
    if has_labels:
        pairs = [_rows_first(matrices, *keys, path) for keys in zip(feature_keys, label_keys, strict=True)]
        features, labels = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if len(features) > 1:
        log.info("%s: the rows of %s are pooled.", path, " and ".join(feature_keys))

    table = _feature_table(_stack(features, feature_keys, path), path)
    if need_labels:
        targets, unknown = _targets(sparse.csr_array(_stack(labels, label_keys, path)), label_keys, path)
    else:
        targets, unknown = sparse.csr_array((len(table), 0), dtype=bool), None
    names = [f"y{number}" for number in range(1, targets.shape[1] + 1)]
    return Rows("table", table, row_numbers(len(table)), names, targets, unknown, layout={"format": "mat"})


def _load(path: Path) -> dict[str, Matrix]:
    """The file's numeric matrices, by name."""
    with open_bytes(path) as file:
        content = io.BytesIO(file.read())
    try:
        variables: dict[str, Any] = loadmat(content)
    except NotImplementedError:
        raise InputError(f"{path} is in MATLAB's 7.3 format. Save it again with save(..., '-v7').") from None
    except (MatReadError, ValueError, TypeError, IndexError, OSError, zlib.error) as error:
        raise InputError(f"{path} is not a whole MATLAB file ({error}). Copy or save it again.") from None
    return {
        key: sparse.csr_array(value) if sparse.issparse(value) else value
        for key, value in variables.items()
        if not key.startswith("__") and value.ndim == 2 and value.dtype.kind in "biuf" and min(value.shape)
    }


def _find(matrices: dict[str, Matrix], given: list[str] | str | None, usual: tuple[str, ...]) -> list[str]:
    """The variable, or the training and test variables, that play one role. Empty if there are none."""
    if given:
        keys = [key.strip() for key in (given.split(",") if isinstance(given, str) else given)]
        return keys if set(keys) <= matrices.keys() else []
    by_name = {loose_name(key): key for key in matrices}
    whole = [by_name[name] for name in usual if name in by_name]
    parts = [
        by_name[spelling]
        for part in ("train", "val", "test")
        for name in usual
        for spelling in (name + part, part + name)
        if spelling in by_name
    ]
    return whole[:1] or parts


def _rows_first(matrices: dict[str, Matrix], feature_key: str, label_key: str, path: Path) -> list[Matrix]:
    """Both matrices, turned so that they agree on the number of rows."""
    features, labels = matrices[feature_key], matrices[label_key]
    # Where both ways fit, convention decides: `target` is labels x rows.
    label_turns = (labels.T, labels) if "target" in label_key.lower() else (labels, labels.T)
    for turned_features in (features, features.T):
        for turned_labels in label_turns:
            if turned_features.shape[0] == turned_labels.shape[0]:
                return [turned_features, turned_labels]
    raise InputError(
        f"{path}: {feature_key} has the shape {features.shape} and {label_key} {labels.shape}, so they "
        "do not describe the same rows."
    )


def _stack(parts: list[Matrix], keys: list[str], path: Path) -> Matrix:
    if len({part.shape[1] for part in parts}) > 1:
        raise InputError(f"{path}: {' and '.join(keys)} differ in their number of columns.")
    with np.errstate(over="ignore"):
        if any(map(sparse.issparse, parts)):
            return sparse.vstack([sparse.csr_array(part) for part in parts], "csr", np.float32)
        return np.ascontiguousarray(np.vstack(parts, dtype=np.float32))


def _feature_table(values: Matrix, path: Path) -> FeatureTable:
    MAX_ROWS.check(values.shape[0], path)
    if place := first_infinite(values):
        raise InputError(
            f"{path}: row {place[0] + 1}, feature {place[1] + 1} is infinite or too large for a 32-bit "
            "float. Give a finite number, or NaN if it is missing."
        )
    return FeatureTable(values, [f"x{number}" for number in range(1, values.shape[1] + 1)])


def _targets(
    labels: sparse.csr_array, keys: list[str], path: Path
) -> tuple[sparse.csr_array, sparse.csr_array | None]:
    """The targets, and the unknown entries if there are any."""
    MAX_LABELS.check(labels.shape[1], path)
    labels.eliminate_zeros()
    values = set(np.unique(labels.data[~np.isnan(labels.data)]).tolist())
    if labels.nnz < labels.shape[0] * labels.shape[1]:
        values.add(0.0)
    if not (values <= {0, 1} or values <= {-1, 1}):
        found = some_of(f"{value:g}" for value in sorted(values))
        raise InputError(
            f"{path}: {' and '.join(keys)} holds the values {found}. "
            "Labels must be 0 and 1, or -1 and 1, with one column each and NaN where one is unknown."
        )
    unknown = labels.copy()
    unknown.data = np.isnan(labels.data)
    unknown.eliminate_zeros()
    return labels == 1, unknown if unknown.nnz else None
