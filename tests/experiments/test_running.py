import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from slp_lightning.cli import main
from slp_lightning.data.files import FileDataModule
from slp_lightning.evaluation.titles import TITLES
from slp_lightning.experiments import runner
from slp_lightning.experiments.label_frequency import LabelFrequency
from slp_lightning.experiments.plan import make_plan
from slp_lightning.experiments.spec import read_experiment
from slp_lightning.tasks import MultiLabelTask
from tests.experiments.folders import markdown_of, read_csv, write_experiment
from tests.reports.wandb_file import read_run


def write_rows(path, seed=0):
    features = np.random.default_rng(seed).normal(size=(80, 3))
    lines = [
        ",".join(
            [*map(str, row), "|".join(name for name, x in zip("abc", row, strict=True) if x > 0) or "[]"]
        )
        for row in features
    ]
    path.write_text("\n".join(["x,y,z,labels", *lines]))


class Bench:
    """A tiny experiment, and a note of what each `compare` trained and read."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.out, self.trained, self.reads = folder, folder / "out", [], 0
        write_rows(folder / "rows.csv")
        self.describe()
        fit, read_splits = runner.fit, FileDataModule.read_splits

        def noting_fit(layers, options, **more):
            self.trained.append("/".join(Path(options[1]).relative_to(self.out).parts[2:-1]))
            return fit(layers, options, **more)

        def counting_read(data):
            self.reads += 1
            return read_splits(data)

        monkeypatch.setattr(runner, "fit", noting_fit)
        monkeypatch.setattr(FileDataModule, "read_splits", counting_read)

    def describe(self, **content):
        settings = {
            "data.train": str(self.folder / "rows.csv"),
            "data.val_fraction": 0.25,
            "model.head": {"class_path": "LinearHead"},
            "model.optimizer.lr": 0.3,
            "trainer.max_epochs": 2,
        }
        datasets = {"rows": {"config": "configs/table.yaml", "set": settings}, **content.pop("datasets", {})}
        # Each metric gets two charts, which take longer than the training.
        self.path = write_experiment(self.folder, datasets=datasets, **{"metrics": ["map"], **content})

    def compare(self, *options):
        self.trained, self.reads = [], 0
        return main(["compare", "--config", str(self.path), "--run_dir", str(self.out), *options])

    def runs(self):
        return read_csv(self.out / "runs.csv")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def test_a_grid_runs_its_trials_and_then_the_chosen_point(bench, capsys):
    grid = {"config": "erm", "grid": {"model.optimizer.lr": [1e-9, 1.0]}}
    twin = {"config": "erm", "set": {"model.optimizer.lr": 1.0}, "seeds": 1}
    bench.describe(methods={"tuned": grid, "twin": twin}, seeds=2)
    assert bench.compare() == 0
    assert bench.trained == ["tuned/lr=1e-09", "tuned/lr=1.0", "tuned/lr=1.0", "twin"]
    assert bench.reads == 1
    assert "tuned and twin give identical scores" in capsys.readouterr().out
    assert not list(bench.out.rglob("*.ckpt"))

    ids = {tuple(np.load(path)["ids"]) for path in bench.out.rglob("test_scores.npz")}
    assert len(ids) == 1
    differences = read_csv(bench.out / "differences.csv")
    assert {(row["difference"], row["verdict"]) for row in differences} == {("0", "tie")}


def test_one_row_takes_one_command_and_shows_nothing_else(bench, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    name = "R-BCE-Focal+SLP(V)"
    bench.describe(methods={"BCE": "erm", name: "r_bce_focal_slp_v", "other": "focal"}, seeds=5, metrics=None)
    assert bench.compare("--methods", name, "--seeds", "2") == 0
    shown, table = capsys.readouterr().out, markdown_of(bench.out)
    maps = [100 * float(run["test/map"]) for run in bench.runs()]
    assert len(maps) == 2
    for text in (shown, table):
        assert name in text and f"{np.mean(maps):.2f} ± {np.std(maps, ddof=1):.2f}" in text
        assert text.index("micro-F1") < text.index("macro-F1")
        assert not re.search(r"n/a|other|not finished|(?<!-)BCE", text)
    assert all(len(line) <= 50 for line in shown.splitlines() if re.search(r"\d ± \d", line))

    assert bench.compare("--methods", "BCE", "--seeds", "1") == 0
    assert name not in capsys.readouterr().out and f"| {name} | 1 |" in markdown_of(bench.out)


def test_auto_scores_as_fit_does_as_a_method_and_as_a_recipe(bench):
    rows = {"data.train": str(bench.folder / "rows.csv"), "data.val_fraction": 0.25}
    options = [f"--{key}={value}" for key, value in rows.items()]
    assert main(["fit", "--run_dir", "fit", "--report.enabled=false", *options]) == 0
    expected = json.loads(Path("fit/metrics.json").read_text())["test/map"]
    bench.describe(
        datasets={"chosen": {"config": "configs/auto.yaml", "set": rows}},
        methods={"auto": "configs/auto.yaml", "plain": {}},
    )
    assert bench.compare("--datasets", "rows", "--methods", "auto") == 0
    assert bench.compare("--datasets", "chosen", "--methods", "plain") == 0
    assert [float(run["test/map"]) for run in bench.runs()] == [expected] * 2


def test_on_equal_terms_the_winners_model_is_kept(bench, capsys):
    slow = {"config": "rs", "set": {"model.schedule.warmup_steps": 10**6}}
    bench.describe(
        methods={"slow": slow, "shift": "context_shift"},
        grid={"model.optimizer.lr": [1e-9, 1.0]},
        set={"data.epoch_like": "Shuffled", "data.batch_size": 16},
        metrics=["map", "out_of_context_auc", "companion_error", "with_unseen/ndcg_at_3"],
    )
    assert bench.compare("--keep_winner") == 0
    runs = bench.runs()
    assert {run["steps"] for run in runs} == {"8"}
    assert {f"test/{key}" for key in TITLES} <= runs[0].keys()
    table = markdown_of(bench.out)
    assert table.count(" | 2 | 8 |\n") == 2
    assert "ended inside the warm-up: slow." in table
    assert "Best on validation rows in mAP: shift." in table

    (model,) = bench.out.rglob("*.ckpt")
    assert f"(rows, shift): {model}" in capsys.readouterr().out
    assert json.loads(model.with_name("metrics.json").read_text())["test/map"] == float(runs[-1]["test/map"])
    bench.compare("--keep_winner")
    assert bench.trained == []


def test_a_restart_trains_only_what_has_changed(bench, capsys):
    bench.compare()
    bench.compare()
    assert bench.trained == []
    bench.compare("--model.optimizer.lr", "1e-2")
    assert bench.trained == ["erm"]
    bench.compare()
    assert bench.trained == [], "the earlier setting's run was kept"

    write_rows(bench.folder / "rows.csv", seed=1)
    bench.compare()
    assert bench.trained == ["erm"]
    assert "The data has changed" in capsys.readouterr().err

    bench.compare("--keep_models")
    assert [path.name for path in bench.out.rglob("*.ckpt")] == ["best.ckpt"]

    (bench.folder / "rows.csv").unlink()
    moved = shutil.move(bench.out, bench.folder / "moved")
    assert main(["compare", "-c", str(bench.path), "--run_dir", str(moved), "--tables_only"]) == 0
    assert [run["status"] for run in read_csv(moved / "runs.csv")] == ["reported"]


def test_failures_show_in_the_table_and_the_status_and_spare_the_rest(bench):
    lost = {"config": "configs/table.yaml", "set": {"data.train": str(bench.folder / "lost.csv")}}
    bench.describe(
        datasets={"lost": lost}, methods={"broken": {"set": {"selection.monitor": "val/x"}}, "erm": None}
    )
    with pytest.raises(SystemExit, match=r"3 run\(s\) failed"):
        bench.compare()
    assert [run["status"] for run in bench.runs()] == ["failed", "reported", "failed", "failed"]
    table = markdown_of(bench.out)
    assert "| broken | 0, 1 failed | |" in table
    assert "lost.csv" in table

    with pytest.raises(SystemExit):
        bench.compare("--datasets", "rows")
    assert bench.trained == ["broken"]


def test_an_interrupted_run_goes_on_from_its_last_epoch(bench, monkeypatch):
    epochs, start_epoch = [], MultiLabelTask.on_train_epoch_start

    def interrupt_once(task):
        epochs.append(task.current_epoch)
        if epochs == [0, 1]:
            raise SystemExit
        start_epoch(task)

    monkeypatch.setattr(MultiLabelTask, "on_train_epoch_start", interrupt_once)
    with pytest.raises(SystemExit):
        bench.compare()
    assert bench.compare() == 0
    assert epochs == [0, 1, 1]


def test_a_run_that_another_process_holds_is_left_to_it(bench, capsys):
    bench.describe(methods=["erm", "focal"])
    held = make_plan(read_experiment(bench.path), bench.out).entries[0].candidates[0][0]
    with runner._lock_of(held):
        assert bench.compare() == 0
    assert bench.trained == ["focal"]
    assert "1 run(s) are not finished" in capsys.readouterr().out


def test_folds_test_on_different_rows(bench):
    frequency = {"set": {"model.head.class_path": f"{LabelFrequency.__module__}.LabelFrequency"}}
    bench.describe(folds=2, methods={"frequency": frequency})
    bench.compare()
    first, second = (set(np.load(path)["ids"]) for path in bench.out.rglob("test_scores.npz"))
    assert (len(first), len(second), first & second) == (36, 36, set())
    assert [run["test/macro_auc"] for run in bench.runs()] == ["0.5", "0.5"]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (
            {"grid": {"data.batch_size": [8, 16]}},
            ["--data.val_fraction=0"],
            "no validation rows to choose on",
        ),
        ({"set": {"model.head.dropot": 0.1}}, [], "last on rows: --model.head.dropot"),
        ({"set": {"model.head.dropout": 7.0}}, ["--dry_run"], "last on rows:"),
        ({"set": {"trainer.precision": 64}}, ["--dry_run"], "bf16-mixed"),
        ({"grid": {"data.batch_size": [8, 16]}}, ["--selection.monitor=val/loss"], "cannot be val/loss"),
        ({}, ["--methods", "lst"], "Did you mean 'last'"),
        ({}, ["--keep_winner", "--data.val_fraction=0"], "--keep_winner chooses on validation rows"),
        ({}, ["--tables_only"], "holds no runs"),
        ({}, ["--keep_model"], "Did you mean '--keep_models'"),
    ],
)
def test_mistakes_are_refused_before_anything_trains(bench, capsys, method, options, message):
    bench.describe(methods={"erm": None, "last": method})
    assert bench.compare(*options) == 2
    assert message in capsys.readouterr().err
    assert bench.trained == []


@pytest.mark.slow
def test_wandb_gets_runs_grouped_by_method_and_the_table(bench):
    bench.describe(methods={"Plain": "erm"})
    assert bench.compare("--config", "configs/wandb.yaml") == 0
    run = read_run(bench.out / bench.runs()[0]["folder"])
    assert (run.group, run.job_type, run.name) == ("Plain", "rows", "rows, Plain, seed 0")
    rows = read_run(bench.out / "summary").table("results")
    assert [row["mean"] for row in rows if row["metric"] == "map"] == [float(bench.runs()[0]["test/map"])]


def test_label_frequency_counts_only_known_targets():
    head = LabelFrequency()
    head.build(2, 2)
    targets = np.array([[1, 0], [1, 0], [0, 0]], dtype=bool)
    head.fit(np.zeros((3, 2)), targets, mask=np.array([[1, 1], [1, 0], [1, 1]], dtype=bool))
    assert head(torch.zeros(1, 2)).exp().tolist() == [pytest.approx([2.5 / 1.5, 0.5 / 2.5])]
