"""The one exception that marks a mistake of the user's, and the errors that a run survives."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

__all__ = ["InputError"]

log = logging.getLogger(__name__)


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


@contextmanager
def survivable(what: str) -> Iterator[None]:
    """Turn any error of the block into a warning. `what` starts the sentence, as in "Writing the report"."""
    try:
        yield
    except Exception as error:
        log.warning(
            "%s failed (%s: %s). The model and its metrics are not affected.",
            what,
            type(error).__name__,
            error,
            exc_info=True,
        )
