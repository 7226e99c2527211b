"""Saying how far a long stage has come, in lines that also suit a log file."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from slp_lightning.deadline import check_deadline

log = logging.getLogger(__name__)

Item = TypeVar("Item")
_FIRST_SECONDS, _MOST_SECONDS = 3.0, 30.0
# A stage keeps quiet while a loop inside it says how far it has come.
_has_counted = threading.Event()


def progress(items: Iterable[Item], what: str, total: int | None = None) -> Iterator[Item]:
    """The items, with a line now and then if they take more than a few seconds.

    Given their `total`, it takes them one at a time, so they may be large and made as they are asked for.
    """
    if total is None:
        items = list(items)
        total = len(items)
    started = reported = time.monotonic()
    wait = _FIRST_SECONDS
    for done, item in enumerate(items):
        if done and (now := time.monotonic()) - reported > wait:
            seconds = (now - started) * (total - done) / done
            left = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
            log.info("%s: %d%%, about %s to go.", what, 100 * done // total, left)
            _has_counted.set()
            reported, wait = now, min(2 * wait, _MOST_SECONDS)
        check_deadline()
        yield item


@contextmanager
def stage(what: str) -> Iterator[None]:
    """The same for a block that has no steps to count."""
    started, ended = time.monotonic(), threading.Event()

    def report() -> None:
        wait = _FIRST_SECONDS
        while not ended.wait(wait):
            if not _has_counted.is_set():
                log.info("%s: %.0f s so far.", what, time.monotonic() - started)
            _has_counted.clear()
            wait = min(4 * wait, _MOST_SECONDS)

    _has_counted.clear()
    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()
