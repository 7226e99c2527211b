import shutil
from functools import cache

import pytest

from tests.runs.support import run, write_recipe


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a finished run of each kind, with its data beside it. Its pretrained encoder is gone."""

    @cache
    def train(kind):
        folder = tmp_path_factory.mktemp(kind)
        run("fit", "--config", write_recipe(folder, kind, trainer__max_epochs=5), "--run_dir", folder / "run")
        shutil.rmtree(folder / "bert", ignore_errors=True)
        return folder / "run"

    return train
