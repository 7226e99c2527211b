"""Secrets are planted in the training rows, and looked for in every byte and array that is shipped."""

import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from starlette.testclient import TestClient

from slp_lightning import MultiLabelClassifier, Predictor, finish, keep_rows
from slp_lightning.data.memory import InMemory
from slp_lightning.errors import InputError
from slp_lightning.inference.batch import read_chunks
from slp_lightning.inference.export import export
from slp_lightning.models.encoders import FeatureEncoder
from slp_lightning.models.heads import LIFT
from slp_lightning.preprocessing.inputs import FeatureTable, row_digests, short_digests
from slp_lightning.runs.fit import fit
from slp_lightning.runtime import Model
from slp_lightning.runtime.options import ServeOptions
from slp_lightning.runtime.server import create_app
from slp_lightning.utils.matrices import dense, unit_rows
from tests.reranking.topics import topic_rows
from tests.runs.support import (
    QUIET,
    read_csv,
    refusal,
    run,
    write_csv,
    write_images,
    write_table,
    write_transformer,
    write_vision_transformer,
)

FOLDER, ID, CATEGORY, NUMBER = "wardfolder", "mrnq", "huntingtons", 48271.375
NAME, EMAIL, CARD = "Wojciechowska", "jqxwyj@wyxqjy.example", "4929718356207743"
SECRETS = [FOLDER, ID, CATEGORY, "48271.3", "wojc", "jqxw", "wyxq", CARD, "92971"]
QUICK = QUIET | {"threshold_folds": 2, "trainer.max_epochs": 2}
# So poor that the reranker is kept.
POOR = {"model.optimizer.lr": 1e-6}
LONE_TEXT = f"{EMAIL} {topic_rows(1, 5, 5)[0][0]}"


def texts():
    """The name is on two rows, the address on a label's only row, and the card on copies of one row."""
    rows = [[text, "|".join(tags)] for text, tags in topic_rows(90, 0, 5)]
    rows += [[f"{NAME} {text}", tags] for text, tags in rows[:2]] + [[LONE_TEXT, "lone"]]
    copied = f"{rows[2][0]} {CARD}"
    rows += [[copy, "copied"] for copy in (copied, copied, copied.upper(), f"{copied} ")]
    rows += [[f"{ticket}: {copied}", "copied"] for ticket in (4711, 4712)]
    return ["text", "tags"], rows


def table():
    header, *rows = (line.split(",") for line in write_table(Path("plain.csv"), 90).read_text().split())
    rows = [[0, *row] for row in rows]
    rows[0][0], rows[0][-2], rows[0][-1] = NUMBER, CATEGORY, "lone"
    return ["dose", *header], rows + [rows[0]] * 3


def images():
    rows = [list(row.values()) for row in read_csv(write_images(Path(FOLDER, "plain.csv"), 60))]
    return ["image", "tags"], [[rows[0][0], "lone"], *rows[1:]]


def train(recipe, rows, *settings):
    Path(FOLDER).mkdir(exist_ok=True)
    header, rows = rows()
    path = write_csv(f"{FOLDER}/a.csv", ["id", *header], [[f"{ID}{at}", *row] for at, row in enumerate(rows)])
    data = {"data": {"train": path, "test_fraction": 0}}
    return fit([f"configs/{recipe}.yaml", QUICK, data, *settings], ["--run_dir", f"{FOLDER}/run"])


def arrays_in(value):
    if isinstance(value, torch.Tensor):
        yield value.numpy()
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)


def leaks(*paths):
    found = set()
    for file in (file for path in map(Path, paths) for file in [path, *path.rglob("*")] if file.is_file()):
        content = file.read_bytes().lower()
        found |= {secret for secret in [*SECRETS, str(Path.cwd()).lower()] if secret.encode() in content}
        if np.float32(NUMBER).tobytes().lower() in content:
            found.add("number")
        if short_digests(row_digests([LONE_TEXT], "text")).tobytes().lower() in content:
            found.add("digest")
    return found


def nearest_stored_vector(result):
    """The highest cosine of a training row's vector with any row or column of the checkpoint's arrays."""
    predictor = Predictor.load(result.files["model"])
    (chunk,) = read_chunks(predictor, f"{FOLDER}/a.csv", None, 128)
    scorer = predictor.model.scorer
    vectors = dense(scorer.views(scorer.prepare(chunk.inputs).take(np.arange(50))).spaces["features"])
    stage = torch.load(result.files["model"])["scorer"]["stage"]
    matrices = [one for array in arrays_in(stage) if array.ndim == 2 for one in (array, array.T)]
    return max((unit_rows(one) @ vectors.T).max() for one in matrices if one.shape[1] == vectors.shape[1])


@pytest.mark.parametrize("recipe", ["auto/text", "auto/many_labels", "text_fast", "text_hybrid", "text"])
def test_a_text_model_ships_no_secret(recipe):
    option = {"text": "name", "text_hybrid": "sentence_encoder"}.get(recipe)
    settings = {f"model.encoder.{option}": str(write_transformer(Path(FOLDER, "bert")))} if option else {}
    result = train(recipe, texts, settings)
    shipped = [result.files["model"]]
    if not option:
        export(shipped[0], "exported")
        run("thresholds", "--ckpt_path", shipped[0], "--output", "other.ckpt", "--thresholds", "Fixed")
        shipped += ["exported", "other.ckpt"]
    assert not leaks(*shipped)
    assert ("fewer than three different training rows have" in "".join(result.notes)) == (recipe != "text")

    # Nor can the common words of a label's only row be read from that label's weights.
    model = Predictor.load(shipped[0]).model
    rare = [model.label_names.index(name) for name in ("lone", "copied")]
    stored = [weights for name, weights in model.scorer.state_dict().items() if name.endswith("head.weight")]
    if recipe.startswith("auto"):
        words = list(model.scorer.terms.words.columns)
        assert words == sorted(words) and "lone" in words
        for source in model.scorer.stage.sources:
            stored += [*getattr(source, "centroids", {}).values(), *getattr(source, "weights", {}).values()]
    assert bool(stored) == (recipe != "text")
    assert all(abs(one).sum() > 0 == abs(one[:, rare]).sum() for one in stored)


@pytest.mark.parametrize("scaling", ["standard", "min_max"])
def test_a_table_model_ships_no_secret(scaling):
    result = train("auto/table", table, POOR, {"model.encoder.scaling": scaling})
    if scaling == "min_max":
        export(result.files["model"], "exported")
    assert not leaks(result.files["model"], "exported") and "1 categories" in "".join(result.notes)
    assert nearest_stored_vector(result) < 0.9999
    assets = Predictor.load(result.files["model"]).model.scorer.network.encoder.assets()
    assert (assets["fill"][0], assets["offset"][0], assets["scale"][0]) == pytest.approx((0, 0, 2**16))


def test_an_image_model_ships_no_secret():
    Path(FOLDER).mkdir()
    encoder = {"model.encoder": {"name": str(write_vision_transformer(Path(FOLDER, "dino"))), "size": 14}}
    result = train("auto/image", images, POOR, encoder)
    assert not leaks(result.files["model"])
    neighbours = Predictor.load(result.files["model"]).model.scorer.stage.sources[1]
    assert neighbours.indexes["features"].shape[1] == 60 // 3


def test_with_keep_rows_the_secrets_are_found_and_export_and_the_server_know(capsys):
    result = train("auto/many_labels", texts, {"keep_rows": True})
    assert leaks(result.files["model"]) >= {FOLDER, ID, "wojc", "jqxw", CARD, "digest"}
    assert "--keep_rows" in export(result.files["model"], "exported").notes[-1]
    for shows in (False, True):
        client = TestClient(create_app(Model("exported"), ServeOptions(show_training_ids=shows)))
        answer = client.post("/predict", json={"input": texts()[1][0][0], "explain": True})
        assert "explanations" in answer.text and (ID in answer.text) == shows


def test_with_keep_rows_a_table_holds_its_rows_and_cannot_start_a_model_without(capsys):
    result = train("auto/table", table, POOR, {"keep_rows": True, "model.encoder.scaling": "min_max"})
    assert CATEGORY in leaks(result.files["model"]) and nearest_stored_vector(result) > 0.9999
    options = ["--data.train", f"{FOLDER}/a.csv", "--model.init_from", result.files["model"]]
    assert "--keep_rows true" in refusal(capsys, "fit", "-c", "configs/table.yaml", *options)


def test_a_text_model_does_not_inherit_rare_words():
    old = shutil.move(train("text_fast", texts, {"keep_rows": True}).files["model"].parent, "old")
    new = train("text_fast", texts, {"model.init_from": f"{old}/best.ckpt"}).files["model"]
    model = Predictor.load(new).model
    assert not leaks(new) and not model.scorer.head.weight[:, model.label_names.index("lone")].any()


def test_a_new_label_with_one_example_does_not_store_it():
    extra = write_csv("extra.csv", ["id", "text", "tags"], [["x", topic_rows(1, 9, 5)[0][0], "late"]])
    result = train("auto/many_labels", texts, {"data.extra": extra})
    prototypes = Predictor.load(result.files["model"]).model.scorer.stage.new_labels.prototypes
    assert [dense(centroid).any() for centroid in prototypes.centroids.values()] == [False]


def test_the_run_folder_knows_the_rows_and_a_model_alone_says_that_it_does_not(capsys, caplog):
    model = train("text_fast", texts, {"data.test_fraction": 0.2}).files["model"]
    run("test", "--ckpt_path", model, "--run_dir", "again")
    assert "no .private file" not in caplog.text
    # The private file of another model is not taken for its own.
    shutil.copy(model, "alone.ckpt")
    torch.save({"key": "another", "entries": [(("num_rows",), 0)]}, "alone.ckpt.private")
    assert "--data.test FILE" in refusal(capsys, "test", "--ckpt_path", "alone.ckpt")
    options = ["--data.train", f"{FOLDER}/a.csv", "--data.keep_splits_of", "alone.ckpt"]
    assert "alone.ckpt.private" in refusal(capsys, "fit", *options)
    run("test", "--ckpt_path", "alone.ckpt", "--data.test", f"{FOLDER}/a.csv", "--run_dir", "alone")
    assert "no .private file" in capsys.readouterr().err + caplog.text
    assert json.loads(Path("alone/metrics.json").read_text())["test/map"] > 0


def test_models_saved_from_python_ship_no_secret():
    inputs, tags = zip(*texts()[1], strict=True)
    settings = QUICK | {"trainer.default_root_dir": str(Path(FOLDER).absolute())}
    MultiLabelClassifier("text_fast", settings, progress_bar=False).fit(inputs, tags).save("estimator.ckpt")
    finish("estimator.ckpt", InMemory(inputs, tags)).save("finished.ckpt")
    assert not leaks("estimator.ckpt", "finished.ckpt")


@pytest.mark.parametrize("keeps", [False, True])
def test_lifts_centres_and_a_columns_extremes_are_rows_only_if_rows_are_kept(keeps):
    features = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    head, encoder = LIFT(ratio=0.5), FeatureEncoder("min_max")
    head.build(3, 2)
    with keep_rows(keeps):
        head.fit(features, np.arange(40)[:, None] < [1, 20], None)
        encoder.setup(FeatureTable(features, ["a", "b", "c"]))
    distances = np.linalg.norm((head.centres + head.origin).numpy()[:, None] - features, axis=2)
    assert (distances.min() < 1e-5) == keeps == np.isin(encoder.offset, features).any()


def test_a_table_with_nothing_that_may_be_stored_is_refused():
    copies = FeatureTable(np.array([[0], [1]] * 9, dtype=np.float32), ["ward"], {"ward": ["a", "b"]})
    with pytest.raises(InputError, match="--keep_rows"):
        FeatureEncoder().setup(copies)


@pytest.mark.parametrize("recipe", ["auto/text", "auto/many_labels"])
def test_a_pickled_estimator_holds_nothing_by_row_but_the_hashes(recipe):
    class Shapes(pickle.Pickler):
        def persistent_id(self, value):
            if (isinstance(value, np.ndarray) or sparse.issparse(value)) and num_rows in value.shape:
                by_row.append(value)

    rows, by_row = texts()[1], []
    model = MultiLabelClassifier(recipe, QUICK | (POOR if recipe == "auto/text" else {}), progress_bar=False)
    num_rows = model.fit(*zip(*rows, strict=True)).model_.num_rows
    Shapes(content := io.BytesIO()).dump(model)
    assert model.model_.scorer.stage.sources and all(one is model.model_.trained_rows for one in by_row)
    assert not [secret for secret in SECRETS if secret.encode() in content.getvalue().lower()]
