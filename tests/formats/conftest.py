import logging

import pytest

from slp_lightning.data.formats import ReadOptions, read_rows
from tests.formats.files import write


@pytest.fixture
def read(tmp_path):
    """Save some content under a name, and read it back."""

    def save_and_read(content, name="data.csv", kind=None, like=None, **options):
        return read_rows(write(tmp_path / name, content), ReadOptions(**options), kind=kind, like=like)

    return save_and_read


@pytest.fixture
def notes(caplog, monkeypatch):
    """What the readers log, even if a command has given the package's logger a handler of its own."""
    monkeypatch.setattr(logging.getLogger("slp_lightning"), "propagate", True)
    caplog.set_level(logging.INFO, logger="slp_lightning")
    return caplog
