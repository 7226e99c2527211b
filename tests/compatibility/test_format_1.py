"""Runs that were stored in format 1 still give their scores, and still resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.compatibility.record import write_inputs
from tests.runs.support import logits_of, metrics_of, run

STORED = Path(__file__).parent / "format_1"

pytestmark = pytest.mark.parametrize("kind", ["text", "image", "table", "text_fast"])


def test_a_stored_model_gives_its_scores(kind):
    write_inputs(kind)
    shutil.rmtree("bert", ignore_errors=True)
    run("test", "--ckpt_path", STORED / kind / "best.ckpt", "--data.test", "test.csv", "--run_dir", "out")
    np.testing.assert_allclose(logits_of(Path("out")), logits_of(STORED / kind), atol=1e-4)
    stored, now = metrics_of(STORED / kind), metrics_of(Path("out"))
    for key in ("test/micro_f1", "test/calibration_error"):
        assert now[key] == pytest.approx(stored[key], abs=1e-4)


def test_a_stored_run_resumes(kind):
    write_inputs(kind)
    shutil.copytree(STORED / kind, "run")
    run("fit", "--ckpt_path", "run/last.ckpt")
    np.testing.assert_allclose(logits_of(Path("run")), logits_of(STORED / kind), atol=1e-4)
    run("fit", "--ckpt_path", "run/last.ckpt", "--trainer.max_epochs", 3)
    assert json.loads(Path("run/run.json").read_text())["epochs"] == 3
