"""JSON and JSON Lines as tables."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from slp_lightning.data.formats.files import read_lines
from slp_lightning.data.formats.names import LABEL_NAMES, has_image_suffix
from slp_lightning.data.formats.options import InputFile
from slp_lightning.data.formats.tables.table import Table
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.cells import loose_name
from slp_lightning.utils.limits import check_table_size

log = logging.getLogger(__name__)

_MAX_DEPTH = 100
_TOO_DEEP = f"JSON may be nested at most {_MAX_DEPTH} levels deep. Flatten it."
_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][\da-f]{2})", re.IGNORECASE)


def _exact_float(text: str) -> float | str:
    """A number that would not be written the same way again stays text, so that the id 1.10 is not 1.1."""
    return number if repr(number := float(text)) == text else text


_DECODER = json.JSONDecoder(parse_float=_exact_float, strict=False)


def parse_json(text: str, path: Path, line: int | None = None) -> Any:
    """Parse a whole document, or the `line` with this number."""
    if "\\ud" in text or "\\uD" in text:
        # Half an emoji, as is left when a text is cut short, could be neither tokenized nor saved.
        text = _ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {line or error.lineno}, character {error.colno}: not valid JSON ({error.msg}). "
            "JSON needs double quotes, and allows no comments or trailing commas."
        ) from None
    except RecursionError:
        raise InputError(f"{path}, line {line or 1}: {_TOO_DEEP}") from None
    except ValueError:
        raise InputError(f"{path}, line {line or 1}: a number has thousands of digits. Quote it.") from None


def json_lines_table(source: InputFile) -> Table:
    """One row a line. A file to predict is parsed twice, so that it need not be held."""
    path = source.path

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(read_lines(path, source.encoding), 1):
            if line.strip():
                yield number, _record(parse_json(line, path, number), path, "line", number)

    return _table(path, "line", list(records()).copy if source.need_labels else records)


def json_table(path: Path, document: Any) -> Table:
    """A list of records, perhaps under one key; an object of columns or of records by id; or one record."""
    values = enumerate(_records(path, document), 1)
    return _table(path, "record", [(n, _record(value, path, "record", n)) for n, value in values].copy)


def _records(path: Path, document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    lists = {
        key: own for key, own in document.items() if isinstance(own, list) and dict in map(type, own[:1])
    }
    if len(keys := [key for key in lists if loose_name(key) not in LABEL_NAMES]) > 1:
        raise InputError(f"{path} holds several lists of records: {some_of(keys)}. Save each as a file.")
    if keys:
        return lists[keys[0]]
    if all(map(has_image_suffix, document)) and dict not in map(type, values):
        return [{"image": name, "labels": labels} for name, labels in document.items()]
    if all(isinstance(value, list) for value in values):
        if len(set(map(len, values))) > 1 or "columns" in document:
            raise InputError(
                f"{path}: {some_of(document)} are not columns of one length. Write a list of objects, one a "
                "row, as pandas does with orient='records'."
            )
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return [document]
    if not all(map(str.isdigit, values[0])):
        return [{"id": key, **record} for key, record in document.items()]
    rows = dict.fromkeys(row for column in values for row in column)
    check_table_size(len(rows), len(document), path)
    return [{name: column.get(row) for name, column in document.items()} for row in rows]


def _record(value: Any, path: Path, unit: str, number: int) -> dict[str, Any]:
    level, depth = [value], 0
    while level := [part for part in level if type(part) in (list, dict)]:
        if (depth := depth + 1) > _MAX_DEPTH:
            raise InputError(f"{path}, {unit} {number}: {_TOO_DEEP}")
        level = [item for part in level for item in (part.values() if type(part) is dict else part)]
    if isinstance(value, list) and list(map(type, value)) == [str, dict]:
        # The examples of spaCy: a text, and an object with its `cats`.
        value = {"text": value[0], **value[1]}
    if not isinstance(value, dict | str):
        raise InputError(f'{path}, {unit} {number} is not an object, such as {{"text": "..."}}.')
    return {"text": value} if isinstance(value, str) else _flatten(value)


def _flatten(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested fields as `outer.inner`. An object of labels, or of Label Studio's choices, stays one cell."""
    flat = {}
    for key, value in record.items():
        is_nested = type(value) is dict and loose_name(key) not in LABEL_NAMES and value.keys() != {"choices"}
        if is_nested and prefix.count(".") < 3:
            flat.update(_flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def _table(path: Path, unit: str, records: Callable[[], Iterable[tuple[int, dict[str, Any]]]]) -> Table:
    """The records are gone through twice, as any of them may bring a new key."""
    shapes, count = dict[tuple[str, ...], int](), 0
    for count, (number, record) in enumerate(records(), 1):  # noqa: B007
        shapes.setdefault(tuple(record), number)
    if not (keys := list(dict.fromkeys(key for shape in shapes for key in shape))):
        raise InputError(f"{path} has no rows.")
    # Tools add notes of their own to some rows.
    usual = {key for key in keys if not key.startswith(("_", "meta.", "config."))}
    for shape, number in shapes.items():
        if lacking := sorted(usual.difference(shape)):
            log.warning(f"{path}, {unit} {number} has no {some_of(lacking)}. A missing key is read as empty.")
            break
    return Table(path, keys, ((n, list(map(record.get, keys))) for n, record in records()), unit, count)
