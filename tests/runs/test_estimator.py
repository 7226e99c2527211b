"""`MultiLabelClassifier`, as a user of scikit-learn meets it, and the other ways in for data in memory."""

import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Trainer
from scipy import sparse
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import accuracy_score, average_precision_score, f1_score, get_scorer
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils.estimator_checks import check_estimator

from slp_lightning import MultiLabelClassifier, Predictor
from slp_lightning.data.memory import InMemory, Targets
from slp_lightning.errors import InputError
from slp_lightning.models.encoders import FeatureEncoder
from slp_lightning.runs.evaluate import evaluate_checkpoint, predict_file
from slp_lightning.runs.fit import fit
from slp_lightning.tasks import TableTask
from tests.runs.support import (
    LABELS,
    logits_of,
    read_csv,
    run,
    write_images,
    write_recipe,
    write_table,
    write_texts,
)

ON_CPU = {"trainer.accelerator": "cpu"}
LINEAR = {
    **ON_CPU,
    "model.head": {"class_path": "LinearHead"},
    "model.optimizer.lr": 0.3,
    "trainer.max_epochs": 8,
}


def frame_of(write, count=80, seed=0):
    return pd.read_csv(write(Path(f"rows-{seed}.csv"), count, seed), dtype={"tags": str})


def lists_of(frame):
    return [tags.split("|") if tags != "[]" else [] for tags in frame.tags]


def matrix_of(frame):
    return MultiLabelBinarizer(classes=sorted(LABELS)).fit_transform(lists_of(frame))


def for_tables(**overrides):
    return MultiLabelClassifier("table", LINEAR | overrides, progress_bar=False)


def test_texts_and_label_lists_need_no_folder_and_print_nothing(capfd, caplog):
    train, new = frame_of(write_texts), frame_of(write_texts, 20, seed=1)
    files, environment, stream = set(Path().rglob("*")), dict(os.environ), torch.get_rng_state()
    model = MultiLabelClassifier(overrides=ON_CPU, progress_bar=False).fit(list(train.text), lists_of(train))
    assert capfd.readouterr() == ("", "") and not caplog.messages
    assert set(Path().rglob("*")) == files and dict(os.environ) == environment
    assert torch.equal(torch.get_rng_state(), stream)

    assert model.classes_.tolist() == sorted(LABELS)
    predicted = MultiLabelBinarizer(classes=model.classes_).fit_transform(model.predict(new.text))
    assert f1_score(matrix_of(new), predicted, average="micro") > 0.9
    for y in (lists_of(new), matrix_of(new), new.tags):
        assert model.score(new.text, y) == accuracy_score(matrix_of(new), predicted)
    assert model.score(new.text, [[*labels, "unheard of"] for labels in lists_of(new)]) == 0

    model.save("model.ckpt")
    probs = model.predict_proba(new.text)
    for again in (pickle.loads(pickle.dumps(model)), MultiLabelClassifier.load("model.ckpt")):
        np.testing.assert_array_equal(again.predict_proba(new.text), probs)
        assert again.get_params() == model.get_params()
    run("predict", "--ckpt_path", "model.ckpt", "--data.predict", "rows-1.csv")
    assert [row["labels"] for row in read_csv("predictions.csv")] == list(
        map("|".join, model.predict(new.text))
    )


@pytest.mark.slow
def test_a_frame_gives_the_model_of_its_file():
    frame, new = frame_of(write_table), frame_of(write_table, 20, seed=1)
    settings = {**LINEAR, "data.train": "rows-0.csv", "data.test_fraction": 0, "report.enabled": False}
    path = fit(["configs/table.yaml", settings]).files["model"]
    expected = MultiLabelClassifier.load(path).predict_proba(new)
    for X, y in ((frame, None), (frame.drop(columns="tags"), frame.tags)):
        found = for_tables().fit(X, y).predict_proba(new[["colour", "d", "c", "b", "a"]])
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_matrix])
def test_a_matrix_of_labels_comes_back_in_its_own_form_and_order(as_matrix, caplog):
    frame = frame_of(write_table, 200)
    X = frame[list("abcd")].to_numpy()
    # More than ten columns, whose numbers sort otherwise as strings; and one that is on no row.
    y = np.hstack([np.zeros((200, 1), dtype=int), *[matrix_of(frame)] * 3])
    model = for_tables().fit(as_matrix(X), as_matrix(y))
    predicted = model.predict(as_matrix(X))
    assert sparse.issparse(predicted) == (as_matrix is not np.asarray)
    assert model.classes_.tolist() == list(range(13)) and "are on no row" in caplog.text
    assert f1_score(y, predicted, average="micro") > 0.7 and not model.predict_proba(X)[:, 0].any()


@pytest.mark.slow
def test_images_are_taken_as_paths_and_as_pixels():
    from PIL import Image

    frame = frame_of(write_images, 20)
    small = {
        **ON_CPU,
        "model.encoder": {"class_path": "SmallCNN", "size": 12, "width": 2},
        "data.num_workers": 0,
    }
    model = MultiLabelClassifier("image", small | {"trainer.max_epochs": 1}, progress_bar=False)
    pixels = np.stack([np.asarray(Image.open(path)) for path in frame.image])
    by_path = clone(model).fit(list(frame.image), lists_of(frame)).predict_proba(frame.image)
    np.testing.assert_allclose(model.fit(pixels, lists_of(frame)).predict_proba(pixels), by_path, atol=1e-5)


@pytest.mark.slow
def test_a_grid_search_over_a_pipeline_sets_single_overrides():
    frame = frame_of(write_texts)
    pipeline = make_pipeline(TfidfVectorizer(min_df=2), for_tables())
    grid = {"multilabelclassifier__model__optimizer__lr": np.array([1e-9, 0.3])}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="average_precision", error_score="raise")
    worse, better = search.fit(frame.text, matrix_of(frame)).cv_results_["mean_test_score"]
    assert better > worse + 0.2
    assert search.best_estimator_[-1].model_.config["model"]["optimizer"]["lr"] == 0.3


def test_scores_of_two_labels_whose_columns_are_in_any_order():
    frame = frame_of(write_table)
    X, y = frame[list("abcd")], pd.DataFrame(np.asarray(matrix_of(frame))[:, :2])
    model = for_tables(threshold_folds=0).fit(X, y)
    assert model.score(X, y[[1, 0]]) == model.score(X, y) > model.score(X, y[[1, 0]].to_numpy())
    expected = average_precision_score(y, model.predict_proba(X))
    assert get_scorer("average_precision")(model, X, y) == pytest.approx(expected)
    with_unknown = pd.concat([y, pd.Series(np.nan, y.index, name=2)], axis=1)
    assert model.score(X, with_unknown) == accuracy_score(y, model.predict(X))


@pytest.mark.slow
def test_label_lists_can_be_cross_validated():
    frame = frame_of(write_texts)
    model = make_pipeline(TfidfVectorizer(min_df=2), for_tables().set_params(overrides__threshold_folds=0))
    by_lists = cross_val_score(model, frame.text, lists_of(frame), cv=KFold(2), error_score="raise")
    assert by_lists.tolist() == cross_val_score(model, frame.text, matrix_of(frame), cv=2).tolist()


@pytest.mark.parametrize(
    ("y", "classes", "known"),
    [
        ([["b"], ["a", "b"], []], ["a", "b"], [[0, 1], [1, 1], [0, 0]]),
        (["b", "a|b", None], ["a", "b"], [[0, 1], [1, 1], [0, 0]]),
        (["['b']", "['a', 'b']", "[]"], ["a", "b"], [[0, 1], [1, 1], [0, 0]]),
        ([[" b"], ["a ", "b"], [""]], ["a", "b"], [[0, 1], [1, 1], [0, 0]]),
        (pd.Series([[0, 1], [1, np.nan]]), [0, 1], [[0, 1], [1, 0]]),
        (["[0, 1, 0]", "[1, 1, 0]", "[0, 0, 1]"], ["0", "1", "2"], [[0, 1, 0], [1, 1, 0], [0, 0, 1]]),
        ([{7}, (7, 10), np.array([], dtype=int)], [7, 10], [[1, 0], [1, 1], [0, 0]]),
        ([[0, 1], [1, np.nan]], [0, 1], [[0, 1], [1, 0]]),
        (pd.DataFrame({"z": [True, False], "a": [1, pd.NA]}), ["z", "a"], [[1, 1], [0, 0]]),
    ],
)
def test_the_forms_of_targets(y, classes, known):
    targets = Targets.of(y)
    assert (targets.classes, targets.known.toarray().tolist()) == (classes, known)
    assert (targets.unknown is not None) == (targets.form != "lists")


@pytest.mark.parametrize(
    ("X", "y", "expected"),
    [
        (["a", "b"], [["x"]], "2 inputs, but targets for 1"),
        ("a text", [["x"]], "Give a list"),
        (["a", None], [["x"], ["y"]], "input 1 is None"),
        (["a", "b"], np.array([[1, -1], [0, 1]]), r"-1 at \[0, 1\]"),
        (["a", "b"], [[0.5, 1], [0, 1]], r"0.5 at \[0, 0\]"),
        (["a", "b"], [3, 4], "row 0 is 3"),
        (["a", "b"], None, "requires y"),
        ([[1.0, np.inf]], [["x"]], "infinity"),
    ],
)
def test_bad_data_is_named(X, y, expected):
    with pytest.raises(InputError, match=expected):
        MultiLabelClassifier().fit(X, y)


@pytest.mark.slow
def test_scikit_learns_own_checks():
    # These give one class for each row, or a matrix with values other than 0 and 1.
    not_multi_label = """
        classifier_data_not_an_array classifier_not_supporting_multiclass classifiers_classes
        classifiers_one_label classifiers_regression_target classifiers_train complex_data
        decision_proba_consistency estimator_sparse_array estimator_sparse_matrix estimators_dtypes
        fit2d_1feature
    """
    expected = {f"check_{name}": "its targets are not multi-label" for name in not_multi_label.split()}
    expected["check_classifier_multioutput"] = "it takes the thresholds to be 0.5"
    model = for_tables(**{"trainer.max_epochs": 2})
    results = check_estimator(model, expected_failed_checks=expected, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) >= 40


def test_a_data_module_of_rows_in_memory():
    frame, new = frame_of(write_table), frame_of(write_table, 20, seed=1)
    X, new_X = frame[list("abcd")].to_numpy(), new[list("abcd")].to_numpy()
    task = TableTask(FeatureEncoder(), optimizer=lambda groups: torch.optim.AdamW(groups, lr=0.3))
    trainer = Trainer(accelerator="cpu", max_epochs=3)
    trainer.fit(task, InMemory(X, matrix_of(frame), label_names=sorted(LABELS), batch_size=16))
    (metrics,) = trainer.test(task, InMemory(test=(new_X, lists_of(new))))
    logits = torch.cat(trainer.predict(task, InMemory(predict=new_X)))
    assert metrics["test/micro_f1"] == pytest.approx(
        f1_score(matrix_of(new), logits.numpy() > 0, average="micro")
    )
    assert metrics["test/map"] > 0.9


@pytest.mark.slow
def test_a_frame_stands_in_for_each_file(trained, tmp_path):
    recipe = write_recipe(tmp_path, "table", trainer__max_epochs=5)
    frames = {split: pd.read_csv(f"{split}.csv", dtype={"tags": str}) for split in ("train", "val", "test")}
    fit([recipe, {"data": frames}], ["--run_dir", "run"])
    np.testing.assert_allclose(logits_of(Path("run")), logits_of(trained("table")), atol=1e-5)
    evaluate_checkpoint("test", "run/best.ckpt", [{"data.test": frames["test"]}], ["--run_dir", "again"])
    np.testing.assert_allclose(logits_of(Path("again")), logits_of(Path("run")), atol=1e-5)
    predict_file("run/best.ckpt", [{"data.predict": frames["test"]}])
    assert len(read_csv("predictions.csv")) == 19


def test_the_predictor_finds_a_frames_columns_as_training_did(trained):
    folder = trained("text")
    frame = pd.read_csv(folder.parent / "test.csv").assign(
        remark="a much longer text, which is not the input " * 3
    )
    predictor = Predictor.load(folder / "best.ckpt")
    np.testing.assert_allclose(predictor.logits(frame), logits_of(folder), atol=1e-5)
    assert predictor.predict(frame[:0]) == []


def test_a_frames_rows_stay_beside_their_targets():
    frame = frame_of(write_texts).assign(selected=lambda frame: frame.index % 2)
    frame = pd.concat([frame, frame[:20]], ignore_index=True)
    rows = InMemory(frame.drop(columns="tags"), lists_of(frame)).train
    assert rows.inputs == frame.text.tolist() and np.array_equal(rows.targets.toarray(), matrix_of(frame))
    with pytest.raises(InputError, match="label_aliases"):
        InMemory(frame.text, lists_of(frame), label_aliases="aliases.yaml")
