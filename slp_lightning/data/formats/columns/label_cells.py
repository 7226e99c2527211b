"""Labels written by name: delimited, or as a list or an object.

In the functions about separators, `cells` maps each distinct cell to its number of rows.
"""

import ast
import json
import logging
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

from slp_lightning.data.formats.columns.marks import OTHERS, Answers, Mark, MarkReader, marked, tagged
from slp_lightning.data.formats.columns.vectors import read_vectors, vector_length
from slp_lightning.data.formats.names import ANSWER_NAMES, TAG_LIST, are_numbered, character, is_uri_list
from slp_lightning.data.formats.options import Layout
from slp_lightning.data.formats.tables.table import Block
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.cells import cell_text, clean_name, shorten

log = logging.getLogger(__name__)

# Those that are least likely to be part of a name come first. The last three are Chinese and Japanese.
_SEPARATORS = ("|", "\n", "\t", ";", ",", "\uff1b", "\uff0c", "\u3001")
# Chinese text has both widths of a comma or semicolon, so each pair can be one separator.
_BOTH_WIDTHS = (",\uff0c", ";\uff1b")
# Marks that are as likely to be part of a name. So are the space and the comma.
_JOINERS = ("#", " / ", " & ", " + ", " and ")
# Shares of the parts of cells that recombine.
_HARDLY_FREE, _HALF_FREE, _MOSTLY_FREE = 0.2, 0.5, 0.7
_OPTION = "--data.label_separator"
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# As Python, JSON, NumPy (no commas) and R write them.
_QUOTED_LIST = re.compile(
    rf"c?[\[({{]\s*(?:(?:np\.str_\({_STRING}\)|u?{_STRING})[\s,;]*)*+[\])}}]|set\(\)|character\(0\)"
)
# The brackets of "(A) anger (mild)" are part of a name.
_CLOSES_EARLY = re.compile(r"""(\[[^\[\]'"]*\]|\([^()'"]*\))\s*\w""")
# An object, or a list that is nested or broken. PostgreSQL's {"a b",c} is neither.
_LITERAL = re.compile(r"""\[\s*['"{\[]|\{\s*('|"[^"]*"\s*:|".*[^}]$)""")


def read_label_cells(
    block: Block, layout: Layout, setting: str | None, before: Layout, marks: MarkReader
) -> list[Answers]:
    """What each row says in the layout's label columns. The layout learns how the cells are written.

    Args:
        setting: The separator that the user gave, or "none" if each cell is one label.
        before: The layout of the training file.
    """
    columns, known = layout.label_columns, {*before.label_names, *before.aliases.values()}
    where = f"{block.table.path}, column {columns[0]!r}"
    if setting is None and before.label_separator is None and "label_separator" in before.options:
        setting = "none"
    is_one_label = setting is not None and setting.lower() in ("none", "")
    for column in columns:
        # Codes such as 0110 are names, if the user says that each cell is one label.
        are_codes = is_one_label and all(map(str.isdigit, block.counts(column)))
        if not are_codes and (length := vector_length(block, column, before.vector_length)):
            if len(columns) > 1:
                raise InputError(f"{column!r} holds vectors. Name it alone in --data.label_columns.")
            if before.vector_length not in (None, length):
                log.warning(
                    f"{where}: the vectors have {length:,} entries, and those of the training file had "
                    f"{before.vector_length:,}. They are matched by position, so check their order."
                )
            layout.vector_length = length
            return read_vectors(block, column, length, marks)

    answers: dict[str, Answers] = {}
    cells = Counter[str]()
    for column in columns:
        answers |= _read_lists(block, column, marks, known)
        cells.update({text: count for text, count in block.counts(column).items() if text not in answers})
    if setting is not None:
        separator = None if is_one_label else character(setting)
    elif known:
        separator = _refit_separator(cells, before.label_separator, known, where)
    else:
        ids = block.counts(layout.id_column) if layout.id_column else Counter()
        separator = _find_separator(cells, where, is_long=len(ids) < 0.9 * ids.total())
    _warn_if_unsplit({text: count for text, count in cells.items() if text not in known}, separator, where)
    layout.label_separator = separator
    if cells:
        marks.used.add("label_separator")
    # Among objects, an empty cell is an empty object.
    answers[""] = tagged([]) if all(OTHERS in own for own in answers.values()) else {}
    answers |= {text: tagged(split_labels(text, separator)) for text in cells}
    by_column = {column: [answers[text] for text in block.texts(column)] for column in columns}
    return by_column[columns[0]] if len(columns) == 1 else _join_columns(by_column, known, block.table.path)


def _join_columns(by_column: dict[str, list[Answers]], known: set[str], where: object) -> list[Answers]:
    """A row has the labels of all its columns. If these ask different things, each names its answers."""
    rows = list(zip(*by_column.values(), strict=True))
    are_questions = any(name.startswith(f"{column}: ") for name in known for column in by_column)
    if not known and not are_numbered(by_column):
        # Slots for the labels of one row do not repeat a label, but `urgency` and `cost` may both be low.
        names = ([name for cell in row for name in marked(cell, Mark.YES)] for row in rows)
        if are_questions := 10 * sum(len(set(own)) < len(own) for own in names) >= len(rows):
            log.warning(f"{where}: {some_of(by_column)} share values, so each is named after its column.")
    joined = []
    for row in rows:
        said = [
            (f"{column}: {name}" if are_questions and name != OTHERS else name, mark)
            for column, cell in zip(by_column, row, strict=True)
            for name, mark in cell.items()
        ]
        joined.append(dict(sorted(said, key=lambda pair: (pair[1] == Mark.YES, pair[1]))))
    return joined


def split_labels(cell: str, separator: str | None) -> list[str]:
    """The label names in a cell.

    >>> split_labels("a | b c |", "|")
    ['a', 'b c']
    """
    if separator and separator in _BOTH_WIDTHS:
        cell, separator = cell.replace(separator[1], separator[0]), separator[0]
    parts = [cell] if separator is None else cell.split() if separator == " " else cell.split(separator)
    return [name for name in map(clean_name, parts) if name]


def _names(cells: Iterable[str], separator: str | None) -> dict[str, None]:
    """The distinct labels, in order."""
    return dict.fromkeys(name for cell in cells for name in split_labels(cell, separator))


def _split_by(cells: Iterable[str], separator: str | None) -> list[str]:
    """The cells that a separator splits."""
    return [
        cell for cell in cells if separator and separator[0] in cell and split_labels(cell, separator)[1:]
    ]


def _leftover(cells: Iterable[str], separator: str | None, others: Sequence[str]) -> tuple[str, str] | None:
    """Another mark, and a label that it would split into names that are all labels themselves."""
    names = _names(cells, separator)
    lists = ((other, name) for other in others for name in _split_by(names, other))
    return next(((mark, name) for mark, name in lists if names.keys() >= {*split_labels(name, mark)}), None)


def _find_separator(cells: Mapping[str, int], where: str, is_long: bool) -> str | None:
    """The separator, or None if each cell is one label. With a row a label, commas and spaces need proof."""
    present = {mark: count for mark in _SEPARATORS if (count := sum(mark in cell for cell in cells))}
    if present.keys() <= {","}:
        is_unproven = is_long and not _leftover(cells, None, [",", " ", *_JOINERS])
        return None if is_unproven else _doubtful_separator(cells, where)
    # The right one leaves no label that is itself a list of labels. A rare one is just part of a name.
    if clean := [mark for mark in present if not _leftover(cells, mark, list(present))]:
        return min(clean, key=lambda mark: 10 * present[mark] < max(present.values()))
    if "".join(present) in _BOTH_WIDTHS:
        return "".join(present)
    raise InputError(
        f"{where}: labels are separated by {some_of(present)} in different cells. Use one throughout, or "
        f"say which is meant with {_OPTION}."
    )


def _doubtful_separator(cells: Mapping[str, int], where: str) -> str | None:
    """The separator, if all candidates can be part of a name: tell "python pandas" from "credit card"."""
    spaced, has_commas = len(_split_by(cells, " ")), any("," in cell for cell in cells)
    joiners = [mark for mark in _JOINERS if 10 * len(_split_by(cells, mark)) >= max(spaced, 1)]
    # Hashtags start with their mark, and names like c# end with it.
    if "#" in joiners and not any(re.search(r"[^\s,]#\w", cell) for cell in cells):
        joiners.remove("#")
    if has_commas:
        joiners = [",", *(mark for mark in joiners if _recombination(cells, mark)[0] >= _MOSTLY_FREE)]
    # The right separator leaves the fewest distinct labels.
    mark = min(joiners, key=lambda mark: len(_names(cells, mark)), default=" ")
    examples = _split_by(cells, ", " if mark == "," else mark)
    if not examples or all(map(str.isdigit, _names(cells, mark))):
        return mark if examples or has_commas else None

    free, bound = _recombination(cells, mark)
    example, setting = f"{where}: {shorten(examples[0])}", "space" if mark == " " else repr(mark)
    if mark != "," and free <= _HARDLY_FREE:
        log.warning(f"{example} is read as one label. If it is several, set {_OPTION} {setting}.")
        return None
    if bound > 1 - _HALF_FREE if mark == "," else (free < _HALF_FREE or bound > 1 - _MOSTLY_FREE):
        raise InputError(
            f"{example} could be one label or several. Set {_OPTION} to {setting} if that separates the "
            "labels, or to none if each cell is one label."
        )
    if free < (_HARDLY_FREE if mark == "," else _MOSTLY_FREE):
        log.warning(f"{example} is read as several labels. If it is one, set {_OPTION} none.")
    return mark


def _recombination(cells: Mapping[str, int], mark: str) -> tuple[float, float]:
    """Of the parts that share a cell, the shares that are free and bound. Labels recombine; words do not.

    A free part also stands alone, or in another place of a cell. A bound one is on several rows, always in
    the same place. The rest are on one row, and prove nothing.
    """
    places, rows, shared = defaultdict(set), Counter[str](), list[str]()
    for cell, count in cells.items():
        parts = split_labels(cell, mark)
        shared += parts if len(parts) > 1 else []
        for position, part in enumerate(parts):
            places[part].add((position == 0, position == len(parts) - 1))
            rows[part] += count
    free = sum(len(places[part]) > 1 for part in shared)
    bound = sum(len(places[part]) == 1 and rows[part] > 1 for part in shared)
    return free / max(len(shared), 1), bound / max(len(shared), 1)


def _refit_separator(cells: Mapping[str, int], before: str | None, known: set[str], where: str) -> str | None:
    """The separator of training, unless another one gives more of the labels known from there."""

    def strange_rows(mark: str | None) -> int:
        return sum(count for cell, count in cells.items() if not known.issuperset(split_labels(cell, mark)))

    if not strange_rows(before) or (before != " " and _split_by(cells, before)):
        return before
    # If training showed no separator and the labels here are new, only a plain one is believed.
    best = min((before, *_SEPARATORS, *_JOINERS, " "), key=strange_rows)
    best = best or next((mark for mark in "|;," if _split_by(cells.keys() - known, mark)), None)
    if best != before:
        log.info(f"{where}: labels are separated by {best!r}, unlike those of the training file.")
    return best


def _warn_if_unsplit(cells: Mapping[str, int], separator: str | None, where: str) -> None:
    """Warn if a label looks like a list of labels, and name the separator that would split it."""
    if _split_by(cells, separator):
        found = _leftover(cells, separator, _SEPARATORS)
    else:
        found = _leftover(cells, separator, [*_SEPARATORS, *_JOINERS, *" /+"])
        found = found or next(((mark, cell) for mark in "|;," for cell in _split_by(cells, mark)), None)
    if found:
        log.warning(
            f"{where}: {shorten(found[1])} is read as one label, but looks like several. If it is, set "
            f"{_OPTION} {found[0]!r}."
        )


def _read_lists(block: Block, column: str, marks: MarkReader, known: set[str]) -> dict[str, Answers]:
    """The answers of the cells that are lists or objects, by their text."""
    counts, cell_of = block.counts(column), dict(zip(block.texts(column), block.cells(column), strict=True))
    # Brackets around bare names make lists only if they are the rule: "[draft]" may be a label.
    enclosed = [text for text in counts if text[0] + text[-1] in ("[]", "{}", "()")]
    is_rule = 2 * sum(map(counts.__getitem__, enclosed)) > counts.total()
    has_brackets = is_rule and known.isdisjoint(enclosed) and not any(map(_CLOSES_EARLY.match, enclosed))
    # Likewise "<html>" is a label, unless some cell lists several such, or training knew it without brackets.
    tags = [re.findall(r"<([^<>]+)>", text) for text in counts if TAG_LIST.fullmatch(text)]
    has_tags = any(len(names) > 1 or names[0] in known or ":" in names[0] for names in tags)
    answers, objects, values, first = {}, {}, Counter[str](), dict[str, str]()
    for text, count in counts.items():
        try:
            found = _flat(_parse(cell_of[text], text, has_brackets, has_tags))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise InputError(
                f"{block.find(column, text)}: {shorten(text)} is not a valid list of label names. Write it "
                "like ['a', 'b']."
            ) from None
        if isinstance(found, dict):
            objects[text] = found
            for value in found.values():
                values[value] += count
                first.setdefault(value, text)
        elif found is not None:
            answers[text] = tagged(found)
    stored = (text for text, cell in cell_of.items() if isinstance(cell, date | float))
    if converted := next((text for text in stored if text and not text.isdigit()), None):
        log.warning(
            f"{block.find(column, converted)}: the label {converted!r} is stored as a number or date. If a "
            "spreadsheet made it of a list like 4,27, format the column as text."
        )
    meaning = marks.settle(values, lambda value: block.find(column, first[value]))
    return answers | {text: {name: meaning[own[name]] for name in own} for text, own in objects.items()}


def _parse(cell: Any, text: str, has_brackets: bool, has_tags: bool) -> Any:
    """The list or object that a cell is, or is written as. None for any other cell."""
    if isinstance(cell, dict | list | tuple):
        return cell
    if _QUOTED_LIST.fullmatch(text):
        return [_literal(item) if "\\" in item else item[1:-1] for item in re.findall(_STRING, text)]
    if _LITERAL.match(text):
        return _literal(text)
    if text.startswith("__label__"):
        return [name.strip(" ,;|") for name in text.split("__label__")]
    if is_uri_list(text) or (has_tags and text.startswith("<")):
        if text.count("<") != text.count(">"):
            raise ValueError(text)
        return [inside or bare for inside, bare in re.findall(r"<([^<>]+)>|([^<>\s,;|]+)", text)]
    if (has_brackets and text[0] + text[-1] in ("[]", "{}", "()")) or re.fullmatch(r"\[[\d\s,]+\]", text):
        inner = re.sub(r"np\.\w{1,12}\(([^()]*+)\)", r"\1", text[1:-1])
        inner = re.sub(rf"\{text[-1]}\s*+([,;|]?)\s*+\{text[0]}", lambda between: between[1] or ",", inner)
        mark = next((mark for mark in ",;|" if mark in inner), "," if re.search(r"[^\d\s.]", inner) else " ")
        return [item.strip(' "') for item in re.findall(rf' *"[^"]*"|[^{mark}]+', inner)]
    return None


def _literal(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)


def _flat(cell: Any) -> list[str] | dict[str, str] | None:
    """A list's names, or an object's values by name. A list of objects that give answers is an object."""
    if cell is None:
        return None
    pairs = cell.items() if isinstance(cell, dict) else list(map(_name_and_answer, cell))
    if any(isinstance(name, dict | list | tuple) for name, _ in pairs):
        raise ValueError(cell)
    if isinstance(cell, dict) or any(answer is not None for _, answer in pairs):
        # To be in a list is a yes, unless the item says otherwise.
        unsaid = "" if isinstance(cell, dict) else "true"
        values = {clean_name(cell_text(name)): cell_text(answer) or unsaid for name, answer in pairs}
        return {name: value for name, value in values.items() if name and value}
    return [clean_name(cell_text(name)) for name, _ in pairs]


def _name_and_answer(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, dict):
        return item, None
    name = next((item[key] for key in ("name", "label", "tag", "uri") if item.get(key) is not None), item)
    return name, next((item[key] for key in item if key in ANSWER_NAMES), None)
