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
PREDICT = "predict --ckpt_path run/best.ckpt --data.predict labels.csv"
OVER_AN_OUTPUT = [
    "fit -c recipe.yaml --run_dir mine mine/run.json",
    "fit -c recipe.yaml --run_dir earlier earlier/best.ckpt",
    "validate --ckpt_path run/best.ckpt --run_dir checked checked/metrics.json",
    "test --ckpt_path run/best.ckpt --run_dir tested tested/config.yaml",
    f"{PREDICT} predictions.csv",
    f"{PREDICT} --trainer.devices 1 --output tags.csv tags.csv",
    "thresholds --ckpt_path run/best.ckpt --thresholds Global --output strict.ckpt strict.ckpt",
    "diff run run --data.test labels.csv --output changes.csv changes.csv",
    "audit --run_dir run suspects.csv",
    "audit --run_dir run --data.predict labels.csv to_label.csv",
    "export --ckpt_path run/best.ckpt --output exported exported/model.json",
    "longtail labels.csv --output tail.csv tail.csv",
    "compare -c experiment.yaml --run_dir tables tables/results.md",
    "study toy --run_dir . toy/toy.csv",
]
OVER_AN_INPUT = [
    "fit -c recipe.yaml --data.train labels.csv --run_dir . labels.csv",
    "fit -c own/config.yaml --run_dir own own/config.yaml",
    "fit -c recipe.yaml --model.init_from run/best.ckpt --run_dir run run/best.ckpt",
    "fit -c recipe.yaml --data.val null --data.keep_splits_of run --run_dir run run/best.ckpt",
    "validate --ckpt_path run/best.ckpt --data.val labels.csv --run_dir . labels.csv",
    "test --ckpt_path run/best.ckpt --run_dir run run/best.ckpt",
    f"{PREDICT} --output labels.csv labels.csv",
    f"{PREDICT} --output run/../train.csv train.csv",
    "thresholds --ckpt_path run/best.ckpt --thresholds Global --output run/best.ckpt run/best.ckpt",
    "diff run run --data.test labels.csv --output labels.csv labels.csv",
    "audit --run_dir run --output train.csv train.csv",
    "audit --run_dir run --data.predict labels.csv --output labels.csv labels.csv",
    "longtail labels.csv --output labels.csv labels.csv",
    "longtail labels.csv --label_aliases aliases.csv --output aliases.csv aliases.csv",
    "compare -c experiment.yaml --data.train compared/results.csv --run_dir compared compared/results.csv",
    "study characteristics -c recipe.yaml --data.train characteristics/labels.csv --run_dir . "
    "characteristics/labels.csv",
]
# With --overwrite these take seconds, and other tests have them write.
SLOW = {"export", "compare", "study"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    run("fit", "-c", write_recipe(home, "table", trainer__max_epochs=1), "--run_dir", home / "run")
    shutil.copytree(home / "run", home / "earlier")
    for case in OVER_AN_OUTPUT:
        (path := home / case.split()[-1]).parent.mkdir(exist_ok=True)
        path.write_text("{}")
    for name in ("compared/runs/.locks", "characteristics", "own"):
        (home / name).mkdir(parents=True)
    for name in ("labels.csv", "characteristics/labels.csv", "compared/results.csv"):
        write_table(home / name, seed=4)
    shutil.copy(home / "recipe.yaml", home / "own/config.yaml")
    write_csv(home / "aliases.csv", ["from", "to"], [["refund", "billing"]])
    write_config(
        home / "experiment.yaml", {"datasets": {"rows": "recipe.yaml"}, "methods": {"BCE": "erm"}, "seeds": 1}
    )
    return home


def harmless_refusal(capsys, *command):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    message = refusal(capsys, *command)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    return message


@pytest.mark.parametrize("case", [*OVER_AN_OUTPUT, *OVER_AN_INPUT])
def test_an_output_is_replaced_only_with_overwrite_and_an_input_never(home, case, capsys, monkeypatch):
    monkeypatch.chdir(home)
    *command, target = case.split()
    if case in OVER_AN_INPUT:
        assert f"{target}, which the command or its model reads" in harmless_refusal(
            capsys, *command, "--overwrite"
        )
        return
    message = harmless_refusal(capsys, *command)
    assert f"{target} exists already" in message and "--overwrite" in message
    if command[0] not in SLOW:
        run(*command, "--overwrite")
        assert Path(target).read_bytes() != b"{}"


def test_every_command_that_writes_is_among_those_cases():
    assert {case.split()[0] for case in OVER_AN_OUTPUT} == _COMMANDS.keys() - {"inspect", "serve"}


def test_a_missing_file_does_not_cost_the_run_that_was_to_be_replaced(home, capsys):
    shutil.copytree(home / "run", "run")
    command = ["fit", "-c", home / "recipe.yaml", "--run_dir", "run", "--overwrite"]
    assert "missing.csv" in harmless_refusal(capsys, *command, "--data.train", "missing.csv")


@pytest.mark.parametrize("option", ["--trainer.precision=64", "--threshold_folds=1", "--selection.monitor=f"])
def test_nor_does_an_option_that_is_refused_late(home, capsys, option):
    def files():
        return {path.name: path.read_bytes() for path in Path("run").iterdir() if path.name != "logs"}

    before = shutil.copytree(home / "run", "run") and files()
    command = ["fit", "-c", home / "recipe.yaml", "--run_dir", "run", "--overwrite"]
    refusal(capsys, *command, option)
    assert files() == before
    run(*command, "--seed_everything", 1)
    assert files().keys() == before.keys() and files()["best.ckpt"] != before["best.ckpt"]


def test_nor_does_a_kill_before_the_first_checkpoint(home, capsys):
    shutil.copytree(home / "run", "run/.replaced", ignore=shutil.ignore_patterns("logs"))
    shutil.copy(home / "run/run.json", "run")
    assert "exist" in refusal(capsys, "fit", "-c", home / "recipe.yaml", "--run_dir", "run")
    assert Path("run/best.ckpt").read_bytes() == (home / "run/best.ckpt").read_bytes()


def test_a_resumed_run_keeps_a_file_that_it_cannot_have_written(home, capsys):
    shutil.copytree(home / "run", "run", ignore=shutil.ignore_patterns("metrics.json", "best.ckpt"))
    write_table(Path("run/labels.csv"))
    assert "labels.csv exists already" in harmless_refusal(capsys, "fit", "--ckpt_path", "run/last.ckpt")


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
