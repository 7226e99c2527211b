"""Labels written as one yes/no column each."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

import numpy as np
from scipy import sparse

from slp_lightning.data.formats.names import word_set
from slp_lightning.data.formats.table import Block, shorten
from slp_lightning.errors import InputError

log = logging.getLogger(__name__)

# Spreadsheets write TRUE and FALSE in the user's language.
_YES = word_set("true yes y t x ✓ ✔ wahr ja vrai oui verdadero sí si vero sim verdadeiro waar 是")
_NO = word_set("false no n f - falsch nein faux non falso não nee onwaar 否")


class Mark(IntEnum):
    """What a cell says about its label."""

    NO = 0
    YES = 1
    UNKNOWN = 2
    EMPTY = 3
    MINUS_ONE = 4


@lru_cache(maxsize=1024)
def read_mark(text: str) -> Mark | None:
    """The meaning of a cell, or None if it has none."""
    if len(text) > 30:
        return None
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    if re.fullmatch(r"[-+]?[01]([.,]0*)?(e[-+]?0+)?", text):
        return {1: Mark.YES, 0: Mark.NO, -1: Mark.MINUS_ONE}[int(float(text.replace(",", ".")))]
    if text in ("", "?"):
        return Mark.UNKNOWN if text else Mark.EMPTY
    return Mark.YES if text in _YES else Mark.NO if text in _NO else None


def yes_no_share(block: Block, columns: Sequence[str]) -> float:
    """The share of the filled cells that say yes, no or unknown."""
    marks, filled = 0, 0
    for column in columns:
        counts = block.counts(column)
        filled += counts.total()
        marks += sum(count for text, count in counts.most_common(20) if read_mark(text) is not None)
    return marks / filled if filled else 0.0


def looks_yes_no(block: Block, column: str) -> bool:
    """Whether a column is meant to be yes/no. A few bad cells must be refused, not cost it its role."""
    share = yes_no_share(block, [column])
    if share == 1:
        return True
    counts = block.counts(column)
    # The F of a column of M and F, and the 0 and 1 that start a short index, are no evidence.
    only_letters = all(len(text) == 1 and not text.isdigit() for text in counts)
    is_index = column == block.table.columns[0] and list(counts)[:3] in (["0", "1", "2"], ["1", "2"])
    return (
        share >= 0.5 and not (is_index and len(counts) == len(block)) and not (only_letters and share < 0.9)
    )


def read_yes_no(block: Block, columns: Sequence[str]) -> tuple[sparse.csr_array, sparse.csr_array | None]:
    """The targets, and the entries that are unknown (`?`), if there are any."""
    marks = np.empty((len(columns), len(block)), dtype=np.int8)
    totals: Counter[Mark | None] = Counter()
    for position, column in enumerate(columns):
        meaning: dict[str, Mark | None] = {"": Mark.EMPTY}
        for text, count in block.counts(column).items():
            meaning[text] = read_mark(text)
            totals[meaning[text]] += count
            if meaning[text] is None:
                raise block.refuse(
                    column,
                    text,
                    f"{shorten(text)} is neither yes nor no. Write 1 or 0 (or yes/no, true/false), or ? if "
                    "unknown. If the column is no label, name those that are with --data.label_columns.",
                )
        marks[position] = np.fromiter(map(meaning.__getitem__, block.texts(column)), np.int8, len(block))

    def first(mark: Mark) -> str:
        row, position = np.argwhere(mark == marks.T)[0]
        return block.where(row, columns[position])

    if totals[Mark.MINUS_ONE] and totals[Mark.NO]:
        raise InputError(
            f"{first(Mark.MINUS_ONE)}: -1 is unclear beside 0. Write 0 for no, or ? for unknown."
        )
    empty, noes = marks.size - totals.total(), totals[Mark.NO] + totals[Mark.MINUS_ONE]
    # Where only the yeses are marked, an empty cell is a no. Among written noes, it is an oversight.
    if empty and noes >= empty:
        raise InputError(
            f"{first(Mark.EMPTY)}: the cell is empty, though others say no. Write 0 for no, or ? for unknown "
            f"(empty label cells: {empty:,})."
        )
    if empty and noes:
        log.warning(
            f"{first(Mark.EMPTY)} is empty. All {empty:,} such cells are read as no; ? means unknown."
        )
    unknown = sparse.csr_array(marks.T == Mark.UNKNOWN) if totals[Mark.UNKNOWN] else None
    return sparse.csr_array(marks.T == Mark.YES), unknown
