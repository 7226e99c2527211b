"""Labels written by name: delimited, or as a list."""

import ast
import json
import logging
import re
import warnings
from collections.abc import Sequence
from typing import Any

from slp_lightning.data.formats.layout import Layout
from slp_lightning.data.formats.names import character, clean_name
from slp_lightning.data.formats.separators import find_separator, refit_separator, split_labels, warn_if_wrong
from slp_lightning.data.formats.table import Block, cell_text, shorten
from slp_lightning.data.formats.yes_no import Mark, read_mark

log = logging.getLogger(__name__)

_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# As Python, JSON, NumPy (no commas) and R write them.
_QUOTED_LIST = re.compile(rf"c?[\[({{]\s*(?:(?:np\.str_\({_STRING}\)|u?{_STRING})[\s,;]*)*+[\])}}]|set\(\)")
# As Stack Exchange writes them.
_TAG_LIST = re.compile(r"(?:<[^<>]+>)+")
_LIST_START = re.compile(r"""\[\s*['"{\[]|\{\s*['"]""")


class _BadCell(Exception):
    """A cell that cannot be read. The reader adds where it is."""


def read_label_cells(
    block: Block, columns: Sequence[str], separator: str | None, before: Layout
) -> tuple[list[list[str]], str | None]:
    """Each row's label names, and the separator that was used.

    Args:
        block: The rows.
        columns: The columns that hold label names; a row has the labels of all of them.
        separator: The separator that the user gave, or "none" if each cell is one label.
        before: The layout of the training file.
    """
    lists: dict[str, list[str]] = {"": []}
    delimited: dict[str, int] = {}
    for column in columns:
        counts = block.counts(column)
        cell_of = dict(zip(block.texts(column), block.cells(column), strict=True))
        bracketed = all(text[0] + text[-1] in ("[]", "{}", "()", "<>") for text in counts)
        for text, count in counts.items():
            try:
                labels = _as_list(cell_of[text], text, bracketed)
            except _BadCell as problem:
                raise block.refuse(column, text, f"{shorten(text)} {problem}") from None
            if labels is None:
                delimited[text] = delimited.get(text, 0) + count
            else:
                lists[text] = labels
        _warn_if_converted(block, column, cell_of)

    where = f"{block.table.path}, column {columns[0]!r}"
    if _are_vectors([labels for text, labels in lists.items() if text]) and not delimited:
        log.info(f"{where} holds vectors of 0 and 1, so the labels are named by their position, from 0.")
        lists = {
            text: [str(place) for place, mark in enumerate(marks) if read_mark(mark) == Mark.YES]
            for text, marks in lists.items()
        }
    if separator is not None:
        separator = None if separator.lower() in ("none", "") else character(separator)
    elif before.label_separator is None and "label_separator" in before.options:
        separator = None
    elif before.label_names:
        separator = refit_separator(
            delimited, before.label_separator, {*before.label_names, *before.aliases.values()}, where
        )
    else:
        separator = find_separator(delimited, where)
    warn_if_wrong(delimited, separator, where)

    lists.update((text, split_labels(text, separator)) for text in delimited)
    if len(columns) == 1:
        return list(map(lists.__getitem__, block.texts(columns[0]))), separator
    cells_by_row = zip(*map(block.texts, columns), strict=True)
    return [[name for text in texts for name in lists[text]] for texts in cells_by_row], separator


def _as_list(cell: Any, text: str, bracketed: bool) -> list[str] | None:
    """The labels of a cell that is a list, or is written as one. None for any other cell."""
    if isinstance(cell, dict):
        return _marked_keys(cell)
    if isinstance(cell, list | tuple):
        return [name for name in map(_item_name, cell) if name]
    if _QUOTED_LIST.fullmatch(text):
        return _as_list([_unquote(item) for item in re.findall(_STRING, text)], text, False)
    if _LIST_START.match(text):
        return _as_list(_literal(text), text, False)
    if _TAG_LIST.fullmatch(text) and bracketed:
        return split_labels(text[1:-1], "><")
    # Brackets around bare names make a list only if every cell has them: "[draft]" may be a label.
    if bracketed or re.fullmatch(r"\[[\d\s,]+\]", text):
        inner = text[1:-1]
        separator = next((mark for mark in ",;|" if mark in inner), None)
        items = split_labels(inner, " " if re.fullmatch(r"[\d\s.]+", inner) else separator)
        return [item.strip('"') for item in items]
    return None


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise _BadCell("starts as a list, but is not a valid one. Write it like ['a', 'b'].") from None
    return list(value) if isinstance(value, set) else value


def _unquote(item: str) -> str:
    return str(_literal(item)) if "\\" in item else item[1:-1]


def _item_name(item: Any) -> str:
    if isinstance(item, dict):
        item = next((item[key] for key in ("name", "label", "tag") if key in item), item)
    if isinstance(item, dict | list | tuple):
        raise _BadCell("is not a flat list of label names. Write it like ['a', 'b'].")
    return clean_name(cell_text(item))


def _marked_keys(cell: dict[Any, Any]) -> list[str]:
    marks = {clean_name(str(name)): read_mark(cell_text(value)) for name, value in cell.items()}
    if not set(marks.values()) <= {Mark.YES, Mark.NO, Mark.EMPTY}:
        raise _BadCell("has a value that is neither yes nor no. Write 1 or 0 for each label.")
    return [name for name, mark in marks.items() if mark == Mark.YES]


def _are_vectors(lists: list[list[str]]) -> bool:
    """Whether these are rows of the target matrix: as names, 0 and 1 would not repeat within a list."""
    return (
        len({len(items) for items in lists}) == 1
        and any(len(set(items)) < len(items) or len(lists) > 1 < len(items) for items in lists)
        and all(
            read_mark(item) in (Mark.YES, Mark.NO) and item not in "xytnf"
            for items in lists
            for item in items
        )
    )


def _warn_if_converted(block: Block, column: str, cell_of: dict[str, Any]) -> None:
    for text, cell in cell_of.items():
        if hasattr(cell, "isoformat") or (isinstance(cell, float) and "." in text):
            log.warning(
                f"{block.where(block.texts(column).index(text), column)}: the label {text!r} is stored as a "
                "number or date. If a spreadsheet made it of a list like 4,27, format the column as text."
            )
            return
