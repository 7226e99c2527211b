"""No command destroys a file, and none is quiet about what it drops."""

import shutil
from pathlib import Path

import pytest
import torch

from slp_lightning import Predictor
from slp_lightning.cli import _COMMANDS
from tests.runs.support import (
    QUIET,
    read_csv,
    refusal,
    run,
    write_config,
    write_csv,
    write_recipe,
    write_table,
    write_texts,
)

# Each would write over the file that is named last. The model in run/ was trained on train.csv.
OVERWRITES = [
    "fit -c recipe.yaml --data.train labels.csv --run_dir . labels.csv",
    "fit -c recipe.yaml --run_dir mine mine/report.html",
    "fit -c recipe.yaml --run_dir records records/run.json",
    "fit --ckpt_path stopped/last.ckpt stopped/labels.csv",
    "validate --ckpt_path run/best.ckpt --data.val labels.csv --run_dir . labels.csv",
    "test --ckpt_path run/best.ckpt --data.test labels.csv --run_dir . labels.csv",
    "test --ckpt_path run/best.ckpt --run_dir mine mine/report.html",
    "predict --ckpt_path run/best.ckpt --data.predict labels.csv --output labels.csv labels.csv",
    "predict --ckpt_path run/best.ckpt --data.predict labels.csv --output train.csv train.csv",
    "predict --ckpt_path run/best.ckpt --data.predict labels.csv --output mine/../val.csv val.csv",
    "predict --ckpt_path run/best.ckpt --data.predict test.csv --output run/labels.csv run/labels.csv",
    "thresholds --ckpt_path run/best.ckpt --thresholds Global --output run/best.ckpt run/best.ckpt",
    "thresholds --ckpt_path run/best.ckpt --thresholds Global --output run/last.ckpt run/last.ckpt",
    "diff run run --data.test labels.csv --output labels.csv labels.csv",
    "diff run run --data.test test.csv --output run/labels.csv run/labels.csv",
    "audit --run_dir run --output train.csv train.csv",
    "audit --run_dir run --output run/labels.csv run/labels.csv",
    "audit --run_dir run --data.predict labels.csv --output labels.csv labels.csv",
    "audit --run_dir run --data.predict labels.csv --output train.csv train.csv",
    "export --ckpt_path run/best.ckpt --output mine mine/model.json",
    "longtail labels.csv --output labels.csv labels.csv",
    "longtail labels.csv --label_aliases aliases.csv --output aliases.csv aliases.csv",
    "longtail labels.csv --output run/labels.csv run/labels.csv",
    "compare -c experiment.yaml --run_dir mine mine/results.md",
    "compare -c experiment.yaml --data.train compared/results.csv --run_dir compared compared/results.csv",
    "study characteristics -c recipe.yaml --data.train characteristics/labels.csv --run_dir . "
    "characteristics/labels.csv",
]
WRITES_NOTHING = {"inspect", "serve"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    run("fit", "-c", write_recipe(home, "table", trainer__max_epochs=1), "--run_dir", home / "run")
    shutil.copytree(
        home / "run", home / "stopped", ignore=shutil.ignore_patterns("metrics.json", "best.ckpt")
    )
    (home / "compared/runs/.locks").mkdir(parents=True)
    for name in (
        "labels.csv",
        "run/labels.csv",
        "stopped/labels.csv",
        "characteristics/labels.csv",
        "compared/results.csv",
    ):
        (home / name).parent.mkdir(exist_ok=True)
        write_table(home / name, seed=4)
    for name in ("mine/report.html", "mine/model.json", "mine/results.md", "records/run.json"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text("{}")
    write_csv(home / "aliases.csv", ["from", "to"], [["refund", "billing"]])
    write_config(
        home / "experiment.yaml", {"datasets": {"rows": "recipe.yaml"}, "methods": {"BCE": "erm"}, "seeds": 1}
    )
    return home


@pytest.mark.parametrize("case", OVERWRITES)
def test_no_command_writes_over_an_input_or_another_runs_file(home, case, capsys, monkeypatch):
    monkeypatch.chdir(home)
    *command, target = case.split()
    before = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    message = refusal(capsys, *command)
    assert "overwrite" in message and Path(target).name in message
    assert {path: path.read_bytes() for path in before} == before


def test_every_command_is_among_those_cases():
    assert {case.split()[0] for case in OVERWRITES} == _COMMANDS.keys() - WRITES_NOTHING


def test_predict_may_replace_its_own_output(trained):
    folder = shutil.copytree(trained("table"), "copy")
    for count in (3, 5):
        file = write_table(Path("new.csv"), count)
        run(
            "predict",
            "--ckpt_path",
            "copy/best.ckpt",
            "--data.predict",
            file,
            "--output",
            f"{folder}/tags.csv",
        )
        assert len(read_csv("copy/tags.csv")) == count


def test_a_run_killed_before_its_first_checkpoint_starts_again(trained, tmp_path):
    left = shutil.ignore_patterns("best.ckpt", "last.ckpt", "metrics.json", "*.npz")
    shutil.copytree(trained("table"), "killed", ignore=left)
    run("fit", "-c", "killed/config.yaml", "--run_dir", "killed")
    assert (tmp_path / "killed/metrics.json").read_text() == (trained("table") / "metrics.json").read_text()


def test_losing_most_labels_of_the_starting_model_draws_a_warning(trained, tmp_path, caplog):
    rows = [[1, 2, 3, 4, "red", "billing"], [2, 1, 4, 3, "green", ""], [5, 2, 3, 1, "red", "billing"]]
    few = write_csv("few.csv", ["a", "b", "c", "d", "colour", "tags"], rows)
    recipe = write_recipe(tmp_path, "table", data__train=few, data__val=None, data__test=None)
    run("fit", "-c", recipe, "--model.init_from", trained("table") / "best.ckpt")
    (warning,) = [record for record in caplog.records if "3 of its 4 labels" in record.message]
    assert warning.levelname == "WARNING" and str(trained("table").parent / "train.csv") in warning.message


def test_a_text_that_says_nothing_gets_no_label_and_is_counted(capsys, caplog):
    # At this threshold, the priors alone give every label.
    settings = {"thresholds": {"class_path": "Fixed", "probability": 0.001}, "threshold_folds": 0, **QUIET}
    config = write_config(Path("own.yaml"), {**settings, "data.train": str(write_texts(Path("train.csv")))})
    run("fit", "-c", "configs/text_fast.yaml", "-c", config, "--run_dir", "run")
    # A word that is only spelt like a known one counts, and so does a label's name.
    texts = ["my invoice", "", "  ", "zzqj 谢谢", "?!", "invoices", "refund"]
    expected = [True, False, False, False, False, True, True]
    assert [bool(record.labels) for record in Predictor.load("run/best.ckpt").predict(texts)] == expected
    assert "4 text(s)" in caplog.text

    file = write_csv("new.csv", ["id", "text"], enumerate(texts))
    run("predict", "--ckpt_path", "run/best.ckpt", "--data.predict", file, "--data.batch_size", 2)
    assert [bool(row["labels"]) for row in read_csv("predictions.csv")] == expected
    assert "4 text(s)" in capsys.readouterr().out


def test_a_transformer_gives_no_label_to_an_empty_text(trained):
    predictor = Predictor.load(trained("text") / "best.ckpt")
    predictor.model.thresholds[:] = -100
    assert [len(record.labels) for record in predictor.predict(["my invoice", " "])] == [4, 0]


def test_scores_that_are_not_finite_draw_a_warning(trained, caplog):
    checkpoint = torch.load(trained("table") / "best.ckpt")
    checkpoint["state_dict"]["head.output.bias"][0] = torch.nan
    torch.save(checkpoint, "broken.ckpt")
    run("predict", "--ckpt_path", "broken.ckpt", "--data.predict", write_table(Path("new.csv"), 7))
    Predictor.load("broken.ckpt").predict([[1, 2, 3, 4, "red"]])
    warnings = [message for message in caplog.messages if "NaN" in message]
    assert [message.split()[0] for message in warnings] == ["7", "1"]
