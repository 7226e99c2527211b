import pytest

from tests.reports.support import table_recipe


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    return table_recipe(tmp_path_factory.mktemp("rows"))
