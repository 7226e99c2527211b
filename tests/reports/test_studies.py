"""Each study, on a few generated rows."""

import csv

import numpy as np
import pytest
import yaml
from scipy import sparse
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression

from slp_lightning.cli import main
from slp_lightning.data.formats import Rows
from slp_lightning.data.formats.rows import row_numbers
from slp_lightning.experiments.studies import toy
from slp_lightning.experiments.studies.characteristics import (
    cell_variances,
    label_variances,
    strongest_cooccurrence,
)
from slp_lightning.losses import MultiLabelLoss


@pytest.fixture(scope="module")
def root(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("studies")
    (folder / "rows.yaml").write_text(yaml.safe_dump(recipe))
    return folder


def study(root, name, *options):
    """Run a study, and return a reader of its CSV files."""
    figure = "correlation" if name == "characteristics" else name
    common = ["--config", str(root / "rows.yaml"), "--run_dir", str(root), "--trainer.max_epochs", "1"]
    assert main(["study", name, *common, *options]) == 0
    assert (root / name / f"{figure}.png").read_bytes()[1:4] == b"PNG"
    return written(root / name)


def written(folder):
    return lambda stem: list(csv.DictReader((folder / f"{stem}.csv").read_text("utf-8").splitlines()))


def run_folder(root, method):
    (folder,) = root.glob(f"runs/rows/{method}/*")
    return folder


def test_cell_variances_and_cooccurrence_match_their_definitions():
    rng = np.random.default_rng(0)
    targets, logits = rng.random((40, 4)) < [0.6, 0.4, 0.3, 0.03], rng.normal(size=(40, 4))
    unknown = (rng.random(targets.shape) < 0.1) & ~targets
    rows = Rows("text", [""] * 40, row_numbers(40), list("abcd"), *map(sparse.csr_array, (targets, unknown)))
    expected = np.full((4, 4), np.nan)
    for task, other in np.ndindex(4, 4):
        cell = targets[:, other] & (task == other or ~targets[:, task] & ~unknown[:, task])
        if cell.sum() > 1:
            expected[task, other] = logits[cell, task].var()
    np.testing.assert_allclose(cell_variances(logits, rows, np.array([2, 0])), expected[[2, 0]])
    found = label_variances(logits, rows)
    np.testing.assert_allclose(found["positive_variance"], expected.diagonal())
    assert found["negative_variance"][0] == pytest.approx(np.nanmean(expected[0, 1:]))
    shares = [targets[targets[:, other], 0].mean() for other in (1, 2, 3)]
    assert strongest_cooccurrence(rows)[0] == pytest.approx(max(shares))


def test_the_toy_model_with_bce_is_logistic_regression():
    points, targets = toy.Case(variances=(1, 5, 1), shared=(100, 20)).draw(np.random.default_rng(0))
    assert targets.sum(0).tolist() == [1100, 1020, 1120]
    weights, bias = toy.fit_linear(points, targets, MultiLabelLoss())
    expected = LogisticRegression(C=1e9).fit(points, targets[:, 2])
    assert [*weights, bias] == pytest.approx([*expected.coef_[0], *expected.intercept_], abs=0.02)


@pytest.mark.slow
def test_toy(tmp_path, monkeypatch):
    monkeypatch.setattr(toy, "_STEPS", 60)
    monkeypatch.setattr(toy, "_GRID", toy._GRID[::4])
    assert main(["study", "toy"]) == 0
    rows = written(tmp_path / "runs/studies/toy")("toy")
    assert [row["method"] for row in rows] == ["BCE", "NTR", "LC", "LPL", "SLP"] * 5
    assert all(float(row["auc"]) > 0.9 for row in rows)
    # Under BCE the boundary runs closer to the rare subclass 2 than to subclass 1.
    assert float(rows[0]["margin_2"]) < float(rows[0]["margin_1"]) < 4


@pytest.mark.slow
def test_characteristics(root):
    read = study(root, "characteristics")
    labels = read("labels")
    assert [float(row["proportion"]) for row in labels] == pytest.approx(
        [120 / int(row["train_rows"]) - 1 for row in labels], rel=1e-4
    )
    expected = spearmanr(*([float(row[key]) for row in labels] for key in ("proportion", "test_f1")))
    found = {(row["characteristic"], row["labels"]): row["spearman"] for row in read("correlation")}
    assert float(found["proportion", "all"]) == pytest.approx(expected.statistic, abs=1e-5)


@pytest.mark.slow
def test_the_studies_of_a_pair_share_their_two_models(root):
    differing = study(root, "predictions")("predictions")
    folders = [run_folder(root, method) for method in ("erm", "r_bce_focal_slp_v")]
    stamps = [(folder / "best.ckpt").stat().st_mtime_ns for folder in folders]
    stored = [np.load(folder / "test_scores.npz") for folder in folders]
    before, after = (((one["logits"] > one["thresholds"]) != one["targets"]).sum() for one in stored)
    assert differing
    assert sum(int(row["mistakes_saved"]) for row in differing) == before - after

    assert len(study(root, "tsne")("tsne")) == 2 * stored[0]["targets"].any(axis=1).sum()
    variances = study(root, "variance")("variance")
    assert len({row["positive_variance"] for row in variances}) == 8
    assert stamps == [(folder / "best.ckpt").stat().st_mtime_ns for folder in folders]


@pytest.mark.slow
def test_the_gains_add_up_to_the_ablations_difference(root):
    gains = study(root, "gains", "--seeds", "1")("gains")
    results = study(root, "ablation", "--seeds", "1")("results")
    maps = {row["method"]: float(row["mean"]) for row in results if row["metric"] == "map"}
    assert len(maps) == 8
    own = [float(row["gain"]) for row in gains if row["method"] == "Only variance"]
    assert np.mean(own) == pytest.approx(maps["Only variance"] - maps["No SLP"], abs=1e-5)


@pytest.mark.slow
def test_a_sweep_trains_each_value(root):
    key, values = "v", [0, 1, 2, 3, 4, 5]
    runs = study(root, f"sweep_{key}", "--seeds", "1")("runs")[1:]
    configs = [yaml.safe_load((root / run["folder"] / "config.yaml").read_text()) for run in runs]
    assert [
        c["model"]["init_args"]["loss"]["init_args"]["perturbation"]["init_args"][key] for c in configs
    ] == values


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["tsen"], "Did you mean 'tsne'"),
        (["tsne", "--config", "missing.yaml"], "There is no config file missing.yaml"),
        (["ablation", "--seeds", "0"], "at least 1"),
        (["tsne", "--seeds", "2"], "drop --seeds"),
        (["variance", "--method", "configs/methods/erm.yaml"], "Give two methods"),
    ],
)
def test_mistakes_are_explained(args, message, capsys):
    assert main(["study", *args]) == 2
    assert message in capsys.readouterr().err
