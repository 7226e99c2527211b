"""The numbers and sentences of a report, against worked values and scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.calibration import calibration_curve
from sklearn.metrics import average_precision_score, precision_recall_fscore_support

from slp_lightning.preprocessing.inputs import FeatureTable
from slp_lightning.reports.figures import Labels
from slp_lightning.reports.label_figures import (
    calibration,
    cooccurrence,
    error_map,
    worst_pairs,
)
from slp_lightning.reports.mistakes import confident_mistakes, input_text
from slp_lightning.reports.outcomes import findings
from tests.reports.support import outcomes_of, random_outcomes


def by_label(outcomes):
    columns, rows = outcomes.table
    return {row[0]: dict(zip(columns, row, strict=True)) for row in rows}


def test_the_label_table_agrees_with_scikit_learn():
    outcomes = random_outcomes(list("abcde"))
    logits, targets = outcomes.scores.logits, outcomes.scores.targets
    expected = [
        *precision_recall_fscore_support(targets, logits > 0),
        average_precision_score(targets, logits, average=None),
    ]
    table = by_label(outcomes)
    for key, values in zip(("precision", "recall", "f1", "support", "ap"), expected, strict=True):
        assert [table[name][key] for name in "abcde"] == pytest.approx(values)
    assert {row["threshold"] for row in table.values()} == {0.5}


def test_a_label_is_confused_with_what_is_predicted_in_its_place():
    # cat is missed three times: twice for dog, and once for fox, which is also rightly there once.
    logits = [[-1, 1, -1], [-1, 1, 1], [-1, -1, 1], [1, -1, 1], [1, -1, 1]]
    targets = [[1, 0, 0], [1, 0, 1], [1, 0, 0], [1, 0, 0], [1, 0, 0]]
    table = by_label(outcomes_of(logits, targets, ["cat", "dog", "fox"]))
    assert (table["cat"]["confused_with"], table["cat"]["confused_rows"]) == ("dog", 2)
    assert (table["dog"]["confused_with"], table["dog"]["f1"], table["dog"]["predicted"]) == (None, None, 2)


def test_the_surest_mistakes_come_first_and_unknown_targets_are_none():
    logits = [[50, 1], [60, 1], [70, 1], [-2, 1], [-9, 1], [3, 1]]
    targets = [[0, 1], [0, 1], [0, 1], [1, 1], [1, 1], [1, 1]]
    mask = np.ones((6, 2), dtype=bool)
    mask[2, 0] = False
    mistakes = confident_mistakes(outcomes_of(logits, targets, ["a", "b"], mask=mask), 5)
    assert [(one.id, one.missed) for one in mistakes] == [
        ("2", False),
        ("1", False),
        ("5", True),
        ("4", True),
    ]
    assert (mistakes[0].true_labels, mistakes[0].predicted_labels, mistakes[0].text) == (
        ["b"],
        ["a", "b"],
        "text 1",
    )
    assert mistakes[2].prob == pytest.approx(expit(-9))


def test_features_are_shown_by_name():
    dense = FeatureTable(np.array([[1.5, np.nan, 1]]), ["size", "age", "hue"], {"hue": ["red", "green"]})
    assert input_text(dense, 0, {}) == "size = 1.5, age missing, hue = green"
    assert input_text(dense, 0, {"dates": {"size": None}}).startswith("size = 1970-01-02, ")
    never = FeatureTable(np.float32([[2_932_896.99999]]), ["ends"])
    assert input_text(never, 0, {"dates": {"ends": None}}) == "ends = 9999-12-31"
    words = sparse.csr_array(([1.0, 3.0], ([0, 0], [4, 17])), shape=(1, 30))
    assert input_text(FeatureTable(words, [f"w{n}" for n in range(30)]), 0, {}) == "w4 = 1, w17 = 3"


def test_calibration_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (2000, 2))
    targets = rng.random(logits.shape) < expit(logits - 1)
    head, tail = calibration(outcomes_of(logits, targets, counts=[500, 3])).series
    for label, series in enumerate([head, tail]):
        shares, means = calibration_curve(targets[:, label], expit(logits[:, label]), n_bins=10)
        np.testing.assert_allclose([series.x, series.y], [means, shares], atol=1e-5)


def test_cooccurrence_is_a_share_of_the_columns_rows():
    targets = sparse.csr_array(np.array([[1, 1], [0, 1], [0, 1], [0, 1]], dtype=bool))
    heat_map = cooccurrence(Labels.of(["rare", "common"], [1, 4], {}), targets, "train")
    assert heat_map.rows == ["common", "rare"]
    np.testing.assert_equal(heat_map.values, [[np.nan, 1], [0.25, np.nan]])


def test_a_map_of_many_labels_runs_from_the_head_to_the_tail():
    mapped = Labels.of(list(map(str, range(1000))), range(1000), {}).mapped
    assert (mapped[0], mapped[-1], len(set(mapped))) == (999, 0, 28)


def test_findings_name_the_labels_that_they_are_about():
    targets = np.zeros((40, 4), dtype=bool)
    targets[:20, 0], targets[20:30, 1], targets[30:32, 2], targets[32:37, 3] = True, True, True, True
    logits = np.where(targets, 2.0, -2.0)
    logits[:, 1], logits[18:30, 3] = -1, 1
    metrics = {"head/macro_f1": 0.9, "tail/macro_f1": 0.2}
    found = findings(outcomes_of(logits, targets, ["fine", "never", "rare", "eager"]), metrics)
    assert {finding.claim: finding.labels for finding in found} == {
        "Rare labels lag behind.": [],
        "The worst labels.": [],
        "1 label is never predicted.": ["never"],
        "1 label is predicted far too often.": ["eager"],
        "1 label is too rare to judge.": ["rare"],
        "“never” is mistaken for “eager”.": [],
    }
    assert not findings(outcomes_of(np.where(targets, 2, -2)[:, :2], targets[:, :2]), {})


def test_a_weak_model_gets_no_false_comfort_and_no_false_confusion():
    targets = np.zeros((40, 2), dtype=bool)
    targets[:6, 0], targets[20:, 1] = True, True
    outcomes = outcomes_of(np.tile([-1, 1], (40, 1)), targets)
    found = findings(outcomes, {"head/macro_f1": 0.09, "tail/macro_f1": 0.03})
    assert [finding.claim for finding in found] == [
        "Rare labels lag behind.",
        "The worst labels.",
        "1 label is never predicted.",
    ]


def test_a_few_lucky_tags_prove_nothing_about_rare_labels():
    metrics = {
        "head/macro_f1": 0.9,
        "tail/macro_f1": 1.0,
        "low/tail/macro_f1": 0.7,
        "high/tail/macro_f1": 1.0,
    }
    found = findings(random_outcomes(list("abc")), metrics)
    assert found[0].claim == "It is not clear whether rare labels lag behind."


def test_the_worst_pairs_are_put_into_words():
    # Ten rows each of both labels, only horse, only saddle and neither. Saddle mostly follows horse.
    targets = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], 10, axis=0)
    logits = 2.0 * targets - 1
    logits[10:14, 1], logits[21:30, 1] = 1, -1
    outcomes = outcomes_of(logits, targets, ["horse", "saddle"])
    assert worst_pairs(outcomes) == (None, [])

    outcomes = replace(outcomes, model=replace(outcomes.model, companions=np.array([1, 0])))
    assert [row[2] for row in worst_pairs(outcomes)[0][1]] == [
        "“saddle” is given to 40% of the 10 “horse” rows that lack it, and found in 10% of its 10 rows "
        "without “horse”, against 100% of those with it."
    ]
    assert error_map(outcomes).values.tolist() == [[0, 0], [pytest.approx(0.4), 0.45]]


@pytest.mark.parametrize("sway", [0, 2])
def test_large_context_errors_come_with_advice(sway):
    targets = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], 10, axis=0)
    outcomes = outcomes_of(2.0 * targets - 1 + sway * targets[:, ::-1], targets)
    _, found = worst_pairs(replace(outcomes, model=replace(outcomes.model, companions=np.array([1, 0]))))
    assert ["context_shift.yaml" in finding.detail for finding in found] == ([True] if sway else [])
