"""Training and finishing with no folder, and what a run lets a Lightning user bring."""

import json
import shutil
import sys
from typing import ClassVar

import numpy as np
import pytest
import torch
from lightning import Callback
from lightning.pytorch.loggers import CSVLogger

from slp_lightning.evaluation.thresholds import PerLabel
from slp_lightning.inference.model import FinishedModel
from slp_lightning.runs.config import layer
from slp_lightning.runs.factories import make_data
from slp_lightning.runs.finish import finish_model
from slp_lightning.runs.networks import train
from slp_lightning.runs.parser import RunParser
from slp_lightning.runs.trainer import make_trainer
from tests.runs.support import assert_same_state, logits_of, read_csv, run, state_of, write_recipe

# Climbing the loss makes the first epoch the best.
WORSENING = {"model__optimizer__maximize": True, "selection": {"monitor": "val/loss"}}


@pytest.fixture(scope="module")
def worsening(tmp_path_factory):
    """The recipe, and the folder of its run."""
    folder = tmp_path_factory.mktemp("worsening")
    recipe = write_recipe(folder, "table", **WORSENING)
    run("fit", "-c", recipe, "--run_dir", folder / "run")
    return recipe, folder / "run"


def test_training_without_files_gives_the_model_of_a_run(worsening, tmp_path):
    recipe, folder = worsening
    parser = RunParser("fit", layer([recipe]))
    trained = train(parser, make_data(parser).splits)
    model = finish_model(trained, PerLabel(), {"keep_rows": False})
    assert not list(tmp_path.iterdir())

    stored = FinishedModel.load(folder / "best.ckpt")
    torch.testing.assert_close(model.scorer.state_dict(), stored.scorer.state_dict(), rtol=0, atol=0)
    np.testing.assert_array_equal(trained.held_out.logits, logits_of(folder, "val"))
    np.testing.assert_array_equal(model.thresholds, stored.thresholds)
    assert trained.kept_epoch == 1


class SeesTheLogger(Callback):
    seen: ClassVar[list] = []

    def on_train_start(self, trainer, task):
        self.seen.append(type(trainer.logger))


def test_stock_callbacks_work_in_a_run_and_see_the_real_logger(tmp_path):
    callbacks = [
        f"{__name__}.SeesTheLogger",
        {"class_path": "LearningRateMonitor"},
        {"class_path": "ModelCheckpoint", "dirpath": "kept", "filename": "best", "monitor": "val/loss"},
    ]
    scheduler = {"class_path": "torch.optim.lr_scheduler.StepLR", "step_size": 1, "gamma": 0.5}
    recipe = write_recipe(tmp_path, "table", trainer__callbacks=callbacks, model__lr_scheduler=scheduler)
    run("fit", "-c", recipe, "--run_dir", "run", "--selection.monitor", "val/loss")
    assert SeesTheLogger.seen == [CSVLogger]
    rates = [
        float(row["lr-AdamW/pg1"])
        for row in read_csv("run/logs/version_0/metrics.csv")
        if row["lr-AdamW/pg1"]
    ]
    assert rates == pytest.approx([0.03, 0.015])
    torch.testing.assert_close(
        FinishedModel.load("kept/best.ckpt").scorer.state_dict(), state_of("run/best.ckpt")
    )


def test_without_checkpointing_the_best_epoch_is_still_kept(worsening, tmp_path):
    recipe, folder = worsening
    run("fit", "-c", recipe, "--run_dir", "without", "--trainer.enable_checkpointing", "false")
    assert [path.name for path in tmp_path.glob("without/**/*.ckpt")] == ["best.ckpt"]
    assert_same_state(folder / "best.ckpt", "without/best.ckpt")


class Scripted(Callback):
    """Gives the epochs chosen metrics. The second and third fall short of the first by less than a tie."""

    def on_validation_end(self, trainer, task):
        if trainer.state.fn == "fit":
            mean_ap, loss = [(0.5, 0.3), (0.499999, 0.1), (0.499998, 0.2), (0.4, 0.0)][trainer.current_epoch]
            task.val_metrics |= {"val/map": mean_ap, "val/loss": loss, "val/jaccard": None}


@pytest.mark.parametrize(
    ("selection", "kept"),
    [
        ({}, 1),
        ({"tie_breakers": ["val/loss"]}, 2),
        ({"monitor": "val/loss"}, 4),
        ({"monitor": "val/jaccard"}, 4),
    ],
)
def test_the_monitor_and_then_the_tie_breakers_choose_the_epoch(selection, kept, tmp_path):
    settings = {"trainer__max_epochs": 4, "trainer__callbacks": [f"{__name__}.Scripted"]}
    run("fit", "-c", write_recipe(tmp_path, "table", selection=selection, **settings), "--run_dir", "run")
    assert json.loads((tmp_path / "run/run.json").read_text())["best_epoch"] == kept


def test_a_resumed_run_that_has_lost_its_best_epoch_chooses_among_the_rest(worsening, tmp_path, caplog):
    folder = shutil.copytree(worsening[1], tmp_path / "run")
    epochs = json.loads((folder / "run.json").read_text())["epochs"]
    (folder / "best_epoch.ckpt").unlink()
    run("fit", "--ckpt_path", folder / "last.ckpt", "--trainer.max_epochs", epochs + 2)
    assert "best_epoch.ckpt is gone" in caplog.text
    assert json.loads((folder / "run.json").read_text())["best_epoch"] == epochs + 1


def test_options_for_several_devices_are_honoured_or_draw_a_warning(tmp_path, caplog):
    def trainer_with(*options):
        recipe = write_recipe(tmp_path, "table", trainer__devices=2)
        return make_trainer(RunParser("fit", layer([recipe]), options), None, [])

    assert trainer_with().strategy._layer_sync and "no effect" not in caplog.text
    assert trainer_with("--trainer.sync_batchnorm=false").strategy._layer_sync is None
    trainer_with("--trainer.use_distributed_sampler=true")
    assert "use_distributed_sampler has no effect" in caplog.text


def test_a_class_in_the_working_folder_is_found(tmp_path):
    source = "from slp_lightning.models.heads import LinearHead\nclass Own(LinearHead): pass"
    (tmp_path / "my_own_head.py").write_text(source)
    recipe = write_recipe(tmp_path, "table", trainer__max_epochs=1)
    run("fit", "-c", recipe, "--model.head", "my_own_head.Own", "--run_dir", "run")
    del sys.modules["my_own_head"]
    run("test", "--ckpt_path", "run/best.ckpt", "--trust_checkpoint", "--run_dir", "again")
    np.testing.assert_array_equal(logits_of(tmp_path / "again"), logits_of(tmp_path / "run"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--thresholds AtPrecision --thresholds.precision 0.9", 20),
        ("--thresholds=AtPrecision --thresholds.precision 0.9 --thresholds.min_positives 5", 5),
        ("--thresholds PerLabel", 150),
        ("--thresholds.calibrated false", 150),
    ],
)
def test_another_rule_does_not_inherit_the_recipes_arguments(options, expected):
    recipe = {"thresholds": {"class_path": "PerLabel", "min_positives": 150}}
    parser = RunParser("fit", layer(["configs/table.yaml", recipe]), options.split())
    assert parser.make("thresholds").min_positives == expected
