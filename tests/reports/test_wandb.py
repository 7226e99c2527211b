"""W&B, always offline: each test reads the run's file back."""

import json

import pytest
import wandb
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from PIL import Image

from slp_lightning.runs.config import layer, read_yaml, shipped_configs
from slp_lightning.runs.evaluate import evaluate_checkpoint
from slp_lightning.runs.fit import fit
from tests.reports.support import fit_into
from tests.reports.wandb_file import read_run, read_runs

WANDB = "configs/wandb.yaml"
NO_REPORT = {"report": {"enabled": False}}


@pytest.fixture(scope="module", autouse=True)
def private_wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


@pytest.fixture(scope="module")
def logged(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logged") / "first"
    return folder, fit_into(folder, recipe, WANDB), read_run(folder)


def test_the_run_holds_the_metrics_of_the_fit(logged):
    folder, result, run = logged
    metrics = json.loads((folder / "metrics.json").read_text())
    assert (run.project, run.name, run.exit_code) == ("slp_lightning", "first", 0)
    for key in ("train/loss", "val/map", "val/tail/macro_f1", "slp/eta", "slp/head/bound", "slp/tail/shift"):
        assert len(run.values(key)) == 3, key
    curves = {key for row in run.history for key, value in row.items() if isinstance(value, int | float)}
    curves = {key for key in curves if "/" in key} - {"trainer/global_step"}
    assert len(curves) < 20 and all(len(run.values(key)) == 3 for key in curves)
    epochs = run.table("tables/epochs")
    assert [epoch["val/map"] for epoch in epochs] == pytest.approx(run.values("val/map"))
    assert run.summary["best/val/head/jaccard"] == max(epoch["val/head/jaccard"] for epoch in epochs)
    assert {key: run.summary.get(key) for key in metrics} == metrics == result.metrics
    assert run.summary["best/val/map"] == max(run.values("val/map"))
    assert run.summary["best/val/loss"] == min(run.values("val/loss"))
    assert run.summary["test/low/macro_f1"] < run.summary["test/macro_f1"] < run.summary["test/high/macro_f1"]
    assert run.summary["test/covered_labels"] == 4 and "Expect a micro-F1" in run.summary["estimate"]


def test_the_run_holds_the_tables_and_figures(logged):
    _, result, run = logged
    labels = run.table("test/labels")
    assert sorted(row["label"] for row in labels) == list("abcd")
    assert sum(row["f1"] for row in labels) / 4 == pytest.approx(result.metrics["test/macro_f1"])
    assert len(run.table("tables/slp_cof")) == 16
    for key in ("slp/cof", "slp/bounds", "data/cooccurrence", "test/calibration"):
        with Image.open(run.file(key)) as picture:
            assert picture.width > 500
    assert "What SLP did" in run.file("report/page").read_text(encoding="utf-8")


def test_rows_and_the_model_are_uploaded_only_when_asked_for(logged, tmp_path):
    def mentions_a_row(run):
        return any(b"private-" in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())

    folder, _, unasked = logged
    assert "private-test" in (folder / "report.html").read_text(encoding="utf-8")
    assert not mentions_a_row(unasked)
    assert not unasked.values("test/mistakes")
    assert "model" not in {artifact.type for artifact in unasked.artifacts}

    options = ["--run_dir", "asked", "--report.upload_rows", "true"]
    evaluate_checkpoint("test", folder / "best.ckpt", [WANDB], options)
    asked = read_run(tmp_path / "asked")
    assert mentions_a_row(asked)
    assert all(row["id"].startswith("private-test") for row in asked.table("test/mistakes"))


def test_two_fits_and_a_test_from_one_folder_keep_their_own_configs(logged, recipe, tmp_path):
    folder, _, first = logged
    fit_into("second", recipe, WANDB, NO_REPORT, {"trainer.max_epochs": 1, "trainer.logger.log_model": True})
    evaluate_checkpoint(
        "test",
        folder / "best.ckpt",
        [WANDB, NO_REPORT],
        ["--run_dir", "third", "--trainer.logger.group", "checks"],
    )
    second, third = read_run(tmp_path / "second"), read_run(tmp_path / "third")
    assert [run.config["trainer"]["max_epochs"] for run in (first, second, third)] == [3, 1, None]
    assert third.config["ckpt_path"] == str(folder / "best.ckpt")
    assert (second.group, third.group) == ("", "checks")
    assert len({first.id, second.id, third.id}) == 3
    assert third.summary["test/map"] == first.summary["test/map"]
    (model,) = (artifact for artifact in second.artifacts if artifact.type == "model")
    assert [entry.path for entry in model.manifest.contents] == ["best.ckpt"]


def test_a_resumed_run_keeps_its_id_and_its_best_values(recipe, tmp_path):
    fit_into("run", recipe, WANDB, NO_REPORT, {"trainer.max_epochs": 2, "report.upload_model": True})
    # W&B names a folder by the second, so two starts that are this quick could share one.
    (started,) = (tmp_path / "run" / "wandb").glob("offline-run-*")
    started.rename(started.with_name("offline-run-0"))
    fit([{"trainer.max_epochs": 3}], ckpt_path=tmp_path / "run" / "last.ckpt")
    before, after = read_runs(tmp_path / "run")
    assert before.id == after.id
    assert "model" in {artifact.type for artifact in before.artifacts}
    assert (before.resumes, after.resumes) in [(False, True), (None, None)]
    assert (set(before.values("epoch")), set(after.values("epoch"))) == ({0, 1}, {2})
    assert after.summary["best/val/loss"] == min(before.values("val/loss") + after.values("val/loss"))


@pytest.fixture
def no_server(monkeypatch):
    """W&B is told to go online, but any start other than an offline one fails before it can connect."""
    modes, init = [], wandb.init

    def offline_only(**arguments):
        modes.append(arguments.get("mode"))
        if arguments.get("mode") != "offline":
            raise ConnectionError("no server")
        return init(**arguments)

    monkeypatch.setattr(wandb, "init", offline_only)
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("W&B prompted"))
    return modes


ONLINE = {"trainer": {"max_epochs": 1, "logger": {"dict_kwargs": {"mode": "online"}}}}


def test_no_key_means_offline_with_no_prompt_and_no_chatter(recipe, no_server, tmp_path, caplog, capfd):
    fit_into("run", recipe, WANDB, NO_REPORT, ONLINE)
    assert no_server == ["offline"]
    assert "no API key" in caplog.text
    assert read_run(tmp_path / "run").summary["test/map"]
    assert "wandb:" not in "".join(capfd.readouterr())


def test_a_server_out_of_reach_means_offline(recipe, no_server, tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.sdk.lib.wbauth.read_netrc_auth", lambda host: "a key")
    fit_into("run", recipe, WANDB, NO_REPORT, ONLINE)
    assert no_server == ["online", "offline"]
    assert read_run(tmp_path / "run").summary["test/map"]


@pytest.mark.parametrize(
    ("owner", "step"), [(wandb, "init"), (WandbLogger, "log_metrics"), (CSVLogger, "save")]
)
def test_a_failing_logger_costs_nothing(owner, step, recipe, logged, tmp_path, monkeypatch, caplog):
    def fail(*args, **kwargs):
        raise RuntimeError("out of order")

    monkeypatch.setattr(owner, step, fail)
    monkeypatch.setattr("slp_lightning.reports.wandb.log_report", lambda *_: None)
    # Drawing the page takes most of a run's time.
    monkeypatch.setattr("slp_lightning.runs.evaluate.render", lambda report: "")
    result = fit_into("run", recipe, WANDB)
    assert result.metrics == logged[1].metrics
    assert all((tmp_path / "run" / name).is_file() for name in ("best.ckpt", "metrics.json", "report.html"))
    assert sum("out of order" in message for message in caplog.messages) == 1


def test_the_sweep_sets_slp_and_chooses_on_validation_rows():
    sweep = read_yaml(shipped_configs() / "sweeps" / "slp.yaml")
    assert sweep["metric"]["name"].startswith("val/")
    files = [word for word in sweep["command"] if word.endswith(".yaml")]
    last = {key.removeprefix("preset."): grid["values"][-1] for key, grid in sweep["parameters"].items()}
    slp = layer(files, last)["model"]["loss"]["perturbation"]
    assert (slp["delta_eps"], slp["v"]) == (6, 5)
