"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable

MISSING = frozenset(["", "?", "na", "n/a", "nan", "null", "none", "#n/a", "<na>", "-", "."])


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands} '\u2019]\d{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _plain(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    # Accountants write a negative number as (1.5) or 1.5-.
    if text.startswith("(") and text.endswith(")"):
        return f"-{text[1:-1]}"
    return f"-{text[:-1]}" if text.endswith("-") else text


def parse_number(text: str, decimal_mark: str) -> float | None:
    """The value of a text under one convention, or None if it is no number there.

    >>> parse_number("1.234,5", ","), parse_number("1,234", "."), parse_number("1,5", ".")
    (1234.5, 1234.0, None)
    """
    if not _PATTERNS[decimal_mark].fullmatch(text := _plain(text)):
        return None
    return float(re.sub(rf"[^-+\deE{decimal_mark}]", "", text).replace(",", "."))


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(_plain(text)) for pattern in _PATTERNS.values())


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """The decimal marks that these texts prove. "1,5" proves the comma; "1,500" proves nothing."""
    proven = set()
    for text in texts:
        fitting = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(_plain(text))]
        if len(fitting) == 1:
            proven.add(fitting[0])
    return proven
