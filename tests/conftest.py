import os

import pytest

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
# With no key in sight, a run stays offline whatever a test does to the mode.
os.environ["NETRC"] = os.devnull
for name in [name for name in os.environ if name.startswith(("WANDB_API_KEY", "WANDB_IDENTITY", "SLURM_"))]:
    del os.environ[name]
# The models here are tiny: more threads would only fight with the other test workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["SLP_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["WANDB_CONFIG_DIR"] = str(tmp_path_factory.mktemp("wandb"))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
