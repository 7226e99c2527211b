"""An exported folder gives what its checkpoint gives, without torch."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from onnxruntime import InferenceSession
from PIL import Image
from tokenizers import Tokenizer

from slp_lightning import Predictor
from slp_lightning.errors import InputError
from slp_lightning.inference.batch import Labeller
from slp_lightning.inference.export import export
from slp_lightning.runtime import Model
from slp_lightning.runtime.model import disagreements
from slp_lightning.runtime.scorers import Reranked
from tests.runs.support import read_csv, refusal, run, write_csv

QUICK = ["auto", "many_labels", "text_fast"]
SLOW = ["text_hybrid", "text", "unlike_members", "reranked_hybrid", "reranked_with_encoder"]
SLOW += ["table_ensemble", "table_reranked", "image", "image_reranked"]

# Any import that the folder's requirements do not provide fails, as it would on a machine with only those.
ALONE = """
import json, sys

allowed = {line.partition("==")[0].replace("pillow", "PIL") for line in open("requirements.txt")}

class OnlyRequirements:
    def find_spec(self, name, path, target=None):
        is_pythons = name in sys.stdlib_module_names or name.startswith("_")
        if path is None and not is_pythons and name not in {"slp_runtime", *allowed}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, OnlyRequirements())
from slp_runtime import Model

model, inputs = Model("."), json.load(sys.stdin)
model.explain(inputs[:1], min_probability=0.01)
json.dump(model.predict(inputs, batch_size=7), sys.stdout)
"""


def python(folder, *args, stdin=""):
    command = [sys.executable, "-E", "-B", *args]
    return subprocess.run(command, cwd=folder, input=stdin, capture_output=True, text=True)


def assert_same_records(records, expected):
    assert [sorted(one["labels"]) for one in records] == [sorted(one["labels"]) for one in expected]
    for record, other in zip(records, expected, strict=True):
        assert record["scores"] == pytest.approx(other["scores"], abs=1e-4)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_the_folder_alone_gives_the_predictors_records(shipped, name):
    checkpoint, folder, inputs = shipped(name)
    shutil.copytree(folder, "moved")
    done = python("moved", "-c", ALONE, stdin=json.dumps(inputs, default=str))
    assert done.returncode == 0, done.stderr
    expected = Predictor.load(checkpoint).predict(inputs)
    assert any(record.labels for record in expected)
    assert_same_records(json.loads(done.stdout), expected)
    is_reranked = "reranked" in name or name in ("auto", "many_labels")
    assert isinstance(Model(folder).contents.scorer, Reranked) == is_reranked
    is_one_graph = not is_reranked and name not in ("text_hybrid", "unlike_members")
    assert (folder / "model.onnx").exists() == (folder / "model.json").exists() == is_one_graph
    for path in folder.rglob("*.*"):
        for name in (Path(__file__).parents[2], sys.prefix, folder.parent):
            assert str(name).encode() not in path.read_bytes(), f"{path.name} names a folder of this machine"


def test_the_folder_alone_labels_files_as_its_checkpoint_does(shipped):
    checkpoint, folder, inputs = shipped("auto")
    shutil.copytree(folder, "moved")
    for part in range(2):
        write_csv(f"part{part}.csv", ["note", "text"], enumerate(inputs[part::2]))
    options = ["--keep_columns", "note", "--review_above", "0.2", "--data.id_column", "note"]
    run("predict", "--ckpt_path", checkpoint, "--data.predict", "part*.csv", *options)
    code = (
        ALONE.partition("from slp_runtime")[0]
        + "import runpy; runpy.run_module('slp_runtime', None, '__main__')"
    )
    command = ["predict", "--data.predict", "../part*.csv", *options]
    assert "pip install -r" in python("moved", "-c", code, *command).stderr
    readers = re.findall(
        r"^[\w-]+", Path("moved/slp_runtime/requirements-predict.txt").read_text(), re.MULTILINE
    )
    modules = [name.removeprefix("python-").replace("-", "_").replace("pyyaml", "yaml") for name in readers]
    # The last four come with xopen and dateutil.
    code = code.replace("*allowed", f"*allowed, *{modules}, 'isal', 'zlib_ng', 'backports', 'six'")
    done = python("moved", "-c", code, *command)
    assert done.returncode == 0, done.stderr
    assert Path("moved/predictions.csv").read_bytes() == Path("predictions.csv").read_bytes()


def graph_inputs(folder, settings, inputs):
    """What docs/shipping.md tells a program in another language to do."""
    if "pad_id" in settings:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.enable_padding(pad_id=settings["pad_id"])
        rows = tokenizer.encode_batch([settings["prompt"] + text for text in inputs])
        return {"input_ids": [r.ids for r in rows], "attention_mask": [r.attention_mask for r in rows]}
    if "size" in settings:
        size, resample = [settings["size"]] * 2, Image.Resampling[settings["interpolation"].upper()]
        return {"pixels": [np.transpose(Image.open(x).resize(size, resample), (2, 0, 1)) for x in inputs]}
    codes, names = settings["categories"], settings["columns"]
    return {
        "features": [
            [codes[n].index(row[n]) if n in codes else float(row[n]) for n in names] for row in inputs
        ]
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text", "image", "table_ensemble"])
def test_the_one_graph_and_its_description_are_enough(shipped, name):
    checkpoint, folder, inputs = shipped(name)
    described, predictor = json.loads((folder / "model.json").read_text()), Predictor.load(checkpoint)
    assert described["label_names"] == predictor.label_names
    session = InferenceSession(folder / "model.onnx")
    for batch in (inputs[1:2], inputs[1:20]):
        arrays = graph_inputs(folder, described["preprocessing"], batch)
        feed = {key: np.array(values, dtype=described["inputs"][key]) for key, values in arrays.items()}
        (logits, probs), (expected, predicted) = (
            session.run(["logits", "probs"], feed),
            predictor.decide(batch),
        )
        np.testing.assert_allclose(logits, predictor.logits(batch), atol=1e-4)
        np.testing.assert_allclose(probs, expected, atol=1e-4)
        np.testing.assert_array_equal(logits > described["logit_thresholds"], predicted)


def test_the_copied_code_imports_nothing_that_was_left_behind(shipped):
    folder = shipped("auto")[1]
    code = "".join(path.read_text(encoding="utf-8") for path in folder.rglob("*.py"))
    assert not re.search(r"^\s*(from|import) (slp_lightning|torch|lightning)\b", code, re.MULTILINE)
    modules = [folder / name.replace(".", "/") for name in re.findall(r"from (slp_runtime\S*) import", code)]
    assert (
        modules and [one for one in modules if not (one.is_dir() or one.with_suffix(".py").is_file())] == []
    )


def test_an_export_suggests_and_decides_as_its_checkpoint_does(shipped):
    checkpoint, folder, inputs = shipped("many_labels")
    models = Model(folder), Predictor.load(checkpoint)
    ours, theirs = (
        [(r.suggested, r.needs_review) for r in m.predict(inputs, review_above=0.05)] for m in models
    )
    assert ours == theirs and any(suggested for suggested, _ in ours)
    np.testing.assert_array_equal(*(model.decide(inputs)[1] for model in models))


@pytest.mark.parametrize("name", ["kept_rows", pytest.param("table_reranked", marks=pytest.mark.slow)])
def test_an_export_gives_its_checkpoints_reasons(shipped, name):
    checkpoint, folder, inputs = shipped(name)
    ours, theirs = (
        [why for record in model.explain(inputs[:4]) for why in record.explanations.values()]
        for model in (Model(folder), Predictor.load(checkpoint))
    )
    assert any(why["similar_rows"] for why in theirs)
    for why, wanted in zip(ours, theirs, strict=True):
        assert (why["name_match"], why["similar_rows"]) == (wanted["name_match"], wanted["similar_rows"])
        assert why["evidence"][0] == pytest.approx(wanted["evidence"][0], abs=0.002)


def test_a_model_of_many_labels_lists_each_rows_best(shipped):
    _, folder, inputs = shipped("many_labels")
    model = Model(folder)
    (record,), (logits,) = model.predict(inputs[:1]), model.logits(inputs[:1])
    best = np.argsort(-logits, kind="stable")[:64]
    assert len(logits) > 256 and record.scores.keys() == {model.label_names[label] for label in best}


def test_a_cut_replaces_the_thresholds_and_a_blank_text_still_gets_no_label(shipped, caplog):
    _, folder, inputs = shipped("auto")
    record, blank, unknown = Model(folder).predict([inputs[0], " ", "qqqq"], min_probability=0.001)
    wanted = [name for name, probability in record.scores.items() if probability >= 0.001]
    assert len(wanted) > 2 and record.labels == sorted(wanted, key=record.scores.get, reverse=True)
    assert blank.labels == unknown.labels == [] and max(blank.scores.values()) > 0.001
    assert "2 text(s) are empty" in caplog.text


def test_a_linear_model_needs_only_numpy_and_scipy_and_not_its_graph(shipped):
    shutil.copytree(shipped("text_fast")[1], "copy")
    Path("copy/model.onnx").unlink()
    pins, for_serving = Path("copy/requirements.txt").read_text().split("# Only `serve` needs the rest.\n")
    assert [line.partition("==")[0] for line in pins.split()] == ["numpy", "scipy"]
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert for_serving.splitlines() == project["optional-dependencies"]["serve"]
    assert python("copy", "-m", "slp_runtime").returncode == 0


def test_an_export_refuses_an_empty_path(shipped):
    shutil.copytree(shipped("text_fast")[1], "copy")
    ended = python("copy", "-m", "slp_runtime", "predict", "--data.predict", "")
    assert ended.returncode == 2 and "is empty" in ended.stderr


def test_the_samples_notice_another_result(shipped):
    shutil.copytree(shipped("auto")[1], "copy")
    samples = json.loads(Path("copy/samples.json").read_text())
    scores = samples[1]["output"]["scores"]
    scores[next(iter(scores))] += 0.001
    Path("copy/samples.json").write_text(json.dumps(samples))
    assert disagreements(Path("copy")) == ["A probability of sample 2 is off by 1.0e-03."]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("one text", {}, "takes a list"),
        (["a", 3], {"batch_size": 1}, "input 1 is 3"),
        (["a"], {"batch_size": 0}, "batch_size is 0"),
        (["a"], {"min_probability": 70}, "70"),
    ],
)
def test_bad_input_is_named(shipped, inputs, options, message):
    model = Model(shipped("auto")[1])
    assert model.predict([]) == []
    with pytest.raises(InputError, match=message):
        model.predict(inputs, **options)


@pytest.mark.parametrize("name", ["runtime.json", "runtime.npz"])
def test_a_folder_that_is_cut_short_is_refused(shipped, name):
    path = Path(shutil.copytree(shipped("auto")[1], "copy"), name)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="incomplete or damaged"):
        Model("copy")
    with pytest.raises(InputError, match="Name a folder"):
        Model(".")


def test_an_export_replaces_only_an_export_and_only_when_told(shipped, capsys):
    checkpoint = shipped("auto")[0]
    Path("requirements.txt").write_text("mine")
    files = export(checkpoint, ".").files
    assert Path("requirements.txt").read_text() == "mine" and "numpy" in files["requirements"].read_text()
    assert "--overwrite" in refusal(capsys, "export", "--ckpt_path", checkpoint, "--output", ".")
    Path("model.onnx").write_text("an earlier model's")
    run("export", "--ckpt_path", checkpoint, "--output", ".", "--overwrite")
    assert Path("requirements.txt").read_text() == "mine" and not Path("model.onnx").exists()
    assert not list(Path().glob(".export*")) and Model(".").label_names


@pytest.mark.parametrize(
    "name", ["runtime.model.Path", "runtime.model.save", "cli.Interrupted", "runtime.model.json.X"]
)
def test_a_folder_names_only_the_runtimes_own_classes(name):
    np.savez("runtime.npz")
    Path("runtime.json").write_text(
        json.dumps({"format_version": 1, "content": {"class": name, "state": {}}})
    )
    with pytest.raises(InputError, match="damaged"):
        Model(".")


@pytest.mark.slow
def test_images_and_tables_are_taken_in_every_form(shipped):
    _, folder, paths = shipped("image")
    with Image.open(paths[0]) as image:
        logits = Model(folder).logits([paths[0], str(paths[0]), image, np.array(image)])
    np.testing.assert_allclose(logits, logits[[0] * 4], atol=1e-6)
    run("predict", "--ckpt_path", folder, "--data.predict", paths[0].with_name("1-?.png"), "--top_k", 1)
    stored = pa.record_batch({"image": [path.read_bytes() for path in paths[:10]]})
    (batch,) = Labeller(Model(folder), top_k=1).label_arrow(stored)
    # One at a time, images are decoded without threads.
    best = [max(Model(folder).predict([path])[0].scores.values()) for path in paths[:10]]
    assert [float(row["top_scores"]) for row in read_csv("predictions.csv")] == pytest.approx(best, abs=1e-5)
    assert batch["top_scores"].flatten().to_pylist() == pytest.approx(best, abs=1e-5)
    _, folder, rows = shipped("table_ensemble")
    model = Model(folder)
    lists = [[row[name] for name in model.contents.columns.names] for row in rows]
    np.testing.assert_array_equal(model.logits(lists), model.logits(rows))
    with pytest.raises(InputError, match="Row 41, column 'b'"):
        model.predict([*rows, rows[1] | {"b": "many"}])
