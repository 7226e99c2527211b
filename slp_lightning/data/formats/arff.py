"""Weka's ARFF files, dense or sparse, whose labels are declared by Mulan's XML file or by MEKA's count."""

import logging
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy import sparse

from slp_lightning.data.formats.columns.marks import Mark, read_mark
from slp_lightning.data.formats.files import count_rows, read_lines, read_xml
from slp_lightning.data.formats.options import InputFile
from slp_lightning.data.formats.rows import Rows, require_finite, row_numbers
from slp_lightning.data.formats.tables.table import Table
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.cells import clean_name, loose_name, shorten
from slp_lightning.preprocessing.inputs import FeatureTable
from slp_lightning.utils.limits import MAX_CELLS, MAX_LABELS, MAX_ROWS

log = logging.getLogger(__name__)

Lines = Iterator[tuple[int, str]]
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(
    rf"({_QUOTED}|[^\s{{]+)\s*(?:\{{(.*)\}}|(numeric|real|integer|string|date)\b.*)", re.I
)
# A quote opens only where a value starts, so that an apostrophe inside a word is just that.
_TOKEN = re.compile(rf"{_QUOTED}|%.*|[,{{}}]|[^\s,{{}}%]+|\s+")
_WEIGHT = re.compile(r",? ?\{\s*[\d.eE+-]+\s*\}$")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


@dataclass
class _Attribute:
    """A column. Its `codes` stand for the nominal values or the texts, and a sparse row leaves out code 0."""

    type: Literal["numeric", "nominal", "text"]
    codes: dict[str, int] = field(default_factory=dict)

    def encode(self, cell: str) -> float:
        """A cell as a number. Raises KeyError or ValueError if the column cannot hold it."""
        if cell == "?" or (cell == "" and self.type != "text"):
            return np.nan
        value = _unquote(cell)
        if self.type == "nominal":
            # Programs that hold everything as floats write the category 1 as 1.0.
            return self.codes[value if value in self.codes else re.sub(r"(?<=\d)\.0+$", "", value)]
        return float(value) if self.type == "numeric" else self.codes.setdefault(value, len(self.codes))

    def make_label(self) -> bool:
        """Allow only yes and no, as the codes 0 and 1. Returns whether 0 is the yes, as in `{1,0}`."""
        marks = {value: read_mark(value) for value in self.codes or ("0", "1", "-1")}
        is_flipped = next(iter(marks.values())) == Mark.YES
        allowed = [value for value in marks if marks[value] in (Mark.YES, Mark.NO, Mark.MINUS_ONE)]
        self.type, self.codes = "nominal", {v: int((marks[v] == Mark.YES) != is_flipped) for v in allowed}
        return is_flipped


def read_arff(source: InputFile) -> Rows:
    """Read an ARFF file, which may be compressed. A label given as `?` is unknown."""
    path, given, need_labels = source.path, source.given, source.need_labels
    min_rows = count_rows(path, source.encoding)
    numbered = enumerate(map(str.strip, read_lines(path, source.encoding)), 1)
    lines = ((number, line) for number, line in numbered if line and line[0] not in "%\x1a")
    relation, attributes = _read_header(lines, path)
    header = Table(path, list(attributes), iter(()))
    labels = _label_columns(header, relation, source)
    id_column, group_column = (
        header.select_one(setting if need_labels else header.find(setting or ""), f"--data.{key}_column")
        for key, setting in (("id", given.get("id_column")), ("group", given.get("group_column")))
    )
    # In a bag of words, "id" is a word like any other: a 0/1 or numeric attribute.
    ids = (name for name, own in attributes.items() if own.type == "text" or len(own.codes) > 2)
    id_column = id_column or next((name for name in ids if loose_name(name) == "id"), None)
    for name in filter(None, (id_column, group_column)):
        if attributes[name].type == "numeric":
            attributes[name] = _Attribute("text", {"0": 0})
    taken = {*labels, id_column, group_column}
    features = header.select(given.get("feature_columns"), "--data.feature_columns") or header.columns
    if strings := [name for name in features if name not in taken and attributes[name].type == "text"]:
        log.warning("%s: string and date attributes are left out: %s.", path, some_of(strings))
    if not (features := [name for name in features if name not in taken and attributes[name].type != "text"]):
        raise InputError(f"{path} has no numeric or nominal feature. To train on text, save it as CSV.")
    labels = labels if need_labels else []
    is_flipped = np.array([attributes[name].make_label() for name in labels], dtype=bool)

    values, line_numbers = _read_data(lines, attributes, path, min_rows)
    position = {name: column for column, name in enumerate(attributes)}

    def texts(name: str) -> list[str]:
        known, codes = list(attributes[name].codes), sparse.csr_array(values[:, [position[name]]]).toarray()
        return ["" if np.isnan(code) else known[int(code)] for code in codes[:, 0]]

    # The codes of {0,1} are the values themselves, so such a column is simply a number.
    declared = {name: list(attributes[name].codes) for name in features}
    categories = {name: listed for name, listed in declared.items() if listed not in ([], ["0"], ["0", "1"])}
    table = FeatureTable(values[:, [position[name] for name in features]], features, categories)
    codes = sparse.csr_array(values[:, [position[name] for name in labels]])
    unknown = codes != codes  # Only NaN differs from itself.
    return Rows(
        kind="table",
        inputs=require_finite(table, lambda row: f"{path}, line {line_numbers[row]:,}"),
        ids=texts(id_column) if id_column else row_numbers(len(table)),
        label_names=labels,
        targets=sparse.csr_array(codes.toarray() == ~is_flipped) if is_flipped.any() else codes == 1,
        unknown=unknown if unknown.nnz else None,
        groups=texts(group_column) if group_column else None,
        layout={"format": "arff", "label_columns": labels, "yes_no": True, "id_column": id_column},
    )


def _label_columns(header: Table, relation: str, source: InputFile) -> list[str]:
    """Those of the options, or else of Mulan's XML file, or else of MEKA's count, or else of training."""
    path, trained, need_labels = source.path, source.before.label_names, source.need_labels
    setting, labels = source.given.get("label_columns"), []
    with nullcontext() if need_labels else suppress(InputError):
        labels = header.select(setting, "--data.label_columns") or _declared(header, relation)
    if not labels:
        labels = list(dict.fromkeys(filter(None, map(header.find, trained))))
        if labels and need_labels and (missing := [name for name in trained if not header.find(name)]):
            log.warning(f"{path} has no attribute {some_of(missing)}, so no row has that label.")
    if need_labels and not labels:
        raise InputError(
            f"{path} does not say which attributes are labels. Put Mulan's XML file of its name beside it, "
            "add MEKA's count to @relation ('name: -C 6' for the first six, -C -6 for the last), or name "
            f"them with --data.label_columns. The last ones are {some_of(header.columns[-6:])}."
        )
    MAX_LABELS.check(len(labels), path)
    return labels


def _declared(header: Table, relation: str) -> list[str]:
    """The labels that an XML file names, or else `@relation` counts, in the order of the attributes."""
    path, names = header.path, header.columns
    count = int(match[1]) if (match := re.search(r"(?:^|[\s:'\"])-C\s*(-?\d{1,18})", relation)) else 0
    counted, in_xml = names[:count] if count >= 0 else names[count:], _named_in_xml(path, set(names))
    named = [name for name in names if name in in_xml]
    if named and count and named != counted:
        log.warning(
            f"{path}: @relation says -C {count}, which disagrees with the XML file. That names the labels, "
            f"so they are {some_of(named, 4)}. If the count is right, name them with --data.label_columns."
        )
    if not named and abs(count) >= len(names):
        raise InputError(
            f"{path}: @relation counts {count} labels, but there are only {len(names)} attributes."
        )
    return named or counted


def _named_in_xml(path: Path, attributes: set[str]) -> frozenset[str]:
    """The labels in `x.xml` for `x-train.arff`, or else in the only XML file beside it that fits."""
    files = sorted(path.parent.glob("*.[xX][mM][lL]"), key=lambda file: (len(file.name), file.name))
    namesakes = [file for file in files if re.match(rf"{re.escape(file.stem)}[-_. ]", path.name, re.I)]
    fitting = {}
    for file in namesakes[-1:] or files:
        with nullcontext() if namesakes else suppress(InputError):
            # A hierarchy's inner nodes are labels too. Some files keep the quotes or backslashes of ARFF.
            names = [clean_name(node.get("name", "")) for node in read_xml(file).findall(".//{*}label")]
            labels = frozenset(n if n in attributes else _unquote(f"'{_unquote(n)}'") for n in names)
            if not labels or labels - attributes:
                raise InputError(
                    f"{file} lists no <label>, or some that are not attributes of {path.name}: "
                    f"{some_of(labels - attributes)}. Correct it, or set --data.label_columns."
                )
            fitting[labels] = file.name
    if len(fitting) > 1:
        raise InputError(
            f"{some_of(fitting.values())} could each name the labels of {path}. Give the right one that "
            "file's name, or name the labels with --data.label_columns."
        )
    return next(iter(fitting), frozenset())


def _read_header(lines: Lines, path: Path) -> tuple[str, dict[str, _Attribute]]:
    """Read up to `@data`, and return the relation's name and the attributes."""
    relation, attributes = "", dict[str, _Attribute]()
    for number, line in lines:
        keyword, rest = re.split(r"\s|%|$", line, maxsplit=1)
        if keyword.lower() == "@relation":
            relation = rest
        elif keyword.lower() == "@data" and attributes:
            return relation, attributes
        elif keyword.lower() == "@attribute" and (match := _ATTRIBUTE.fullmatch(_without_comment(rest))):
            if (name := clean_name(_unquote(match[1]))) in attributes or not name:
                raise InputError(f"{path}, line {number:,}: the name {name!r} is taken or empty. Change it.")
            if match[2] is not None:
                values = dict.fromkeys(map(_unquote, _cells(match[2])))
                attributes[name] = _Attribute("nominal", {value: code for code, value in enumerate(values)})
            else:
                is_text = match[3].lower() in ("string", "date")
                attributes[name] = _Attribute("text", {"": 0}) if is_text else _Attribute("numeric")
        else:
            raise InputError(
                f"{path}, line {number:,}: expected @relation, @data, or @attribute with a name and then "
                f"numeric, string, date or {{a,b,...}}, but found {shorten(line)}. A comment starts with %."
            )
    raise InputError(f"{path} has no @data line, so it is not ARFF, or it was cut short.")


def _read_data(
    lines: Lines, attributes: dict[str, _Attribute], path: Path, min_rows: int
) -> tuple[np.ndarray | sparse.csr_array, Sequence[int]]:
    """All rows' numbers and codes, with NaN for `?`, and their line numbers."""
    named, width = list(attributes.items()), len(attributes)
    # These read nearly all cells, and are several times as fast as `encode`.
    quick: list[Any] = [float if own.type == "numeric" else own.codes.__getitem__ for _, own in named]
    values, indices, row_ends, line_numbers = array("f"), array("i"), array("q", [0]), array("q")
    is_sparse = has_weights = False
    for number, line in lines:
        where, line = f"{path}, line {number:,}", _without_comment(line)
        if line.endswith("}") and (weight := _WEIGHT.search(line, max(line.rfind("{") - 2, 1))):
            line, has_weights = line[: weight.start()].rstrip(", "), True
        if line.startswith("{") and not is_sparse:
            is_sparse, indices = True, array("i", range(width)) * len(line_numbers)
        if not line_numbers and not is_sparse:
            MAX_CELLS.check(min_rows * width, path)
        columns, cells = (_sparse_row if line.startswith("{") else _dense_row)(line, width, where)
        try:
            values.fromlist([quick[column](cell) for column, cell in zip(columns, cells, strict=True)])
        except (KeyError, ValueError):
            values.extend(_encode(*named[at], cell, where) for at, cell in zip(columns, cells, strict=True))
        indices.extend(columns if is_sparse else ())
        row_ends.append(len(values))
        line_numbers.append(number)
    MAX_ROWS.check(len(line_numbers), path)
    if not line_numbers:
        raise InputError(f"{path} has no rows after @data.")
    if has_weights:
        log.warning("%s gives rows a weight. Weights are ignored.", path)
    if not is_sparse:
        MAX_CELLS.check(len(values), path)
        return np.array(values).reshape(-1, width), line_numbers
    matrix = sparse.csr_array((np.array(values), indices, row_ends), shape=(len(line_numbers), width))
    matrix.eliminate_zeros()
    return matrix.sorted_indices(), line_numbers


def _dense_row(line: str, width: int, where: str) -> tuple[Sequence[int], Sequence[str]]:
    if len(cells := _cells(line)) == 1:  # Weka also takes tabs and spaces between the values.
        cells = [token for token in _TOKEN.findall(line) if token.strip()]
    if len(cells) < width or cells[width:] not in ([], [""]):
        raise InputError(
            f"{where} has {len(cells):,} values, but the header declares {width:,}. Put "
            "commas between all values, quotes around those that hold one, and ? for a missing one."
        )
    return range(width), cells[:width]


def _sparse_row(line: str, width: int, where: str) -> tuple[Sequence[int], Sequence[str]]:
    entries = [cell.split(maxsplit=1) for cell in _cells(line[1:-1]) if cell]
    with suppress(ValueError):
        cells = {int(index): cell for index, cell in entries}
        is_whole = line[0] + line[-1] == "{}" and len(cells) == len(entries)
        if is_whole and 0 <= min(cells, default=0) <= max(cells, default=0) < width:
            return list(cells), list(cells.values())
    raise InputError(
        f"{where}: {shorten(line)} is not a sparse row like {{0 1.5, 3 1}}, with each index from 0 to "
        f"{width - 1} at most once. Was the file cut short?"
    )


def _encode(name: str, attribute: _Attribute, cell: str, where: str) -> float:
    try:
        return attribute.encode(cell)
    except (KeyError, ValueError):
        wanted = "a number" if attribute.type == "numeric" else f"one of {some_of(attribute.codes or '01')}"
        raise InputError(
            f"{where}: {name!r} is {shorten(cell)}, but must be {wanted}, or ? if missing."
        ) from None


def _unquote(token: str) -> str:
    if len(token) < 2 or token[0] != token[-1] or token[0] not in "'\"":
        return token
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), token[1:-1])


def _without_comment(text: str) -> str:
    return ("".join(t for t in _TOKEN.findall(text) if t[0] != "%") if "%" in text else text).strip()


def _cells(text: str) -> list[str]:
    """Split at the commas outside quotes."""
    if "'" not in text and '"' not in text:
        return list(map(str.strip, text.split(",")))
    marked = "".join("\0" if token == "," else token for token in _TOKEN.findall(text))
    return list(map(str.strip, marked.split("\0")))
