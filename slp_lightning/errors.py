"""The one exception that marks a mistake of the user's."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A bad file or setting. The message says what is wrong, where, and what to do.

    The command line prints it without a traceback.
    """


def some_of(items: Iterable[object], limit: int = 8) -> str:
    """List items for a message, cut short when there are many.

    >>> some_of(["a", "b", "c"], limit=2)
    "'a', 'b' and 1 more"
    """
    items = list(items)
    shown = ", ".join(repr(str(item)) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, with a leading space; empty if none is close."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
