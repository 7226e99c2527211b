"""A user's mistake ends in a few lines that say what to change."""

import subprocess
import sys
from pathlib import Path
from pydoc import locate

import pytest
import torch
from lightning import Callback

from slp_lightning import Predictor
from slp_lightning.cli import main
from slp_lightning.models.heads import LinearHead
from slp_lightning.utils.class_paths import MOVED
from tests.runs.support import read_csv, refusal, run, write_csv, write_recipe


class ForgetfulHead(LinearHead):
    def __init__(self, width: int = 3):
        super().__init__()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--data.batch_siz 3", "Did you mean 'batch_size'"),
        ("--trainer.max_epoch 3", "Did you mean '--trainer.max_epochs'"),
        ("--trainer.max_epochs many", "--trainer.max_epochs: Expected a int. Given value: many"),
        ("--model.loss.perturbation.solver foo", "'pgd', 'fixed', 'bound'"),
        ("--model.head LineerHead", "Did you mean 'LinearHead'"),
        ("--model.loss.base ZLPR", "ZLPR"),
        ("--model.head LLSF", "objective of its own"),
        ("--model.encoder SmallCNN", "needs a table encoder"),
        ("--thresholds AtPrecision", "--thresholds.precision is needed"),
        ("--selection.monitor val/mpa", "Did you mean 'val/map'"),
        ("--trainer.precision bf16-true", "bf16-mixed"),
        ("--data.train nowhere.csv", "nowhere.csv"),
        ("--data.min_label_count 900", "Lower --data.min_label_count"),
        ("--config configs/methods/focl.yaml", "Did you mean 'configs/methods/focal.yaml'"),
        ("--optimizer SGD", "Use --model.optimizer"),
        ("--model.loss ASL", "--model.loss.base"),
        ("--model.head tests.runs.test_mistakes.ForgetfulHead", "Add `self.width = width`"),
        ("--trainer.callbacks EarlyStopping --trainer.callbacks.monitor val_loss", "--selection.patience"),
        ("--preset.v 2", "no effect"),
        ('--ensemble [{"preset.v":1},{"preset.v":5}]', "share one preset"),
        ("--ckpt_path nowhere/last.ckpt", "no checkpoint file"),
    ],
)
def test_fit_refuses_and_leaves_nothing_behind(tmp_path, capsys, options, expected):
    recipe = write_recipe(tmp_path, "table")
    message = refusal(capsys, "fit", "--config", recipe, "--run_dir", "out", *options.split())
    assert expected in message
    assert len(message.splitlines()) <= 3
    assert not (tmp_path / "out").exists()


def test_a_misspelt_key_in_a_config_is_named(tmp_path, capsys):
    assert "'trainer.max_epoch'" in refusal(
        capsys, "fit", "-c", write_recipe(tmp_path, "table", trainer__max_epoch=1)
    )
    assert "'batch_size'" in refusal(capsys, "fit", "-c", write_recipe(tmp_path, "table", data__batchsize=1))


def test_runs_without_a_folder_get_one_each(tmp_path):
    recipe = write_recipe(tmp_path, "table", trainer__max_epochs=1)
    run("fit", "-c", recipe)
    run("fit", "-c", recipe)
    assert len(list(tmp_path.glob("runs/*/best.ckpt"))) == 2


def test_broken_images_are_named_before_training(tmp_path, capsys):
    recipe = write_recipe(tmp_path, "image")
    (tmp_path / "0-3.png").unlink()
    (tmp_path / "0-7.png").write_bytes(b"not a picture")
    message = refusal(capsys, "fit", "-c", recipe)
    assert "0-3.png" in message and "0-7.png" in message


class SpoilsAnImage(Callback):
    def on_fit_start(self, trainer, task):
        Path("0-3.png").write_bytes(b"not a picture")


def test_an_image_that_breaks_in_a_loaders_worker_is_named(tmp_path, capsys):
    encoder = {"class_path": "TimmEncoder", "name": "test_resnet", "pretrained": False, "size": 32}
    settings = {"data__num_workers": 1, "trainer__callbacks": [f"{__name__}.SpoilsAnImage"]}
    recipe = write_recipe(tmp_path, "image", model__encoder=encoder, **settings)
    assert "0-3.png is not a readable image" in refusal(capsys, "fit", "-c", recipe)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--model.head=MLPHead", "--model.head has no effect"),
        ("--data.head_min_rows=30", "--data.head_min_rows has no effect"),
        ("--data.val=other.csv", "does not read --data.val"),
    ],
)
def test_a_finished_model_cannot_be_reconfigured(trained, capsys, option, expected):
    assert expected in refusal(capsys, "test", "--ckpt_path", trained("table") / "best.ckpt", option)


def test_a_config_of_a_benchmark_does_not_hide_the_file_to_predict(trained):
    Path("benchmark.yaml").write_text("data: {class_path: Cooking}")
    write_csv("new.csv", ["key", "text"], [["k1", "my invoice"]])
    options = ["-c", "benchmark.yaml", "--data.predict", "new.csv", "--data.id_column", "key"]
    run("predict", "--ckpt_path", trained("text") / "best.ckpt", *options)
    assert [row["id"] for row in read_csv("predictions.csv")] == ["k1"]


def test_a_test_file_with_other_labels_is_refused(trained, capsys):
    file = write_csv("other.csv", ["text", "tags"], [["my invoice", "cat|dog"], ["help", "cat"]])
    message = refusal(capsys, "test", "--ckpt_path", trained("text") / "best.ckpt", "--data.test", file)
    assert "share no label" in message


class Payload:
    def __reduce__(self):
        return open, ("executed", "w")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda c: {**c, "format_version": 99}, "upgrade"),
        (lambda c: c["state_dict"], "not written by slp_lightning"),
        (lambda c: {**c, "config": Payload()}, "cannot be loaded"),
    ],
    ids=["newer", "foreign", "pickled code"],
)
def test_an_unusable_checkpoint_is_refused(trained, tmp_path, capsys, change, expected):
    torch.save(change(torch.load(trained("table") / "best.ckpt", weights_only=True)), "odd.ckpt")
    assert expected in refusal(capsys, "test", "--ckpt_path", "odd.ckpt")
    assert not (tmp_path / "executed").exists()


def test_every_moved_class_is_where_the_table_says():
    assert [path for path in MOVED.values() if not isinstance(locate(f"slp_lightning.{path}"), type)] == []


def test_a_class_that_has_moved_is_found_from_a_checkpoint_and_a_config(trained, monkeypatch, capsys):
    monkeypatch.setitem(MOVED, "old.Head", "models.heads.LinearHead")
    checkpoint = torch.load(trained("table") / "best.ckpt", weights_only=True)
    checkpoint["scorer"]["head"]["class_path"] = "slp_lightning.old.Head"
    torch.save(checkpoint, "old.ckpt")
    assert type(Predictor.load("old.ckpt").model.scorer.head) is LinearHead

    Path("old.yaml").write_text("model: {head: {class_path: slp_lightning.old.Head}}")
    with pytest.raises(SystemExit):
        main(["fit", "-c", "configs/table.yaml", "-c", "old.yaml", "--print_config"])
    assert ".LinearHead" in capsys.readouterr().out


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_truncated_checkpoint_is_refused(trained, tmp_path, capsys, kept):
    whole = (trained("table") / "best.ckpt").read_bytes()
    (tmp_path / "cut.ckpt").write_bytes(whole[: int(kept * len(whole))])
    assert "cut short" in refusal(capsys, "test", "--ckpt_path", "cut.ckpt")


def test_the_wrong_checkpoint_of_a_run_points_to_the_right_one(trained, capsys):
    assert "Use the run's best.ckpt" in refusal(capsys, "test", "--ckpt_path", trained("table") / "last.ckpt")
    assert "Use the run's last.ckpt" in refusal(capsys, "fit", "--ckpt_path", trained("table") / "best.ckpt")


def test_usage_and_typos_do_not_wait_for_torch():
    code = (
        "import sys; from slp_lightning.cli import main;"
        "print([main(a) for a in (['--help'], ['fitt'], ['fit'], ['test'], ['fit', '-c', 'no.yaml'])],"
        "'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("[0, 2, 2, 2, 2] False\n")
    assert "Did you mean 'fit'" in result.stderr
