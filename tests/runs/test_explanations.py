"""The reasons for a label, for each kind of model."""

from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy import sparse
from scipy.special import logit

from slp_lightning import Predictor
from slp_lightning.preprocessing.inputs import FeatureTable
from slp_lightning.runtime import Model
from slp_lightning.runtime.explain.occlusion import Features, Words, occlude
from tests.reranking.topics import topic_rows
from tests.runs.support import read_csv, run, write_recipe, write_table
from tests.shipping.recipes import fitted

TRAIN = {str(number): row for number, row in enumerate(topic_rows(300, 0), start=1)}
TEXTS = [text for text, _ in topic_rows(30, 5)]
RECIPES = {"linear": "text_fast", "reranked": "kept_rows"}


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    return cache(lambda name: Predictor.load(fitted(RECIPES[name], tmp_path_factory)[0] / "best.ckpt"))


def log_odds(predictor, inputs, label):
    return logit([record.scores[label] for record in predictor.predict(inputs)])


def reasons(predictor, inputs):
    for one, record in zip(inputs, predictor.explain(inputs), strict=True):
        assert list(record.explanations) == record.labels
        yield from ((one, label, why) for label, why in record.explanations.items())


@pytest.mark.parametrize("name", RECIPES)
def test_removing_the_named_words_lowers_the_score_more_than_removing_others(topics, name):
    predictor, rng, falls = topics(name), np.random.default_rng(0), []
    for text, label, why in reasons(predictor, TEXTS):
        assert why["exact"] is (name == "linear")
        named = [one["part"] for one in why["evidence"][:2]]
        others = rng.choice(sorted(set(text.split()) - set(named)), len(named), replace=False)
        shorter = [" ".join(word for word in text.split() if word not in gone) for gone in (named, others)]
        whole, *rest = log_odds(predictor, [text, *shorter], label)
        falls.append(whole - np.array(rest))
    by_named, by_others = np.transpose(falls)
    assert len(falls) > 20 and (by_named > by_others).mean() > 0.95
    assert by_named.mean() > 1 and by_named.mean() > 5 * by_others.mean()


def test_a_linear_models_weights_add_up_to_its_score(topics):
    predictor = topics("linear")
    model, labels = predictor.model, list(range(len(predictor.label_names)))
    named = f"{TEXTS[0].upper()}, {model.label_names[0]}s {TEXTS[0]} unheard-of {model.label_names[3]}"
    for text in (TEXTS[1], named, " ".join(TEXTS)):
        _, weights = predictor.explainer.weights(Words(text), labels)
        with_words, bias_alone = model.calibration.logits(predictor.logits([text, ""]))
        np.testing.assert_allclose(weights.sum(axis=0), with_words - bias_alone, atol=1e-4)


@pytest.mark.parametrize("name", RECIPES)
def test_a_label_has_words_for_reasons_also_when_they_repeat_each_other(topics, name):
    # No one word of a doubled text is missed, and its number and marks say nothing.
    found = list(reasons(topics(name), [f"{text}, {text.replace(' ', 's ')} (1234)!" for text in TEXTS]))
    assert len(found) > 20
    for text, _, why in found:
        assert why["evidence"] and all(
            one["part"].isalpha() and one["part"] in text for one in why["evidence"]
        )


def test_a_reranked_models_weights_share_out_its_rise_over_the_training_rate(topics):
    predictor = topics("reranked")
    label = predictor.predict(TEXTS[:1])[0].labels[0]
    _, weights = predictor.explainer.weights(Words(TEXTS[0]), [predictor.label_names.index(label)])
    rate = predictor.model.label_counts[predictor.label_names.index(label)] / predictor.model.num_rows
    (rise,) = log_odds(predictor, TEXTS[:1], label) - logit(rate)
    assert weights.clip(min=0).sum() == pytest.approx(rise, abs=1e-3)


@pytest.mark.parametrize("name", [*RECIPES, "text"])
def test_a_long_text_is_scored_at_most_ten_more_times(topics, trained, name, monkeypatch):
    predictor = Predictor.load(trained(name) / "best.ckpt") if name == "text" else topics(name)
    scored, logits = [], predictor.explainer.logits
    monkeypatch.setattr(predictor.explainer, "logits", lambda texts: scored.extend(texts) or logits(texts))
    text = " ".join([TEXTS[0], "invoice", *(f"w{n}" for n in range(2000))])
    (record,) = predictor.explain([text], min_probability=1e-6 if name == "text" else None)
    assert record.explanations and sum(map(len, scored)) <= (10 if name == "text" else 1) * len(text)


def test_the_names_match_is_told_as_the_model_reads_it(topics):
    for name, inside in (("linear", False), ("reranked", True)):
        label = topics(name).label_names[0]
        (why,) = topics(name).explainer.explain([f"{label.title()}s and un{label}"], [[label]])
        assert why[label]["name_match"] == [f"{label}s", *[f"un{label}"] * inside]


def test_the_similar_rows_have_the_label_and_a_training_row_finds_itself(topics):
    texts, found_itself = [text for text, _ in TRAIN.values()][:20], 0
    for text, label, why in reasons(topics("reranked"), texts):
        rows = [TRAIN[row["id"]] for row in why["similar_rows"]]
        similarities = [row["similarity"] for row in why["similar_rows"]]
        assert all(label in tags for _, tags in rows) and similarities == sorted(similarities, reverse=True)
        if rows and rows[0][0] == text:
            found_itself += 1
            assert similarities[0] == pytest.approx(1, abs=0.01)
    assert found_itself > 15
    assert {why["similar_rows"] for *_, why in reasons(topics("linear"), texts)} == {None}


def test_a_transformers_weight_is_the_fall_without_the_word(trained):
    predictor = Predictor.load(trained("text") / "best.ckpt")
    words, count = ["please", "invoice", "my", "password", "invoice"], 0
    (record, blank) = predictor.explain([" ".join(words), ""], min_probability=1e-6)
    for label, why in record.explanations.items():
        assert (why["exact"], why["name_match"]) == (False, None)
        for one in why["evidence"]:
            shorter = " ".join(word for word in words if word != one["part"])
            whole, rest = log_odds(predictor, [" ".join(words), shorter], label)
            assert one["weight"] == pytest.approx(whole - rest, abs=1e-3)
            count += 1
    assert count and blank.explanations == {}


def test_a_linear_table_model_names_its_own_terms(tmp_path):
    recipe = write_recipe(tmp_path, "table", model__head={"class_path": "LinearHead"}, trainer__max_epochs=8)
    run("fit", "-c", recipe, "--run_dir", "run")
    predictor, row = Predictor.load("run/best.ckpt"), {"a": 170, "b": 40, "c": None, "d": 55, "colour": "red"}
    why = predictor.explain([row])[0].explanations["billing"]
    column = np.array([float(one["a"]) for one in read_csv(tmp_path / "train.csv")])
    label = predictor.label_names.index("billing")
    weight = (
        predictor.model.scorer.head.output.weight[label, 0].item() * predictor.model.calibration.slopes[label]
    )
    term = pytest.approx(weight * (170 - column.mean()) / column.std(), abs=1e-3)
    assert why["exact"] and why["evidence"][0] == {"part": "a = 170", "weight": term}
    run("export", "--ckpt_path", "run/best.ckpt", "--output", "exported")
    exported = Model("exported").explain([row])[0].explanations["billing"]
    assert exported["exact"] and exported["evidence"][0] == {"part": "a = 170", "weight": term}
    assert f"onnxruntime=={onnxruntime.__version__}\n" in Path("exported/requirements.txt").read_text()


def test_predict_explains_a_table_file(trained, tmp_path):
    file = write_table(tmp_path / "new.csv", 20, seed=7)
    run("predict", "--ckpt_path", trained("table") / "best.ckpt", "--data.predict", file, "--explain")
    pairs = zip(read_csv(file), read_csv("predictions.csv"), strict=True)
    billed = [(row, out) for row, out in pairs if "billing" in out["labels"] and float(row["a"]) > 140]
    assert billed and all(f'"a = {float(row["a"]):g}"' in out["explanations"] for row, out in billed)


def test_an_images_weight_is_the_fall_without_the_region(trained):
    predictor = Predictor.load(trained("image") / "best.ckpt")
    pixels = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
    (record,) = predictor.explain([Image.fromarray(pixels)], min_probability=1e-6)
    label, why = max(record.explanations.items(), key=lambda item: len(item[1]["evidence"]))
    best = why["evidence"][0]
    (left, right), (top, bottom) = (map(int, span[2:-1].split("-")) for span in best["part"].split(", "))
    covered = pixels.copy()
    covered[24 * top // 100 : 24 * bottom // 100, 32 * left // 100 : 32 * right // 100] = pixels.mean(
        (0, 1)
    ).round()
    whole, rest = log_odds(predictor, [pixels, covered], label)
    assert best["weight"] == pytest.approx(whole - rest, abs=1e-3)


@pytest.mark.parametrize(
    ("count", "worth", "named"),
    [(9, "w7", "w7"), (20, "w17", "w17"), (2000, "w17", "w15 w16 w17 w18 w19")],
)
def test_many_words_are_searched_in_groups(count, worth, named):
    def score(texts):
        return np.array([[3.0 * (worth in text.split()), 1] for text in texts])

    names, weights = occlude(Words(" ".join(f"w{n}" for n in range(count))), score)
    assert {names[at]: weights[at].tolist() for at in np.flatnonzero(weights.any(axis=1))} == {named: [3, 0]}


def test_taking_a_word_out_leaves_the_rest_as_it_is_written():
    parts = Words("Oil-price\nOIL up, 原油")
    assert parts.names == ["oil", "price", "up", "原", "油"]
    assert parts.without([[], [0], [1, 4]]) == [
        "Oil-price\nOIL up, 原油",
        "-price\n up, 原油",
        "Oil- \nOIL up, 原",
    ]


def test_of_sparse_features_only_those_present_are_parts():
    values = sparse.csr_array(([2.0, 1.0], ([0, 0], [3, 400])), shape=(1, 500), dtype=np.float32)
    parts = Features(FeatureTable(values, [f"f{n}" for n in range(500)]))
    assert parts.names == ["f3 = 2", "f400 = 1"]
    assert np.argwhere(np.isnan(parts.without([[1], []]).values)).tolist() == [[0, 400]]
