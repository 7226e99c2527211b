"""Keeping the extras of a run from ending it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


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
