import pytest

from tests.reports.support import table_recipe


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    return table_recipe(tmp_path_factory.mktemp("rows"))
