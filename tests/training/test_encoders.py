import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from slp_lightning.errors import InputError
from slp_lightning.models.encoders import ResNet50Encoder, SmallCNN, TimmEncoder, TransformerEncoder
from slp_lightning.models.encoders.cache import FeatureCache, encode
from slp_lightning.utils import logging as progress
from tests.runs.support import write_transformer

TEXTS = ["my invoice " * length for length in (200, 1, 3, 0, 190, 2, 40, 1)]
IMAGES = list(np.random.default_rng(0).integers(256, size=(2, 40, 50, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(write_transformer(tmp_path_factory.mktemp("bert")))


def ready(encoder):
    encoder.setup([])
    return encoder


@pytest.mark.parametrize("pooling", ["mean", "cls", "pooler"])
def test_batches_grouped_by_length_equal_transformers_on_one_text_at_a_time(bert, pooling):
    from transformers import AutoModel, AutoTokenizer

    encoder = ready(TransformerEncoder(bert, max_length=300, pooling=pooling, truncate=True))
    assert encoder.model.training
    batch = encoder.prepare(TEXTS).take(np.arange(len(TEXTS)))
    assert len(batch["groups"]) > 1
    model, tokenizer = AutoModel.from_pretrained(bert), AutoTokenizer.from_pretrained(bert)
    for text, features in zip(TEXTS, encoder.eval()(batch), strict=True):
        output = model(**tokenizer(text, truncation=True, max_length=300, return_tensors="pt"))
        tokens = output.last_hidden_state[0]
        expected = {"mean": tokens.mean(0), "cls": tokens[0], "pooler": output.pooler_output[0]}[pooling]
        torch.testing.assert_close(features, expected)


def test_impossible_encoders_are_refused(bert, tmp_path):
    with pytest.raises(InputError, match="at most 512 tokens"):
        ready(TransformerEncoder(bert, max_length=600))
    with pytest.raises(InputError, match="Could not load"):
        ready(TransformerEncoder(str(tmp_path)))
    with pytest.raises(InputError, match="Did you mean 'resnet50'"):
        ready(TimmEncoder("resnett50"))


def test_the_cache_is_keyed_by_content_preprocessing_and_weights(bert, tmp_path, monkeypatch):
    monkeypatch.setenv("SLP_CACHE_DIR", str(tmp_path))

    def rows_encoded(texts, max_length=16, change_weights=False):
        encoder, seen = ready(TransformerEncoder(bert, max_length, frozen=True)).eval(), []
        if change_weights:
            next(encoder.parameters()).data *= 2
        expected = encode(encoder, texts)
        encoder.register_forward_hook(lambda module, batch, features: seen.append(len(features)))
        torch.testing.assert_close(FeatureCache(encoder).features(texts), expected)
        return sum(seen)

    assert rows_encoded(["help", "my invoice", "help"]) == 2
    assert rows_encoded(["my invoice", "money", "help"]) == 1
    assert rows_encoded(["help"], max_length=8) == 1
    assert rows_encoded(["help"], change_weights=True) == 1
    for shard in tmp_path.glob("features/*/*.npz"):
        shard.write_bytes(shard.read_bytes()[:50])
    assert rows_encoded(["help"]) == 1


def test_encoding_says_how_far_it_has_come(bert, tmp_path, monkeypatch):
    monkeypatch.setenv("SLP_CACHE_DIR", str(tmp_path))
    encoder, said = ready(TransformerEncoder(bert, 16, frozen=True)).eval(), []
    monkeypatch.setattr(progress, "check_deadline", lambda: said.append(progress.stages[-1].text))
    FeatureCache(encoder).features([f"invoice {number}" for number in range(128)])
    assert [text.split(",")[0] for text in said if text.startswith("Encoding:")] == [
        f"Encoding: {share}%" for share in (25, 50, 75)
    ]


def test_a_shard_with_a_flipped_bit_is_encoded_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SLP_CACHE_DIR", str(tmp_path))
    cache = FeatureCache(ready(SmallCNN(size=4, width=1)))
    expected = cache.features(IMAGES[:1])
    (shard,) = cache.folder.glob("*.npz")
    whole = shard.read_bytes()
    for place in range(0, len(whole), 13):
        shard.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        assert torch.equal(cache.features(IMAGES[:1]), expected)
        (shard,) = cache.folder.glob("*.npz")


def test_the_cache_tells_apart_pictures_that_store_the_same_pixels(tmp_path, monkeypatch):
    monkeypatch.setenv("SLP_CACHE_DIR", str(tmp_path))
    red, blue, clear = (Image.new("RGB", (8, 8), colour).quantize() for colour in ("red", "blue", "blue"))
    upright, turned = Image.fromarray(IMAGES[0]), Image.fromarray(IMAGES[0])
    clear.info["transparency"], turned.getexif()[ExifTags.Base.Orientation] = 0, 3
    pictures, encoder = [red, blue, clear, upright, turned], ready(SmallCNN(size=4))
    expected = encode(encoder, pictures)
    assert len(expected.unique(dim=0)) == 5
    torch.testing.assert_close(FeatureCache(encoder).features(pictures), expected)


def test_workers_encode_what_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setenv("SLP_CACHE_DIR", str(tmp_path))
    images = list(np.random.default_rng(0).integers(256, size=(530, 4, 4, 3), dtype=np.uint8))
    encoder = ready(SmallCNN(size=4, width=2))
    alone, encoder.num_workers = encode(encoder, images), 2
    assert torch.equal(FeatureCache(encoder).features(images), alone)
    (tmp_path / "torn.png").write_text("no image")
    with pytest.raises(InputError, match=r"torn\.png") as refusal:
        encode(encoder, [*images[:40], tmp_path / "torn.png"])
    assert "Traceback" not in str(refusal.value)


def test_augmentation_depends_on_the_rows_seed_alone():
    store = ready(TimmEncoder("test_resnet", pretrained=False, size=32)).prepare(IMAGES)
    pair, alone = store.take(np.array([0, 1]), np.array([5, 6])), store.take(np.array([1]), np.array([6]))
    assert torch.equal(pair[1], alone[0])
    assert not torch.equal(alone, store.take(np.array([1]), np.array([7])))


def test_the_papers_resnet_keeps_its_first_stage_and_its_statistics():
    encoder = ready(ResNet50Encoder(weights=None, size=32)).train()
    frozen = {name.split(".")[1] for name, p in encoder.named_parameters() if not p.requires_grad}
    assert frozen == {"conv1", "bn1", "layer1"}
    assert encoder(torch.full((2, 3, 32, 32), 200, dtype=torch.uint8)).shape == (2, 2048)
    assert not encoder.backbone.layer4[0].bn1.running_mean.any()


@pytest.mark.slow
def test_the_papers_resnet_equals_timms_on_the_same_weights():
    pixels = torch.randint(256, (1, 3, 64, 64), dtype=torch.uint8)
    ours = ready(ResNet50Encoder("timm/resnet50.a1_in1k", size=64))
    theirs = ready(TimmEncoder("resnet50.a1_in1k", size=64)).eval()
    torch.testing.assert_close(ours(pixels), theirs(pixels), atol=1e-4, rtol=1e-4)
