"""Multi-label ARFF files, as Mulan and MEKA write them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from scipy import sparse

from slp_lightning.data.formats.arff_labels import declared_labels
from slp_lightning.data.formats.arff_syntax import Attribute, content_lines, read_data, read_header
from slp_lightning.data.formats.feature_checks import first_infinite
from slp_lightning.data.formats.names import clean_name, loose_name
from slp_lightning.data.formats.options import ReadOptions
from slp_lightning.data.formats.rows import Rows, row_numbers
from slp_lightning.data.formats.text_files import open_text
from slp_lightning.errors import InputError, did_you_mean, some_of
from slp_lightning.inputs import FeatureTable, Inputs
from slp_lightning.limits import MAX_LABELS

log = logging.getLogger(__name__)

_YES_OR_NO = {
    **dict.fromkeys(("1", "+1", "1.0", "true", "t", "yes", "y"), 1.0),
    **dict.fromkeys(("0", "-1", "0.0", "-1.0", "false", "f", "no", "n"), 0.0),
}


@dataclass
class _Table:
    """A parsed file: numbers, and the codes of nominal and text values."""

    path: Path
    attributes: dict[str, Attribute]
    values: np.ndarray | sparse.csr_array
    line_numbers: Sequence[int]

    def block(self, names: Sequence[str]) -> np.ndarray | sparse.csr_array:
        position = {name: column for column, name in enumerate(self.attributes)}
        return self.values[:, [position[name] for name in names]]

    def column(self, name: str) -> np.ndarray:
        block = self.block([name])
        return (block if isinstance(block, np.ndarray) else block.toarray())[:, 0]

    def texts(self, name: str) -> list[str]:
        values = list(self.attributes[name].codes)
        return ["" if np.isnan(code) else values[int(code)] for code in self.column(name)]

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.line_numbers[row]:,}"


def read_arff(path: Path | str, options: ReadOptions, *, need_labels: bool = True) -> Rows:
    """Read a dense or sparse ARFF file, which may be compressed.

    The labels are `options.label_columns`, or else those of MEKA's `-C n` in `@relation`, or else those of
    Mulan's XML file. A label given as `?` is unknown. A file whose inputs are all strings is read as text.

    Args:
        need_labels: If false, the labels are skipped, and may be absent.
    """
    path = Path(path)
    with open_text(path, options.encoding) as file:
        lines = content_lines(file)
        relation, header = read_header(lines, path)
        attributes = {attribute.name: attribute for attribute in header}
        labels = _label_columns(path, relation, list(attributes), options, need_labels)
        others = dict(attributes)
        for name in labels:
            del others[name]
        id_column = _single(options.id_column, others, path, need_labels) or _usual_id(others)
        group_column = _single(options.group_column, others, path, need_labels)
        for name in {id_column, group_column}:
            if name is not None:
                others.pop(name).make_text()
        table = _Table(path, attributes, *read_data(lines, header, path))

    inputs, input_layout = _inputs(table, others, options)
    labels = labels if need_labels else []
    targets, unknown = _labels(table, labels)
    return Rows(
        kind="table" if isinstance(inputs, FeatureTable) else "text",
        inputs=inputs,
        ids=table.texts(id_column) if id_column else row_numbers(len(inputs)),
        label_names=labels,
        targets=targets,
        unknown=unknown if unknown.nnz else None,
        groups=table.texts(group_column) if group_column else None,
        layout={"format": "arff", "label_columns": labels, "id_column": id_column, **input_layout},
    )


def _label_columns(
    path: Path, relation: str, names: list[str], options: ReadOptions, need_labels: bool
) -> list[str]:
    if options.label_columns:
        labels = _choose(options.label_columns, names, path, strict=need_labels)
    else:
        labels = declared_labels(path, relation, names, strict=need_labels)
    if need_labels and not labels:
        raise InputError(
            f"{path} does not say which attributes are labels. Put Mulan's XML file beside it, add MEKA's "
            "count to @relation ('name: -C 6' for the first six, -C -6 for the last), or name them with "
            f"--data.label_columns. The last attributes are {some_of(names[-6:])}."
        )
    MAX_LABELS.check(len(labels), path)
    return labels


def _choose(wanted: list[str] | str, names: Sequence[str], path: Path, strict: bool = True) -> list[str]:
    """The attributes that an option names, outright or by a pattern such as `Class*`."""
    known, chosen = set(names), []
    if isinstance(wanted, str):
        wanted = [wanted] if wanted in known else wanted.split(",")
    for pattern in map(clean_name, wanted):
        matches = [pattern] if pattern in known else [name for name in names if fnmatchcase(name, pattern)]
        if strict and not matches:
            raise InputError(
                f"{path} has no attribute {pattern!r} that is free for this role."
                f"{did_you_mean(pattern, names)} Choose from {some_of(names)}."
            )
        chosen += matches
    return list(dict.fromkeys(chosen))


def _single(wanted: str | None, attributes: dict[str, Attribute], path: Path, strict: bool) -> str | None:
    return next(iter(_choose([wanted], list(attributes), path, strict)), None) if wanted else None


def _usual_id(attributes: dict[str, Attribute]) -> str | None:
    # In a bag of words, "id" is a word like any other: a 0/1 or numeric attribute.
    named = (attribute for name, attribute in attributes.items() if loose_name(name) == "id")
    return next((found.name for found in named if found.type == "text" or len(found.codes) > 2), None)


def _inputs(
    table: _Table, attributes: dict[str, Attribute], options: ReadOptions
) -> tuple[Inputs, dict[str, list[str]]]:
    """The features or the texts, and the part of the layout that says which columns they are."""
    if not attributes:
        raise InputError(f"{table.path} has only labels, and no attribute to predict them from.")
    strings = [name for name, attribute in attributes.items() if attribute.type == "text"]
    if options.text_columns or (len(strings) == len(attributes) and not options.feature_columns):
        chosen = _choose(options.text_columns or strings, strings, table.path)
        parts_by_row = zip(*map(table.texts, chosen), strict=True)
        return ["\n".join(filter(None, parts)) for parts in parts_by_row], {"text_columns": chosen}

    names = [name for name, attribute in attributes.items() if attribute.type != "text"]
    if options.feature_columns:
        names = _choose(options.feature_columns, names, table.path)
    elif strings:
        log.warning(
            "%s: string and date attributes are not used as features: %s. To train on text, name it with "
            "--data.text_columns.",
            table.path,
            some_of(strings),
        )
    values = table.block(names)
    if place := first_infinite(values):
        raise InputError(
            f"{table.where(place[0])}: {names[place[1]]!r} is infinite or too large for a 32-bit "
            "float. Give a finite number, or ? if it is missing."
        )
    # The codes of {0,1} are the values themselves, so such a column is simply a number.
    declared = {name: list(attributes[name].codes) for name in names if attributes[name].type == "nominal"}
    categories = {name: listed for name, listed in declared.items() if listed not in (["0", "1"], ["0"])}
    return FeatureTable(values, names, categories), {"feature_columns": names}


def _labels(table: _Table, labels: list[str]) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The targets, and the unknown entries."""
    codes = sparse.csc_array(table.block(labels))
    num_rows = codes.shape[0]
    positive, unknown = [], []
    for column, name in enumerate(labels):
        attribute = table.attributes[name]
        stored = slice(codes.indptr[column], codes.indptr[column + 1])
        rows, cells = codes.indices[stored], codes.data[stored]
        # Code 0 is not stored, and need not mean no: the header may say {1,0}.
        if attribute.codes and _YES_OR_NO.get(next(iter(attribute.codes)).lower()) != 0:
            rows, cells = np.arange(num_rows), table.column(name)
        missing = np.isnan(cells)
        unknown.append(rows[missing])
        rows, cells = rows[~missing], cells[~missing]
        positive.append(rows[_is_positive(table, attribute, rows, cells)])
    return _from_columns(positive, num_rows), _from_columns(unknown, num_rows)


def _is_positive(table: _Table, attribute: Attribute, rows: np.ndarray, cells: np.ndarray) -> np.ndarray:
    distinct, positions = np.unique(cells, return_inverse=True)
    values = list(attribute.codes)
    texts = [f"{cell:g}" if attribute.type == "numeric" else values[int(cell)] for cell in distinct]
    answers = np.array([_YES_OR_NO.get(text.lower(), np.nan) for text in texts])[positions]
    if np.isnan(answers).any():
        first = np.isnan(answers).argmax()
        raise InputError(
            f"{table.where(rows[first])}: the label {attribute.name!r} is {texts[positions[first]]!r}, but a "
            "label must be 0, 1 or ?. Targets with more than two values are not multi-label data: make one "
            "0/1 attribute of each value, or name other labels with --data.label_columns."
        )
    return answers == 1


def _from_columns(rows_by_column: list[np.ndarray], num_rows: int) -> sparse.csr_array:
    rows = np.concatenate([np.zeros(0, dtype=np.int64), *rows_by_column])
    column_ends = np.cumsum([0, *map(len, rows_by_column)])
    shape = (num_rows, len(rows_by_column))
    return sparse.csc_array((np.ones(len(rows), dtype=bool), rows, column_ends), shape=shape).tocsr()
