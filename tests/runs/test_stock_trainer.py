"""The tasks and DataModules under a Trainer with Lightning's defaults.

The tests that take `make_trainer`, here and in `test_slp_callback.py`, also run on two processes.
That is one launch, in which only rank 0 writes their files.
"""

import csv
import inspect
import logging
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from sklearn.metrics import average_precision_score, f1_score
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.classification import MultilabelF1Score, MultilabelStatScores

from slp_lightning import Predictor, finish
from slp_lightning.data.files import TableFiles, TextFiles
from slp_lightning.errors import InputError
from slp_lightning.evaluation.thresholds import Global
from slp_lightning.losses import SLP, MultiLabelLoss, Rebalanced
from slp_lightning.models.encoders import FeatureEncoder, SmallCNN, TfidfEncoder
from slp_lightning.models.heads import LIFT, LLSF, LinearHead, SparseLinearHead
from slp_lightning.models.name_evidence import NameEvidence
from slp_lightning.tasks import ImageTask, MultiLabelTask, Schedule, TableTask, TextTask
from tests.runs import test_slp_callback
from tests.runs.ranks import start_ranks
from tests.runs.support import (
    LABELS,
    logits_of,
    metrics_of,
    read_csv,
    refusal,
    run,
    write_csv,
    write_recipe,
    write_table,
    write_texts,
)

ADAM = partial(torch.optim.AdamW, lr=0.3)


@pytest.fixture
def make_trainer():
    write_files()
    return partial(Trainer, accelerator="cpu")


def write_files():
    write_texts(Path("train.csv"))
    write_table(Path("table.csv"))
    # Other words and one label fewer, so that a refitted vocabulary and the labels' order would both differ.
    rows = read_csv(write_texts(Path("other.csv"), 31, seed=5))
    cells = [[f"aardvark {row['text']}", row["tags"].replace("0042", "").strip("|")] for row in rows]
    write_csv("other.csv", ["text", "tags"], cells)


def text_task(**arguments):
    seed_everything(0)
    loss = MultiLabelLoss(weighting=Rebalanced(), perturbation=SLP())
    return TextTask(TfidfEncoder(), SparseLinearHead(), loss, ADAM, name_evidence=NameEvidence(), **arguments)


def fitted(make_trainer, task=None, **settings):
    task, data = task or text_task(), TextFiles(train="train.csv", batch_size=16)
    trainer = make_trainer(**{"max_epochs": 2, **settings})
    trainer.fit(task, data)
    return trainer, task, data


def truth_of(path, label_names):
    return np.array([[name in row["tags"].split("|") for name in label_names] for row in read_csv(path)])


def logits_for(model, path):
    return Predictor.load(model).logits([row["text"] for row in read_csv(path)])


@pytest.mark.parametrize("files", [{"val": "other.csv"}, {"train": "other.csv", "val": "other.csv"}])
def test_a_fresh_task_validates_a_checkpoint_on_another_file(make_trainer, files):
    trainer, trained, _ = fitted(make_trainer)
    path = trainer.checkpoint_callback.best_model_path
    (metrics,) = make_trainer().validate(text_task(), TextFiles(**files), ckpt_path=path)
    truth = truth_of("other.csv", trained.label_names)
    present = truth.any(0)
    expected = average_precision_score(truth[:, present], logits_for(path, "other.csv")[:, present])
    assert metrics["val/map"] == pytest.approx(expected) and expected > 0.95
    assert "val/loss" in metrics


def test_the_trainers_checkpoint_loads_with_no_other_argument(make_trainer):
    trainer, task, data = fitted(make_trainer, text_task(schedule=Schedule("linear")))
    loaded = TextTask.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert (type(loaded), loaded.label_names, loaded.schedule) == (TextTask, sorted(LABELS), task.schedule)
    torch.testing.assert_close(loaded.state_dict(), task.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded.loss.perturbation.cof, task.loss.perturbation.cof)

    again = make_trainer(max_epochs=1)
    again.fit(loaded, data)
    assert again.optimizers[0].defaults["lr"] == 0.3
    reloaded = MultiLabelTask.load_from_checkpoint(again.checkpoint_callback.best_model_path)
    torch.testing.assert_close(reloaded.state_dict(), loaded.state_dict(), rtol=0, atol=0)


def test_test_and_predict_return_their_results(make_trainer):
    trainer, task, _ = fitted(make_trainer)
    data = TextFiles(test="other.csv", predict="other.csv", batch_size=7)
    logits = torch.cat(trainer.predict(task, data)).numpy()
    path = trainer.checkpoint_callback.best_model_path
    np.testing.assert_allclose(logits, logits_for(path, "other.csv"), atol=1e-5)
    (metrics,) = trainer.test(task, data)
    expected = f1_score(truth_of("other.csv", task.label_names), logits > 0, average="micro")
    assert metrics["test/micro_f1"] == pytest.approx(expected)


def test_stock_callbacks_and_loggers_see_the_logged_values(make_trainer):
    callbacks = [
        EarlyStopping("train/loss", min_delta=100, patience=2),
        ModelCheckpoint(monitor="val/map", mode="max"),
        LearningRateMonitor(),
    ]
    trainer, _, _ = fitted(make_trainer, max_epochs=9, callbacks=callbacks, log_every_n_steps=2)
    assert trainer.current_epoch == 3
    assert callbacks[1].best_model_score > 0.9
    log = Path(trainer.log_dir, "metrics.csv")
    if trainer.is_global_zero:
        with log.open() as file:
            keys = set(csv.DictReader(file).fieldnames)
        assert {"train/loss", "train/lr", "slp/eta", "val/map", "val/loss", "lr-AdamW/pg1"} <= keys


@pytest.mark.parametrize("head", [LIFT, LLSF])
def test_a_head_without_gradient_steps_is_fitted(make_trainer, head):
    task, data = TableTask(FeatureEncoder(), head()), TableFiles(train="table.csv")
    trainer = make_trainer(max_epochs=5)
    trainer.fit(task, data)
    (metrics,) = trainer.test(task, data)
    assert trainer.current_epoch == 1 and metrics["test/map"] > 0.8
    loaded = TableTask.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert make_trainer().test(loaded, data) == [metrics]


def test_loaders_need_no_trainer_and_can_be_passed_by_themselves(make_trainer):
    data = TextFiles(train="train.csv", batch_size=16)
    assert isinstance(data.train_dataloader(), DataLoader)
    batch = next(iter(data.train_dataloader()))
    tags = {row["text"]: row["tags"] for row in read_csv("train.csv")}
    for text, targets in zip(batch.inputs, batch.targets, strict=True):
        assert targets.tolist() == [name in tags[text].split("|") for name in sorted(LABELS)]

    task = text_task()
    make_trainer(max_epochs=2).fit(task, data.train_dataloader(), data.val_dataloader())
    torch.testing.assert_close(task.state_dict(), fitted(make_trainer)[1].state_dict(), rtol=0, atol=0)


def test_a_resumed_fit_with_workers_equals_an_uninterrupted_one_without(make_trainer):
    path = fitted(make_trainer, max_epochs=1)[0].checkpoint_callback.best_model_path
    resumed, data = text_task(), TextFiles(train="train.csv", batch_size=16, num_workers=1)
    make_trainer(max_epochs=3).fit(resumed, data, ckpt_path=path)
    whole = fitted(make_trainer, max_epochs=3)[1]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def vectors(count):
    features = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
    return features, (features[:, :3] > torch.tensor([0, 0.5, 1])).float()


def test_a_plain_loader_trains_and_is_scored_exactly_with_a_users_metrics(make_trainer):
    (features, targets), (new, truth) = vectors(80), vectors(23)
    known = torch.ones_like(truth, dtype=torch.bool)
    known[:5, 1] = False
    own = MetricCollection({"own_f1": MultilabelF1Score(3, average="micro", ignore_index=-1)})
    task = TableTask(FeatureEncoder(), loss=MultiLabelLoss(perturbation=SLP()), optimizer=ADAM, metrics=own)
    # The rows that the sampler leaves out must not reach the scaling or the label counts.
    train = DataLoader(TensorDataset(features, targets), 16, sampler=SubsetRandomSampler(range(64)))
    trainer, val = make_trainer(max_epochs=3), DataLoader(TensorDataset(new, truth, known), 6)
    trainer.fit(task, train, val)
    assert task.model.label_counts == targets[:64].sum(0).tolist()

    logits = Predictor.load(trainer.checkpoint_callback.best_model_path).logits(new.numpy())
    np.testing.assert_allclose(task.scores.logits, logits, atol=1e-5)
    expected = f1_score(truth[known].numpy(), logits[known] > 0)
    assert trainer.callback_metrics["val/micro_f1"] == pytest.approx(expected) and expected > 0.7
    assert trainer.callback_metrics["val/own_f1"] == pytest.approx(expected)
    mine = torch.cat(trainer.predict(task, DataLoader(new, 6)))
    np.testing.assert_allclose(mine, logits[trainer.global_rank :: trainer.world_size], atol=1e-5)


def test_a_second_fit_continues_the_statistics_of_the_same_labels():
    def fit(task, count):
        Trainer(accelerator="cpu", max_epochs=1).fit(task, DataLoader(TensorDataset(*vectors(count)), 8))
        return int(task.loss.perturbation.coefficients.variance.counts[-1].sum())

    task = TableTask(FeatureEncoder(), loss=MultiLabelLoss(perturbation=SLP()))
    first, other = (vectors(count)[1].sum() for count in (40, 24))
    assert [fit(task, 40), fit(task, 40), fit(task, 24)] == [first, 2 * first, other]


def test_a_second_fit_averages_from_the_weights_that_it_finds():
    task, loader = TableTask(FeatureEncoder(), average_epochs=1), DataLoader(TensorDataset(*vectors(40)), 8)
    Trainer(accelerator="cpu", max_epochs=1).fit(task, loader)
    weight = task.scorer.head.output.weight.data.fill_(7)
    Trainer(accelerator="cpu", max_epochs=1).fit(task, loader)
    assert weight.min() > 6.9


def test_a_bias_starts_at_the_log_odds_among_the_known_targets():
    features, targets = vectors(40)
    known = torch.ones_like(targets, dtype=torch.bool)
    known[10:, 0] = False
    task = TableTask(FeatureEncoder(), LinearHead(prior_bias=True), optimizer=partial(torch.optim.SGD, lr=0))
    Trainer(accelerator="cpu", max_steps=1).fit(task, DataLoader(TensorDataset(features, targets, known), 8))
    expected = (((targets * known).sum(0) + 0.5) / (((1 - targets) * known).sum(0) + 0.5)).log()
    torch.testing.assert_close(task.scorer.head.output.bias.data, expected)


def test_overfit_batches_repeats_the_same_batch():
    write_files()
    seen = []
    record = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: seen.append(batch.targets))
    fitted(partial(Trainer, accelerator="cpu"), overfit_batches=1, callbacks=[record])
    assert len(seen) == 2 and torch.equal(*seen)


def test_plain_loaders_of_texts_and_images_are_preprocessed_as_the_predictor_does():
    targets = torch.eye(3).repeat(4, 1)
    texts = [f"{['invoice', 'login', 'refund'][n % 3]} {'abcdefghijkl'[n] * 4}" for n in range(12)]
    pixels = torch.rand(12, 3, 8, 8)
    cases = [
        (TextTask(TfidfEncoder(), SparseLinearHead(), optimizer=ADAM), texts, texts),
        (ImageTask(SmallCNN(width=2)), pixels, list(pixels.permute(0, 2, 3, 1).numpy())),
    ]
    for task, inputs, for_predictor in cases:
        trainer = Trainer(accelerator="cpu", max_epochs=1)
        trainer.fit(task, DataLoader(list(zip(inputs, targets, strict=True)), 4))
        expected = Predictor.load(trainer.checkpoint_callback.best_model_path).logits(for_predictor)
        logits = torch.cat(trainer.predict(task, DataLoader(inputs, 5)))
        np.testing.assert_allclose(logits, expected, atol=1e-5)
        assert logits.std(0).min() > 0


@pytest.mark.parametrize(
    ("rows", "metric", "message"),
    [
        ([(torch.zeros(5), 1)], {}, "rows x labels"),
        ([{"features": torch.zeros(5)}], {}, "must be"),
        ([torch.zeros(5)], {}, "needs targets"),
        (TensorDataset(*vectors(9)), {"counts": MultilabelStatScores(3)}, "one number"),
        (TensorDataset(*vectors(9)), {"map": MultilabelF1Score(3)}, "have a name"),
    ],
)
def test_a_wrong_loader_or_metric_is_refused(rows, metric, message):
    task = TableTask(FeatureEncoder(), metrics=MetricCollection(metric) if metric else None)
    with pytest.raises(InputError, match=message):
        Trainer(accelerator="cpu", logger=False).test(task, DataLoader(rows, 4))


@pytest.mark.slow
def test_all_of_these_hold_on_two_processes(tmp_path):
    write_files()
    start_ranks(2, [__name__], tmp_path)
    assert len(Path("passed").read_text().split()) == 16


@pytest.mark.parametrize(
    ("scheduler", "rate"),
    [
        (partial(lr_scheduler.StepLR, step_size=1, gamma=0.5), 0.3 / 4),
        (partial(lr_scheduler.ReduceLROnPlateau, mode="max", patience=0, threshold=9, factor=0.1), 0.03),
        (partial(lr_scheduler.CyclicLR, base_lr=0, max_lr=1, step_size_up=100, cycle_momentum=False), 0.08),
    ],
    ids=["each epoch", "on a plateau", "each step"],
)
def test_torchs_schedulers_are_stepped_as_they_expect(scheduler, rate):
    write_files()
    trainer, _, _ = fitted(partial(Trainer, accelerator="cpu"), text_task(lr_scheduler=scheduler))
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(rate)


@pytest.mark.slow
def test_an_untrained_task_gives_a_baseline_and_then_trains():
    write_files()
    task, data = TableTask(FeatureEncoder(), LinearHead(), optimizer=ADAM), TableFiles(train="table.csv")
    trainer = Trainer(accelerator="cpu", max_epochs=5)
    (before,) = trainer.validate(task, data)
    trainer.fit(task, data)
    assert task.scorer.head.output.training
    assert trainer.validate(task, data)[0]["val/loss"] < before["val/loss"] / 2


@pytest.mark.parametrize("kind", ["table", "text"])
def test_a_baseline_leaves_nothing_of_its_rows_in_the_model_that_is_then_trained(kind):
    def loader(count, word):
        features, targets = vectors(count)
        texts = [f"{word} {'abc'[row.argmax()] * 4} {n}" for n, row in enumerate(targets)]
        return DataLoader(list(zip(features * count if kind == "table" else texts, targets, strict=True)), 8)

    def trained(has_baseline):
        task = TableTask(FeatureEncoder(), optimizer=ADAM) if kind == "table" else text_task()
        trainer = Trainer(accelerator="cpu", max_epochs=1)
        if has_baseline:
            trainer.validate(task, loader(12, "invoice"))
        seed_everything(0)
        trainer.fit(task, loader(40, "refund"))
        return task

    task, expected = trained(has_baseline=True), trained(has_baseline=False)
    assert task.scorer.describe() == expected.scorer.describe()
    torch.testing.assert_close(task.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert np.array_equal(task.model.seen_rows, expected.model.seen_rows)


@pytest.mark.parametrize("first", [Trainer.validate, Trainer.fit])
def test_a_checkpoint_replaces_a_model_of_other_labels_and_keeps_its_weights_in_the_next_fit(first):
    write_files()
    trainer, trained, data = fitted(partial(Trainer, accelerator="cpu"), max_epochs=1)
    task, later = text_task(), Trainer(accelerator="cpu", max_epochs=0)
    first(later, task, TextFiles(train="other.csv", val="other.csv"))
    later.validate(task, data, ckpt_path=trainer.checkpoint_callback.best_model_path)
    Trainer(accelerator="cpu", max_epochs=0).fit(task, data)
    torch.testing.assert_close(task.scorer.state_dict(), trained.scorer.state_dict())


def test_a_stock_model_is_finished_saved_and_used_by_the_commands(capsys, caplog):
    write_files()
    trainer, task, _ = fitted(partial(Trainer, accelerator="cpu"), max_epochs=1)
    path, data = trainer.checkpoint_callback.best_model_path, TextFiles(val="other.csv")
    model = finish(path, data, Global())
    np.testing.assert_array_equal(finish(task, data, Global()).thresholds, model.thresholds)
    logits, truth = logits_for(path, "other.csv"), truth_of("other.csv", task.label_names)
    best = max(f1_score(truth, logits > cut, average="micro") for cut in np.unique(logits))
    assert f1_score(truth, logits > model.thresholds, average="micro") == pytest.approx(best)

    model.save("finished.ckpt")
    run("test", "--ckpt_path", "finished.ckpt", "--data.test", "other.csv", "--run_dir", "out")
    assert metrics_of(Path("out"))["test/micro_f1"] == pytest.approx(best)
    assert Path("out/report.html").is_file()
    assert "Name a file" in refusal(capsys, "test", "--ckpt_path", path)
    predict = ["predict", "--ckpt_path", "finished.ckpt", "--data.predict", "other.csv"]
    assert "overwrite" in refusal(capsys, *predict, "--output", "train.csv")
    assert "not from a run" in refusal(capsys, "fit", "--ckpt_path", path)
    with pytest.raises(InputError, match="validation rows"):
        finish(task, TextFiles(test="other.csv"))
    assert "was trained on" not in caplog.text
    finish(task, TextFiles(val="train.csv"))
    assert "was trained on 64 of these 80" in caplog.text


@pytest.mark.slow
def test_an_optimizer_that_cannot_be_stored_is_not_replaced_in_silence(caplog):
    write_files()
    task = TextTask(TfidfEncoder(), SparseLinearHead(), optimizer=lambda groups: torch.optim.SGD(groups, 0.1))
    make_trainer = partial(Trainer, accelerator="cpu", max_epochs=1)
    loaded = TextTask.load_from_checkpoint(fitted(make_trainer, task)[0].checkpoint_callback.best_model_path)
    with caplog.at_level(logging.WARNING):
        fitted(make_trainer, loaded)
    assert "could not hold the task's optimizer" in caplog.text


@pytest.mark.parametrize("kind", ["text", "image", "table"])
def test_a_runs_checkpoints_load_as_tasks(trained, kind):
    folder = trained(kind)
    last = MultiLabelTask.load_from_checkpoint(folder / "last.ckpt")
    torch.testing.assert_close(last.state_dict(), torch.load(folder / "last.ckpt")["state_dict"])
    assert last.make_optimizer.keywords["lr"] == 0.03

    best = MultiLabelTask.load_from_checkpoint(folder / "best.ckpt")
    data_class = next(one for one in TextFiles.__base__.__subclasses__() if getattr(one, "kind", "") == kind)
    data, trainer = data_class(test=str(folder.parent / "test.csv")), Trainer(accelerator="cpu")
    for task, path in ((best, None), (last, folder / "best.ckpt")):
        (metrics,) = trainer.test(task, data, ckpt_path=path)
        for key in ("test/map", "test/micro_f1", "test/at_half/micro_f1"):
            assert metrics[key] == pytest.approx(metrics_of(folder)[key])


@pytest.mark.slow
def test_a_last_checkpoint_fetches_the_frozen_encoder_that_it_leaves_out(tmp_path):
    recipe = write_recipe(tmp_path, "text", model__encoder__frozen=True, selection__monitor=None)
    run("fit", "-c", recipe, "--run_dir", "run")
    task = TextTask.load_from_checkpoint("run/last.ckpt")
    logits = Trainer(accelerator="cpu").predict(task, TextFiles(predict="test.csv"))
    np.testing.assert_allclose(torch.cat(logits), logits_of(Path("run")), atol=1e-5)

    from transformers import AutoModel

    other = AutoModel.from_pretrained("bert")
    other.embeddings.word_embeddings.weight.data += 1
    other.save_pretrained("other")
    shutil.copy("other/model.safetensors", "bert")
    with pytest.raises(InputError, match="not the ones that it was trained with"):
        TextTask.load_from_checkpoint("run/last.ckpt")


@pytest.mark.parametrize(
    "more", [{"ensemble": [{}, {}]}, {"rerank": True, "model": None}], ids=["ensemble", "reranked"]
)
@pytest.mark.slow
def test_a_model_of_more_than_a_network_loads_for_scoring(tmp_path, more):
    run("fit", "-c", write_recipe(tmp_path, "table", **more), "--run_dir", "run")
    with pytest.raises(InputError, match="load_from_checkpoint"):
        Trainer(accelerator="cpu").test(
            TableTask(FeatureEncoder()), TableFiles(test="test.csv"), "run/best.ckpt"
        )
    task = TableTask.load_from_checkpoint("run/best.ckpt")
    (metrics,) = Trainer(accelerator="cpu").test(task, TableFiles(test="test.csv"))
    assert metrics["test/macro_f1"] == pytest.approx(metrics_of(Path("run"))["test/macro_f1"])


if __name__ == "__main__":
    on_two, passed = partial(Trainer, accelerator="cpu", devices=2, strategy="ddp"), []
    for name, test in [*globals().items(), *vars(test_slp_callback).items()]:
        if (
            inspect.isfunction(test)
            and name.startswith("test_")
            and "make_trainer" in inspect.signature(test).parameters
        ):
            marks = getattr(test, "pytestmark", [])
            for case in [[value] for value in marks[0].args[1]] if marks else [[]]:
                test(on_two, *case)
                passed.append(name)
    if torch.distributed.get_rank() == 0:
        Path("passed").write_text("\n".join(passed))
