"""Label names as evidence on images, with tiny image-text models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import sparse
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from torch.nn.functional import normalize

from slp_lightning import Predictor
from slp_lightning.data.formats import Rows
from slp_lightning.errors import InputError
from slp_lightning.inference.export import export
from slp_lightning.models.encoders import FeatureEncoder, ImageTextEncoder, SmallCNN
from slp_lightning.models.image_names import ImageNameEvidence, fit_match_weights
from slp_lightning.models.name_evidence import NameEvidence
from slp_lightning.preprocessing.inputs import Meaning
from slp_lightning.runs.auto import should_read_names
from slp_lightning.runs.fit import fit
from slp_lightning.runtime import Model
from slp_lightning.tasks import ImageTask, TableTask
from tests.recipes.image_text_model import write_image_text_model
from tests.runs.support import (
    QUIET,
    state_of,
    write_csv,
    write_vision_transformer,
)

NAMES = ["billing", "login", "refund", "zebra"]
PIXELS = np.random.default_rng(0).integers(256, size=(160, 2, 2, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
STORED = Path(__file__).parents[1] / "compatibility"


def reference(folder, phrases):
    """transformers' own model, and its output for `PIXELS` and these phrases."""
    from tokenizers import Tokenizer
    from transformers import AutoModel

    ids = [one.ids for one in Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(phrases)]
    padded = torch.tensor([[*one, *[1] * (10 - len(one))] for one in ids])
    model, pixels = AutoModel.from_pretrained(folder), torch.tensor(PIXELS).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        return model, model(input_ids=padded, pixel_values=pixels)


@pytest.mark.parametrize("kind", ["siglip", "clip"])
@torch.no_grad()
def test_the_embeddings_are_the_models_own(kind):
    folder = write_image_text_model(Path(kind), kind)
    phrases = ["a photo of a login.", "a photo of a zebra.", "a photo of a refund.", "billing", "a photo."]
    model, expected = reference(folder, phrases)
    encoder, rebuilt, evidence = (
        ImageTextEncoder(kind, grid=2),
        ImageTextEncoder(kind, 2),
        ImageNameEvidence(),
    )
    encoder.setup([])
    evidence.setup(encoder, [], {"Login": Meaning(), "zebra": Meaning("Billing", ("refund",))}, np.ones(2))
    rebuilt.restore(encoder.assets())
    rebuilt.load_state_dict(encoder.state_dict())

    tokens, texts = rebuilt.eval()(torch.tensor(PIXELS).permute(0, 3, 1, 2)), expected.text_embeds
    torch.testing.assert_close(normalize(tokens[:, 0]), expected.image_embeds, atol=1e-4, rtol=0)
    means = normalize(torch.stack([texts[0], texts[1:4].mean(0), texts[4]]))
    torch.testing.assert_close(evidence.label_vectors, means)
    assert tokens.shape[1] == {"siglip": 5, "clip": 1}[kind]
    if kind == "siglip":
        top_right = expected.vision_model_output.last_hidden_state[:, [2, 3, 6, 7]]
        torch.testing.assert_close(tokens[:, 2], model.vision_model.head(top_right), atol=1e-4, rtol=0)


def test_trust_finds_the_weights_and_the_name_that_says_nothing(caplog):
    rng = np.random.default_rng(0)
    matches = rng.normal(size=(2000, 2, 8))
    targets = rng.random((2000, 8)) < expit(2 * matches[:, 0] * (np.arange(8) != 0) - 3)
    known = np.ones_like(targets)
    known[:, 7] = False
    weights = fit_match_weights(5 * matches + 1, targets, known)[0] * 5
    np.testing.assert_allclose(weights[0, 1:], 2, atol=0.45)
    assert weights[0, 0] < 0.3 and weights[1].max() < 0.15

    with caplog.at_level("INFO", "slp_lightning"):
        by_chance, _ = fit_match_weights(matches, rng.permutation(targets), known)
    assert not by_chance[:, :7].any() and by_chance[:, 7].all()
    assert "no better than chance" in caplog.text


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run of `auto` on images that are labelled as the model sees them. No row has `zebra`."""
    folder = tmp_path_factory.mktemp("names")
    model = write_image_text_model(folder / "siglip")
    phrases = [*(f"a photo of a {name}." for name in NAMES), "a photo."]
    similarities = reference(model, phrases)[1].logits_per_image.numpy()
    leads = (similarities - similarities.mean(1, keepdims=True))[:, :-1]
    truth = leads > np.quantile(leads, 0.75, axis=0)
    for row in range(60):
        Image.fromarray(PIXELS[row]).save(folder / f"{row}.png")
    rows = [[f"{row}.png", "|".join(np.array(NAMES[:3])[truth[row, :3]])] for row in range(60)]
    (folder / "labels.yaml").write_text("zebra:\n")
    data = {
        "train": write_csv(folder / "train.csv", ["image", "tags"], rows),
        "labels": folder / "labels.yaml",
    }
    settings = {"data": {key: str(path) for key, path in data.items()}, "trainer.max_epochs": 1}
    options = ["--model.encoder.name", str(model), "--threshold_folds", "2", "--run_dir", str(folder / "run")]
    fit(["configs/auto.yaml", QUIET, settings], options)
    return folder, truth


def test_names_rank_images_with_no_text_tower_even_for_a_label_with_no_row(trained):
    folder, truth = trained
    (folder / "siglip").rename(folder / "gone")
    try:
        predictor = Predictor.load(folder / "run/best.ckpt")
        logits = predictor.logits(list(PIXELS[60:]))
    finally:
        (folder / "gone").rename(folder / "siglip")
    assert predictor.label_names == NAMES and predictor.unproven_labels == ["zebra"]
    assert roc_auc_score(truth[60:], logits, average=None).min() > 0.75
    assert not [key for key in state_of(folder / "run/best.ckpt") if "token_embedding" in key]


def test_a_task_comes_back_from_the_last_epoch_with_its_trust(trained):
    last, best = (
        ImageTask.load_from_checkpoint(trained[0] / f"run/{name}.ckpt") for name in ("last", "best")
    )
    assert last.scorer.name_evidence.weights.any()
    torch.testing.assert_close(last.scorer.state_dict(), best.scorer.state_dict())


@pytest.mark.slow
def test_the_export_is_one_graph_that_takes_pixels(trained):
    from onnxruntime import InferenceSession

    assert not export(trained[0] / "run/best.ckpt", "onnx").notes
    assert json.loads(Path("onnx/model.json").read_text())["inputs"] == {"pixels": "uint8"}
    expected = Predictor.load(trained[0] / "run/best.ckpt").logits(list(PIXELS[:5]))
    pixels = np.ascontiguousarray(PIXELS[:5].transpose(0, 3, 1, 2))
    (logits,) = InferenceSession("onnx/model.onnx").run(["logits"], {"pixels": pixels})
    np.testing.assert_allclose(logits, expected, atol=1e-3)
    np.testing.assert_allclose(Model("onnx").logits(list(PIXELS[:5])), expected, atol=1e-3)


@pytest.mark.slow
def test_with_no_new_label_auto_reranks_and_the_export_agrees(trained):
    folder = trained[0]
    options = ["--data.train", str(folder / "train.csv"), "--model.encoder.name", str(folder / "siglip")]
    result = fit(["configs/auto.yaml", QUIET, {"trainer.max_epochs": 1}], [*options, "--run_dir", "run"])
    assert "configs/auto/image_names.yaml" in result.notes[0]
    export(Path("run/best.ckpt"), "onnx")
    expected = Predictor.load("run/best.ckpt").logits(list(PIXELS[60:]))
    assert roc_auc_score(trained[1][60:, :3], expected) > 0.75
    np.testing.assert_allclose(Model("onnx").logits(list(PIXELS[60:])), expected, atol=1e-2)


def images_of(*names, **fields):
    return Rows(
        kind="image",
        inputs=[],
        ids=[],
        label_names=list(names),
        targets=sparse.csr_array((0, len(names))),
        **fields,
    )


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (images_of("cat", "traffic_light", "tv"), [], True),
        (images_of("label_1", "label_2", "label_3"), [], False),
        (images_of("猫", "狗"), [], False),
        (images_of("c1", "c2", meanings={"c1": Meaning("a cat"), "c2": Meaning("", ("dog",))}), [], True),
        (images_of("c1", "c2", "cat", layout={"new_labels": ["cat"]}), [], True),
        (images_of("cat", "dog"), ["--model.name_evidence", "null"], False),
        (images_of("c1", "c2"), ["--model.name_evidence.descriptions=labels.yaml"], True),
        (images_of("cat", "dog"), ["--model.encoder.grid", "4", "--model.optimizer.lr", "0.1"], True),
        (images_of("cat", "dog"), ["--model.encoder.size", "448"], False),
        (images_of("cat", "dog"), ["--model.encoder", "TimmEncoder"], False),
        (images_of("cat", "dog"), ["--model.init_from", f"{STORED}/format_1/image/best.ckpt"], False),
        (images_of("c1", "c2"), ["--model.init_from", f"{STORED}/format_2/image_names/best.ckpt"], True),
    ],
)
def test_auto_reads_names_that_are_words_unless_the_options_say_otherwise(rows, options, expected):
    assert should_read_names(rows, {}, options) == expected


def test_models_that_cannot_read_names_are_refused():
    with pytest.raises(InputError, match="configs/image_names"):
        ImageTask(SmallCNN(), name_evidence=NameEvidence())
    with pytest.raises(InputError, match="texts and images"):
        TableTask(FeatureEncoder(), name_evidence=NameEvidence())
    dino = str(write_vision_transformer(Path("dino")))
    assert not should_read_names(images_of("cat", "dog"), {"model": {"encoder": {"name": dino}}}, [])
    with pytest.raises(InputError, match="needs a whole SigLIP or CLIP"):
        ImageTextEncoder(dino).setup([])
    (write_image_text_model(Path("siglip")) / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        ImageTextEncoder("siglip").text_tower()
