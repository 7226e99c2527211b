"""The report's operating point, and each label's telling words."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import precision_score, recall_score

from slp_lightning.data.formats import Rows
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.top_logits import TopLogits
from slp_lightning.inference.explain import telling_words
from slp_lightning.reports.label_figures import precision_by_share
from tests.reports.support import fit_into, random_outcomes
from tests.runs.support import CUES, write_texts

NAMES = [f"label {number}" for number in range(12)]


@pytest.mark.parametrize("top_k", [None, 3])
def test_the_curve_agrees_with_scikit_learn(top_k):
    outcomes = random_outcomes(NAMES, mask=np.random.default_rng(1).random((200, 12)) < 0.9)
    model = replace(outcomes.model, calibration=Calibration(np.linspace(0.5, 2, 12), np.linspace(1, -1, 12)))
    scores = outcomes.scores
    if top_k:
        scores = Scores.of(TopLogits.of(scores.logits, top_k), scores.targets, scores.mask)
    curve, own = precision_by_share(replace(outcomes, model=model, scores=scores)).series
    dense = scores.dense()
    truth, probs = dense.targets[dense.mask], model.probabilities(dense.logits)[dense.mask]
    decisions = [probs >= float(note.split()[-1]) for note in curve.notes] + [dense.logits[dense.mask] > 0]
    assert len(decisions) > 20
    np.testing.assert_allclose([*curve.x, *own.x], [recall_score(truth, one) for one in decisions])
    np.testing.assert_allclose([*curve.y, *own.y], [precision_score(truth, one) for one in decisions])


@pytest.mark.parametrize("recipe", ["configs/text_fast.yaml", "configs/auto/many_labels.yaml"])
def test_a_labels_first_telling_word_is_its_cue(recipe, tmp_path):
    settings = {"data.train": str(write_texts(tmp_path / "train.csv", 200)), "threshold_folds": 0}
    fit_into(tmp_path / "run", recipe, settings, {"trainer.accelerator": "cpu"})
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    rows = re.findall(
        r'<th class="text"><bdi>(\w+)</bdi>.*?<td class="text" dir="auto">(\w+)', page, re.DOTALL
    )
    assert dict(rows) == CUES


def test_a_model_with_no_reranker_takes_the_words_from_the_training_rows():
    texts = ["the oil price", "the oil well", "the wheat price", f"the {'x' * 40} rain", "the end"]
    targets = sparse.csr_array(np.array([[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]], dtype=bool))
    rows, scorer = (
        Rows("text", texts, list("12345"), list("abc"), targets),
        random_outcomes(NAMES).model.scorer,
    )
    assert telling_words(scorer, np.array([2, 0]), rows) == [["rain"], ["oil", "well"]]
    assert telling_words(scorer, np.array([0])) is None
