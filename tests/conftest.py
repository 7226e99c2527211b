import os

import pytest

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
# The models here are tiny: more threads would only fight with the other test workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["SLP_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
