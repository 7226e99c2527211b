"""What reaches the terminal while a command runs."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# Lightning's advice on matters that this package has settled, and its notices about its own internals.
_SETTLED = (
    r".*LeafSpec",
    r".*is smaller than the logging interval",
    r".*module\(s\) in eval mode at the start of training",
    r".*There is a wandb run already in progress",
    r".*predict returned None",
    r".*Total length of `list` across ranks is zero",
)


class _ToStandardError(logging.Handler):
    """Looks up `sys.stderr` each time, because a progress bar swaps it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def show_log() -> Iterator[None]:
    """Print the package's notes and warnings, from one process only."""
    logger, handler = logging.getLogger("slp_lightning"), _ToStandardError()
    ranks = (os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    level = logger.level
    logger.setLevel(logging.INFO if next(filter(None, ranks), "0") == "0" else logging.ERROR)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            for message in _SETTLED:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def quieten_libraries() -> None:
    """Hide the libraries' start-up chatter. Call it once they are imported, which is when they set it up."""
    from transformers.utils import logging as transformers_logging

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
