"""Every shipped config goes through a whole run, on tiny generated data."""

import numpy as np
import pytest

from slp_lightning import Predictor
from slp_lightning.runs.layers import layer, shipped_configs
from tests.datasets.tiny_copies import write_tiny_copies
from tests.runs.support import (
    QUIET,
    logits_of,
    metrics_of,
    run,
    write_config,
    write_recipe,
    write_transformer,
)

METHODS = sorted(path.stem for path in (shipped_configs() / "methods").glob("*.yaml"))
BENCHMARKS = sorted(path.stem for path in (shipped_configs() / "benchmarks").glob("[!_]*.yaml"))
NEED_FIXED_FEATURES = ("lift", "llsf")
FROZEN_IMAGE_ENCODER = {
    "class_path": "TimmEncoder",
    "name": "test_resnet",
    "pretrained": False,
    "size": 32,
    "frozen": True,
}


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    kinds = ("text", "image", "table")
    return {kind: write_recipe(tmp_path_factory.mktemp(kind), kind, trainer__max_epochs=1) for kind in kinds}


@pytest.fixture(scope="module")
def tiny_copies(tmp_path_factory):
    return write_tiny_copies(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("kind", ["text", "image", pytest.param("table", marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_on_every_task(recipes, tmp_path, kind, method):
    extra = {"data.test": None}
    if method in NEED_FIXED_FEATURES and kind != "table":
        extra["model.encoder"] = FROZEN_IMAGE_ENCODER if kind == "image" else {"frozen": True}
    configs = [recipes[kind], f"configs/methods/{method}.yaml", write_config(tmp_path / "extra.yaml", extra)]
    run("fit", *(f"--config={config}" for config in configs), "--run_dir", "run", "--trainer.max_epochs", 1)
    logits = logits_of(tmp_path / "run", "val")
    assert np.isfinite(logits).all() and logits.std() > 0
    if kind == "table":
        run("validate", "--ckpt_path", "run/best.ckpt", "--run_dir", "again")
        np.testing.assert_array_equal(logits_of(tmp_path / "again", "val"), logits)


@pytest.mark.parametrize(
    "benchmark",
    [pytest.param(name, marks=[pytest.mark.slow] * name.startswith(("voc", "coco"))) for name in BENCHMARKS],
)
def test_every_benchmark_runs_on_a_tiny_copy(tiny_copies, tmp_path, capsys, benchmark):
    config = f"configs/benchmarks/{benchmark}.yaml"
    small = {**QUIET, "data": {"root": str(tiny_copies), "allow_partial": True, "download": False}}
    task = layer([config])["model"]["class_path"]
    if task == "TextTask":
        small["model.encoder.name"] = str(write_transformer(tmp_path / "bert"))
    elif task == "ImageTask":
        small["model.encoder"] = {"weights": None, "size": 32}
    run(
        "fit",
        "-c",
        config,
        "-c",
        write_config(tmp_path / "small.yaml", small),
        "--trainer.max_epochs",
        1,
        "--run_dir",
        "run",
    )
    assert "Partial copy" in capsys.readouterr().out
    assert 0 < metrics_of(tmp_path / "run")["test/map"] <= 1


@pytest.mark.parametrize("kind", ["text", "image", "table"])
def test_the_own_data_recipes_need_only_a_file(recipes, tmp_path, kind):
    data = recipes[kind].parent
    encoder = {
        "text": {"name": str(data / "bert")},
        "image": {"class_path": "TimmEncoder", "name": "test_resnet", "pretrained": False, "size": 32},
        "table": {},
    }[kind]
    small = write_config(
        tmp_path / "small.yaml", {**QUIET, "model.encoder": encoder, "trainer.max_epochs": 1}
    )
    run(
        "fit",
        "-c",
        f"configs/{kind}.yaml",
        "-c",
        small,
        "--data.train",
        data / "train.csv",
        "--run_dir",
        "run",
    )
    run("predict", "--ckpt_path", "run/best.ckpt", "--data.predict", data / "test.csv")
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 20


def test_the_demo_learns(tmp_path, capsys):
    run(
        "fit",
        "--config",
        "configs/demo.yaml",
        "--trainer.max_epochs",
        4,
        "--data.held_out_rows",
        300,
        "--run_dir",
        "run",
    )
    assert metrics_of(tmp_path / "run")["test/head/map"] > 0.8
    assert len(Predictor.load("run/best.ckpt").label_names) == 10
    shown = capsys.readouterr().out
    assert "tail" in shown and "run/best.ckpt" in shown
    assert "slp/eta" in (tmp_path / "run/logs/version_0/metrics.csv").read_text()


@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
@pytest.mark.parametrize("kind", ["text", "image"])
def test_the_reported_scores_are_float32_whatever_the_training_precision(recipes, tmp_path, kind, precision):
    run("fit", "-c", recipes[kind], "--trainer.precision", precision, "--run_dir", "run")
    run("test", "--ckpt_path", "run/best.ckpt", "--run_dir", "again")
    np.testing.assert_array_equal(logits_of(tmp_path / "again"), logits_of(tmp_path / "run"))
