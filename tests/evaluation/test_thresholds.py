import subprocess
import sys
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from jsonargparse import ArgumentParser
from scipy.special import expit
from sklearn.metrics import precision_recall_curve

from slp_lightning.errors import InputError
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.cut_search import pool_labels
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.thresholds import (
    AtPrecision,
    Fixed,
    Global,
    OverallPrecision,
    PerLabel,
    ThresholdRule,
)
from slp_lightning.evaluation.top_logits import keep_top
from tests.evaluation.cases import awkward_matrices, long_tailed, random_mask, seeded

RULES = [Fixed(0.3), Global(), Global("macro_f1"), PerLabel(), PerLabel(2), AtPrecision(0.7, 2)]
RULES += [OverallPrecision(0.7)]


def every_cut(scores):
    """From predicting nothing to predicting everything."""
    distinct = sorted(set(np.ravel(scores).tolist()), reverse=True)
    return [np.inf, *((high + low) / 2 for high, low in pairwise(distinct)), -np.inf]


def f1(predicted, truth):
    return Fraction(2 * int(np.sum(predicted & truth)), max(int(predicted.sum() + truth.sum()), 1))


def micro_and_macro_f1(predicted, targets):
    by_label = [f1(p, t) for p, t in zip(predicted.T, targets.T, strict=True) if t.any()]
    return {"micro_f1": f1(predicted, targets), "macro_f1": sum(by_label) / len(by_label)}


def literal_lin_and_lin(logits, targets, label_counts, mask):
    cuts = np.empty(len(label_counts))
    all_predicted = all_truth = np.zeros(0, dtype=bool)
    for k, label in enumerate(sorted(range(len(cuts)), key=lambda label: -label_counts[label]), start=1):
        scores, truth = logits[mask[:, label], label], targets[mask[:, label], label]
        all_truth, best = np.append(all_truth, truth), -1
        for cut in every_cut(scores):
            value = f1(scores > cut, truth) / k + f1(np.append(all_predicted, scores > cut), all_truth)
            if value > best:
                best, cuts[label] = value, cut
        all_predicted = np.append(all_predicted, scores > cuts[label])
    return cuts


@pytest.mark.parametrize("seed", range(6))
def test_per_label_without_sharing_is_lin_and_lin(seed):
    logits, targets = long_tailed(seed, rows=80, labels=6, ties=seed % 2)
    mask = random_mask(targets, seed)
    targets[0] = mask[0] = True
    label_counts = np.random.default_rng(seed).integers(1, 6, size=6)
    cuts = PerLabel(min_positives=1).fit(logits, targets, label_counts, mask)
    expected = literal_lin_and_lin(logits, targets, label_counts, mask)
    np.testing.assert_array_equal((logits > cuts)[mask], (logits > expected)[mask])
    np.testing.assert_allclose(cuts[np.isfinite(expected)], expected[np.isfinite(expected)], atol=1e-6)


def test_scarce_labels_share_with_their_neighbours_in_frequency():
    label_counts, support = np.array([2, 500, 30, 1, 40, 3, 4]), np.array([1, 50, 2, 0, 3, 2, 2])
    assert [labels for labels, _ in pool_labels(label_counts, support, 5)] == [[1], [4, 2], [6, 5, 0, 3]]
    assert pool_labels(label_counts, support, 20) == [([1], []), ([4, 2, 6, 5, 0, 3], [1])]
    assert pool_labels(label_counts, support, 99) == [([1, 4, 2, 6, 5, 0, 3], [])]


@pytest.mark.parametrize("rule", [PerLabel(2), AtPrecision(0.9, 2)])
@pytest.mark.parametrize("positives", [[2, 1, 1, 0], [2, 0, 0, 0]])
def test_a_label_with_no_validation_positive_can_still_be_predicted(rule, positives):
    targets = np.arange(10)[:, None] < positives
    cuts = rule.fit(np.where(targets, -2.0, -6.0), targets, np.array([50, 9, 8, 7]))
    assert cuts.tolist() == [-4, -4, -4, -4]


def test_sharing_generalises_better_on_a_long_tail():
    logits, targets = long_tailed(rows=4000, labels=100)
    logits += 1.5 * targets - 3  # An underconfident model.
    fit, judge = slice(200), slice(200, None)
    results = []
    for rule in [PerLabel(), PerLabel(min_positives=1), Fixed()]:
        cuts = rule.fit(logits[fit], targets[fit], 1000 // np.arange(1, 101))
        results.append(micro_and_macro_f1(logits[judge] > cuts, targets[judge]))
    for key, shared in results[0].items():
        assert shared > max(results[1][key], results[2][key])


@pytest.mark.parametrize("num_labels", [1, 3])
@pytest.mark.parametrize("num_positives", [1, 2])
def test_a_few_badly_scored_positives_do_not_make_a_label_always_predicted(num_labels, num_positives):
    logits = np.tile(np.linspace(-8, -4, 20, dtype=np.float32)[:, None], num_labels)
    targets = np.tile(np.arange(20)[:, None] < num_positives, num_labels)
    cuts = PerLabel().fit(logits, targets, np.full(num_labels, 2))
    assert (logits > cuts).mean(axis=0).max() <= 0.25


def test_a_label_known_only_on_its_positives_keeps_a_probability_of_a_half():
    assert PerLabel().fit(np.float32([[-9], [-7]]), np.ones((2, 1)), np.array([2])).tolist() == [0]


@pytest.mark.parametrize("metric", ["micro_f1", "macro_f1"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (0.4, 0.6), (0.01, 0.1), (0.9, 0.9)])
@pytest.mark.parametrize("ties", [False, True])
def test_global_finds_the_best_cut_in_its_range(metric, low, high, ties):
    logits, targets = long_tailed(rows=40, labels=5, ties=ties)
    targets[:, 4] = False
    mask = random_mask(targets)
    cuts = Global(metric, low, high).fit(logits, targets, np.ones(5), mask)

    def quality(predicted):
        return micro_and_macro_f1(predicted & mask, targets & mask)[metric]

    probs = expit(logits.astype(np.float64))
    assert len(set(cuts)) == 1 and low - 1e-6 <= expit(cuts[0]) <= high + 1e-6
    assert quality(logits > cuts) == max(quality(probs > cut) for cut in np.clip(every_cut(probs), low, high))


@pytest.mark.parametrize("precision", [0.3, 0.7, 1.0])
@pytest.mark.parametrize("ties", [False, True])
def test_at_precision_finds_the_most_recall(precision, ties):
    logits, targets = long_tailed(ties=ties)
    cuts = AtPrecision(precision, min_positives=1).fit(logits, targets, targets.sum(axis=0))
    for scores, truth, cut in zip(logits.T, targets.T, cuts, strict=True):
        options = [truth[scores > option] for option in every_cut(scores)[1:]]
        best = max((hits for hits in options if hits.mean() >= precision), key=sum, default=[])
        assert truth[scores > cut].tolist() == list(best)


def test_a_label_that_cannot_reach_the_precision_is_never_predicted(caplog):
    logits, targets = np.float32([[2, 2], [1, 1]]), np.array([[1, 0], [0, 1]])
    assert AtPrecision(0.9, 1).fit(logits, targets, np.array([5, 5])).tolist() == [1.5, np.inf]
    assert "1 of 2 labels cannot reach a precision of 0.9" in caplog.text


@pytest.mark.parametrize("rule", [Global(), Global("macro_f1"), PerLabel(), AtPrecision(1.0)])
@pytest.mark.parametrize("low", [1.0, 1 + 2**-23, -7.3, 0.0, 3e38])
def test_a_cut_separates_neighbouring_floats(rule, low):
    logits = np.float32([[low], [np.nextafter(np.float32(low), np.inf)]])
    targets = np.array([[False], [True]])
    np.testing.assert_array_equal(logits > rule.fit(logits, targets, np.array([1])), targets)


def test_fixed_needs_no_rows():
    no_rows = np.empty((0, 2))
    assert not Fixed.needs_validation and PerLabel.needs_validation
    assert Fixed().fit(no_rows, no_rows, np.ones(2)).tolist() == [0, 0]
    assert Fixed(0.2).fit(no_rows, no_rows, np.ones(2)) == pytest.approx(np.log(0.25))


@pytest.mark.parametrize(
    ("rule", "arguments"),
    [(Fixed, [1]), (Global, ["map"]), (Global, ["micro_f1", 0.6, 0.4]), (PerLabel, [0]), (AtPrecision, [90])],
)
def test_bad_settings_are_quoted(rule, arguments):
    with pytest.raises(InputError, match=str(arguments[-1])):
        rule(*arguments)


def test_a_rule_is_built_from_yaml():
    parser = ArgumentParser()
    parser.add_argument("--thresholds", type=ThresholdRule)
    config = parser.parse_string("thresholds: {class_path: Global, init_args: {metric: macro_f1, low: 0.4}}")
    rule = parser.instantiate(config).thresholds
    assert (type(rule), rule.metric, rule.low, rule.high) == (Global, "macro_f1", 0.4, 1)


def test_the_rules_and_the_bootstrap_import_no_torch():
    modules = ", ".join(f"slp_lightning.evaluation.{name}" for name in ["groups", "thresholds", "bootstrap"])
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@seeded
@given(awkward_matrices())
@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
def test_invariants(case):
    logits, targets, mask = case
    label_counts = np.arange(logits.shape[1])
    for rule in RULES:
        cuts = rule.fit(logits, targets, label_counts, mask)
        assert cuts.dtype == np.float32 and cuts.shape == label_counts.shape and not np.isnan(cuts).any()
        if mask is not None:
            changed = rule.fit(np.where(mask, logits, 9), targets ^ ~mask, label_counts, mask)
            np.testing.assert_array_equal(changed, cuts)


def test_overall_precision_has_the_most_recall_of_any_shared_probability(caplog):
    logits, targets = long_tailed(rows=400)
    calibration = Calibration(np.linspace(0.5, 2, 8), np.linspace(1, -1, 8))
    cuts = OverallPrecision(0.8).raw_cuts(Scores(logits, targets), targets.sum(axis=0), calibration)
    precision, recall, _ = precision_recall_curve(targets.ravel(), calibration.logits(logits).ravel())
    assert targets[logits > cuts].mean() >= 0.8
    assert (logits > cuts)[targets].mean() == pytest.approx(recall[precision >= 0.8].max())
    assert np.ptp(calibration.probabilities(cuts)) < 1e-6

    assert np.isinf(OverallPrecision(0.8).fit(-logits, targets, targets.sum(axis=0))).all()
    assert "no label will ever be predicted" in caplog.text


def test_overall_precision_leaves_out_the_labels_that_a_model_is_wrongly_sure_of(caplog):
    rng = np.random.default_rng(0)
    logits = np.where(rng.random((8000, 4)) < 0.2, rng.uniform(4, 8, (8000, 4)), -6).astype(np.float32)
    targets = (logits > 0) & (rng.random(logits.shape) < [0.95, 0.95, 0.6, 0.6])
    cuts = OverallPrecision(0.92).fit(logits[:4000], targets[:4000], targets.sum(axis=0))
    predicted, truth = logits[4000:] > cuts, targets[4000:]
    assert truth[predicted].mean() > 0.9 and predicted[:, :2][truth[:, :2]].all()
    assert "too sure" in caplog.text


@pytest.mark.parametrize("top_k", [None, 10])
def test_copies_of_a_row_do_not_vouch_for_each_other_in_stored_scores(tmp_path, top_k):
    # Each label has one sure prediction, right for every other label. Its 60 copies prove no more than that.
    originals = np.arange(10).repeat(60)
    logits = np.where(np.eye(10, dtype=bool)[originals], np.float32(6), np.float32(-6))
    scores = Scores.of(keep_top(logits, top_k), (logits > 0) & (np.arange(10) % 2 == 0))
    scores.grouped(originals.astype(str)).save(tmp_path / "val.npz", [], [], np.zeros(10))

    def reachable(scores):
        return np.isfinite(OverallPrecision(0.9).raw_cuts(scores, np.full(10, 60), Calibration.identity(10)))

    assert reachable(scores).sum() == 5
    assert not reachable(Scores.load(tmp_path / "val.npz")).any()


@pytest.mark.parametrize("rule", RULES)
def test_a_subclass_decides_by_its_own_fit(rule):
    class Mine(type(rule)):
        def fit(self, logits, targets, label_counts, mask=None):
            return np.full(len(label_counts), 7, np.float32)

    mine, (logits, targets) = Mine.__new__(Mine), long_tailed(rows=50)
    vars(mine).update(vars(rule))
    cuts = mine.raw_cuts(Scores(logits, targets), targets.sum(axis=0), Calibration.identity(8))
    np.testing.assert_allclose(cuts, 7)


def test_a_cut_that_lets_improbable_labels_through_draws_a_warning(caplog):
    logits, targets = np.float32([[5]] * 20 + [[-3], [-4]]), np.array([[True]] * 21 + [[False]])
    AtPrecision(0.9).raw_cuts(Scores(logits, targets), np.array([50]), Calibration.identity(1))
    assert "down to 2.9%" in caplog.text
