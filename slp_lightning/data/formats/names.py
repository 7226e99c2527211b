"""The spelling of label and column names."""

import re
import unicodedata

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\0")) | {0xA0: " "}


def clean_name(name: str) -> str:
    """A name without the differences that nobody can see: outer spaces, and how an accent is stored."""
    return unicodedata.normalize("NFC", name.translate(_INVISIBLE)).strip()


def loose_name(name: str) -> str:
    """What is left of a column's name when case, spaces and underscores do not count.

    >>> loose_name(" Ticket ID") == loose_name("ticket_id")
    True
    """
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def name_words(name: str) -> list[str]:
    """The words of a column's name, in lower case.

    >>> name_words("ticketID (old)")
    ['ticket', 'id', 'old']
    """
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
