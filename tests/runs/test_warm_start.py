"""Starting from an earlier model, and the rows that it has already seen."""

from pathlib import Path

import numpy as np
import pytest

from slp_lightning import Predictor
from slp_lightning.data.formats import read_rows
from slp_lightning.errors import InputError
from slp_lightning.preprocessing.inputs import row_digests
from slp_lightning.runs.evaluate import evaluate_checkpoint
from slp_lightning.runs.fit import fit
from tests.runs.support import QUIET, logits_of, write_csv


def noise(count):
    """Rows whose labels can be learned by heart, and in no other way."""
    rng = np.random.default_rng(0)
    return [[f"the w{row}a w{row}b", rng.choice(["x", "y"])] for row in range(count)]


def train(name, rows, **settings):
    data = {"train": str(write_csv(f"{name}.csv", ["text", "tags"], rows))}
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    return fit(
        ["configs/text_fast.yaml", QUIET, {"data": data, "threshold_folds": 2}, settings], ["--run_dir", name]
    )


def ids_of(run_dir, split):
    return set(np.load(f"{run_dir}/{split}_scores.npz")["ids"].tolist())


def test_a_grown_file_is_not_tested_on_the_earlier_training_rows():
    train("old", noise(200))
    result = train("new", noise(300), model__init_from="old/best.ckpt")
    # With folds, the validation scores are those of all the training rows.
    assert len(ids_of("new", "test")) > 25 and not ids_of("new", "test") & ids_of("old", "val")
    assert result.metrics["val/macro_auc"] < 0.65
    assert not any("flatters" in note for note in result.notes)

    evaluate_checkpoint("test", "new/best.ckpt", [QUIET], ["--run_dir", "again"])
    np.testing.assert_allclose(logits_of(Path("again")), logits_of(Path("new")), atol=1e-6)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A run that has trained on all of the first 100 rows."""
    folder = tmp_path_factory.mktemp("warm") / "old"
    train(str(folder), noise(100), data__test_fraction=0, trainer__max_epochs=1)
    return folder


def test_a_few_inherited_rows_are_masked_out_of_the_folds(old):
    train("new", noise(300), model__init_from=str(old / "best.ckpt"), trainer__max_epochs=1)
    scores = np.load("new/val_scores.npz")
    assert set(scores["ids"][~scores["mask"].any(axis=1)].tolist()) == ids_of(old, "val")


def test_evaluating_on_training_rows_says_so(old):
    write_csv("mixed.csv", ["text", "tags"], noise(130)[90:])
    result = evaluate_checkpoint("test", old / "best.ckpt", [QUIET], ["--data.test", "mixed.csv"])
    assert any("trained on 10 of the 40 test rows" in note for note in result.notes)
    settings = {"model.init_from": str(old / "best.ckpt"), "trainer.max_epochs": 1, "threshold_folds": 0}
    result = train("new", noise(200)[130:], data__test="mixed.csv", **settings)
    assert any("trained on 10 of the 40 test rows" in note for note in result.notes)


def test_validation_rows_that_joined_the_training_are_refused(old):
    with pytest.raises(InputError, match="trained on its validation rows"):
        evaluate_checkpoint("val", old / "best.ckpt", [QUIET])


def test_a_feature_row_is_known_again_beside_new_categories_and_in_another_column_order():
    rows = [[1.5, "oslo", "x"], [1.5, "rome", "y"], [2.5, "", "y"]]
    old = read_rows(write_csv("old.csv", ["size", "city", "tags"], rows), kind="table")
    grown = [row[::-1] for row in [*rows, [1.5, "bern", "x"]]]
    new = read_rows(write_csv("new.csv", ["tags", "city", "size"], grown), kind="table")
    digests = row_digests(new.inputs, "table")
    assert digests[:3] == row_digests(old.inputs, "table") and len(set(digests)) == 4


def test_the_vocabulary_grows_for_a_new_label_and_keeps_the_old_words():
    def rows(**cues):
        return [[f"{cue} case{number}", label] for label, cue in cues.items() for number in range(30)]

    train("old", rows(A="invoice", B="password") + rows(A="receipt"))
    train("new", rows(A="invoice", B="password", C="toner"), model__init_from="old/best.ckpt")
    logits = Predictor.load("new/best.ckpt").logits(["receipt", "password", "toner"])
    assert logits.argmax(axis=1).tolist() == [0, 1, 2]


def test_ngrams_that_would_no_longer_be_counted_are_refused(old):
    with pytest.raises(InputError, match="same recipe"):
        train("new", noise(200), model__init_from=str(old / "best.ckpt"), model__encoder__ngram_sizes=[3])
