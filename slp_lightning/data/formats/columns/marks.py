"""What a cell says about one label (yes, no or unknown), and the target matrices that such cells make."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from scipy import sparse

from slp_lightning.data.formats.names import word_set
from slp_lightning.data.formats.options import ReadOptions
from slp_lightning.data.formats.rows import encode_labels
from slp_lightning.data.formats.tables.table import Block
from slp_lightning.errors import InputError
from slp_lightning.preprocessing.cells import MISSING, parse_number, shorten
from slp_lightning.utils.limits import MAX_CELLS, MAX_LABELS

log = logging.getLogger(__name__)

# Spreadsheets write TRUE and FALSE in the user's language.
_YES = word_set("true yes y t x ✓ ✔ wahr ja vrai oui verdadero sí si vero sim verdadeiro waar 是")
_NO = word_set("false no n f - falsch nein faux non falso não nee onwaar 否")
UNCLEAR_OPTION = "--data.unclear_labels"


class Mark(IntEnum):
    """What a cell says about its label. The file or the user must settle what the last three mean."""

    NO = 0
    YES = 1
    UNKNOWN = 2
    EMPTY = 3
    MINUS_ONE = 4
    NAN = 5


Answers: TypeAlias = dict[str, Mark]
"""What a row says about each label that it names; and under `OTHERS`, about the rest, if it says."""
OTHERS = ""
_MEANINGS = {"yes": Mark.YES, "no": Mark.NO, "unknown": Mark.UNKNOWN, "true": Mark.YES, "false": Mark.NO}


def tagged(names: Iterable[str]) -> Answers:
    """A list of tags says yes to those, and no to all others."""
    return {**dict.fromkeys(names, Mark.YES), OTHERS: Mark.NO}


def marked(answers: Answers, mark: Mark) -> list[str]:
    return [name for name, own in answers.items() if own == mark and name != OTHERS]


@lru_cache(maxsize=1024)
def read_mark(text: str) -> Mark | None:
    """The meaning of a cell, or None if it has none."""
    if len(text) > 30:
        return None
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    if re.fullmatch(r"[-+]?([01]([.,]0*)?|\d+([.,]\d*)?e[-+]?\d+)", text, re.ASCII):
        return {1.0: Mark.YES, 0.0: Mark.NO, -1.0: Mark.MINUS_ONE}.get(float(text.replace(",", ".")))
    if text in ("", "?"):
        return Mark.UNKNOWN if text else Mark.EMPTY
    return Mark.YES if text in _YES else Mark.NO if text in _NO else Mark.NAN if text in MISSING else None


def read_votes(text: str) -> float | None:
    """A share or count of votes, or None if the text is neither.

    >>> read_votes("0,25"), read_votes("50%"), read_votes("3"), read_votes("-1")
    (0.25, 0.5, 3.0, None)
    """
    number = parse_number(text.removesuffix("%").strip().replace(",", "."), ".") if len(text) <= 30 else None
    if number is None or number < 0:
        return None
    return number / 100 if text.endswith("%") else number


class UntaggedRows(InputError):
    """Many rows name no label, and the user has not said what that means."""


class MarkReader:
    """Reads the marks of one table, as the options `unclear_labels` and `label_cutoff` say.

    Args:
        nan_is_blank: Whether the format stores NaN in a way that reads as an empty cell.

    Attributes:
        used: The names of the options that have decided a cell so far.
    """

    def __init__(self, options: ReadOptions, nan_is_blank: bool = False) -> None:
        self.cutoff = options.label_cutoff
        if self.cutoff is not None and not self.cutoff > 0:
            raise InputError(f"--data.label_cutoff is {self.cutoff}, but must be above 0, such as 0.5.")
        self._named, self._otherwise = _parse_meanings(options.unclear_labels)
        if nan_is_blank and _key("nan") in self._named:
            self._named.setdefault(_key(""), self._named[_key("nan")])
        self.used: set[str] = set()

    def read(self, text: str, are_votes: bool = True) -> Mark | None:
        """The meaning of one value, as far as it does not depend on the others."""
        if self._named and (key := _key(text)) in self._named:
            self.used.add("unclear_labels")
            return self._named[key]
        if are_votes and self.cutoff is not None and (votes := read_votes(text)) is not None:
            self.used.add("label_cutoff")
            return Mark.YES if votes >= self.cutoff else Mark.NO
        return read_mark(text)

    def settle(self, counts: Mapping[str, int], where: Callable[[str], str]) -> dict[str, Mark]:
        """Yes, no or unknown for each value, given how often each occurs and the place of its first cell."""
        marks, first, totals = {}, dict[Mark, str](), Counter[Mark]()
        # A cutoff that counts votes would turn every 1 of a plain yes/no table into a no.
        are_votes = (self.cutoff or 0) <= 1 or any((read_votes(text) or 0) > 1 for text in counts)
        for text, count in counts.items():
            if (mark := self.read(text, are_votes)) is None:
                fix = (
                    "--data.label_cutoff 0.5" if read_votes(text) else f"{UNCLEAR_OPTION} yes=VALUE,no=VALUE"
                )
                raise InputError(
                    f"{where(text)}: {shorten(text)} is neither yes nor no. Write 1, 0, or ? if unknown, or "
                    f"say what it means, as in {fix}. If it is no label, check --data.label_columns."
                )
            marks[text] = mark
            first.setdefault(mark, text)
            totals[mark] += count
        empty, noes = totals[Mark.EMPTY], totals[Mark.NO] + totals[Mark.MINUS_ONE]
        # Where only the yeses are marked, an empty cell is a no. Among written noes, it is an oversight.
        doubts = {
            Mark.MINUS_ONE: ("-1", "-1 is unclear beside 0", totals[Mark.NO] > 0),
            Mark.NAN: ("nan", "NaN, NA or null is neither yes nor no", True),
            Mark.EMPTY: ("blank", "the cell is empty, though others say no", noes >= empty),
        }
        meaning = dict.fromkeys(doubts, Mark.NO)
        for mark, (name, doubt, is_doubtful) in doubts.items():
            if totals[mark] and is_doubtful:
                if self._otherwise is None:
                    raise InputError(
                        f"{where(first[mark])}: {doubt} (cells like it: {totals[mark]:,}). Say what it means "
                        f"with {UNCLEAR_OPTION} unknown={name} (or no={name}, or yes={name}), or write 0 for "
                        "no and ? for unknown."
                    )
                self.used.add("unclear_labels")
                meaning[mark] = self._otherwise
        if 0 < noes < empty:
            log.warning(
                f"{where('')} is empty. All {empty:,} such cells are read as no. If they are unknown, set "
                f"{UNCLEAR_OPTION} unknown=blank."
            )
        return {text: meaning.get(mark, mark) for text, mark in marks.items()}

    def untagged(self, is_empty: Sequence[bool], where: Callable[[int], str]) -> list[bool]:
        """Which rows nobody has tagged, given those whose cells of label names are empty."""
        meaning, count = self._named.get(_key(""), self._otherwise), sum(is_empty)
        if meaning not in (Mark.NO, Mark.UNKNOWN) and count > max(len(is_empty) / 10, 1):
            raise UntaggedRows(
                f"{where(is_empty.index(True))} is empty, as are the labels of {count:,} of "
                f"{len(is_empty):,} rows. If nobody has tagged those yet, {UNCLEAR_OPTION} unknown leaves "
                f"them out. If no label applies to them, give {UNCLEAR_OPTION} no, or write [] there."
            )
        if count and meaning in (Mark.NO, Mark.UNKNOWN):
            self.used.add("unclear_labels")
        return [empty and meaning == Mark.UNKNOWN for empty in is_empty]


def _key(text: str) -> str:
    """The same for all spellings of a value, such as -1 and -1.0."""
    mark, votes = read_mark(text), read_votes(text)
    return f"<{mark.name}>" if mark is not None else text.casefold() if votes is None else str(votes)


def _parse_meanings(setting: str | bool | None) -> tuple[dict[str, Mark], Mark | None]:
    """The meanings of the values that a setting names, and that of the other unclear ones."""
    named, otherwise = {}, None
    for item in [] if setting is None else str(setting).casefold().split(","):
        meaning, equals, value = (part.strip() for part in item.partition("="))
        if meaning not in _MEANINGS and value in _MEANINGS:
            meaning, value = value, meaning
        if meaning not in _MEANINGS:
            raise InputError(
                f"{UNCLEAR_OPTION} is {setting!r}. Give yes, no or unknown, or a meaning for each value, as "
                "in unknown=-1,unknown=nan,no=blank."
            )
        if equals:
            named[_key("" if value in ("blank", "empty") else value)] = _MEANINGS[meaning]
        else:
            otherwise = _MEANINGS[meaning]
    return named, otherwise


def yes_no_share(block: Block, column: str) -> float:
    """The share of the filled cells that say yes, no or unknown. NA and its like do not fill a cell."""
    counts = block.counts(column)
    common = [(read_mark(text), count) for text, count in counts.most_common(20)]
    filled = counts.total() - sum(count for mark, count in common if mark == Mark.NAN)
    return sum(count for mark, count in common if mark not in (None, Mark.NAN)) / max(filled, 1)


def looks_yes_no(block: Block, column: str) -> bool:
    """Whether a column is meant to be yes/no. A few bad cells must be refused, not cost it its role."""
    counts, share = block.counts(column), yes_no_share(block, column)
    # The F of a column of M and F, and the 0 and 1 that start a short index, are no evidence.
    is_doubtful = len(counts) == len(block) or all(len(text) == 1 and text.isalpha() for text in counts)
    return share >= (0.9 if is_doubtful else 0.5)


def read_yes_no(
    block: Block, columns: Sequence[str], marks: MarkReader
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The targets and the unknown entries, from a column for each label."""

    def where(text: str) -> str:
        column = next(column for column in columns if text in block.texts(column))
        return block.find(column, text)

    counts = Counter[str]()
    for column in columns:
        counts.update(block.texts(column))
    meaning = marks.settle(counts, where)
    said = np.array([np.fromiter(map(meaning.get, block.texts(column)), np.int8) for column in columns]).T
    return sparse.csr_array(said == Mark.YES), sparse.csr_array(said == Mark.UNKNOWN)


def label_matrices(
    rows: Sequence[Answers], unasked: Mark, trained: Iterable[str], where: object
) -> tuple[list[str], sparse.csr_array, sparse.csr_array]:
    """The sorted names, the targets and the unknown entries.

    Args:
        unasked: What it means that a row says nothing about a label: no or unknown.
        trained: The labels of the training file, which this one may not mention at all.
    """
    yeses, unknowns = ([marked(row, mark) for row in rows] for mark in (Mark.YES, Mark.UNKNOWN))
    names = set[str]().union(*yeses, *unknowns)
    MAX_LABELS.check(len(names), where)
    if partial := [place for place, row in enumerate(rows) if row.get(OTHERS, unasked) == Mark.UNKNOWN]:
        names.update(trained)
        # Nearly every entry may be unknown, so that matrix is not sparse in effect.
        MAX_CELLS.check(len(partial) * len(names), f"{where}, with an unknown entry for each label left out,")
        for place in partial:
            unknowns[place] += names.difference(rows[place])
    return *encode_labels(yeses, sorted(names)), encode_labels(unknowns, sorted(names))[1]
