"""The report of a split that lists each row's best labels."""

from dataclasses import replace

import numpy as np
import pytest
from rich.cells import cell_len

from slp_lightning.data.formats import Rows
from slp_lightning.data.formats.rows import encode_labels
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.top_logits import TopLogits
from slp_lightning.reports.figures import Labels, ticks
from slp_lightning.reports.mistakes import confident_mistakes
from slp_lightning.reports.outcomes import findings
from tests.reports.support import outcomes_of, random_outcomes, write_report


def listing(outcomes, top_k):
    scores = outcomes.scores
    return replace(outcomes, scores=Scores.of(TopLogits.of(scores.logits, top_k), scores.targets))


def test_the_table_is_that_of_the_dense_form():
    top = listing(random_outcomes([f"label {number}" for number in range(40)]), 6)
    assert top.table == replace(top, scores=top.scores.dense()).table


def test_an_unlisted_label_is_the_surest_miss_and_has_no_probability():
    outcomes = listing(outcomes_of([[3, -1, -2], [-1, 2, -2], [-2, 2, 1]], [[1, 0, 0]] * 3), 2)
    missed = [(one.id, one.prob) for one in confident_mistakes(outcomes, 5) if one.missed]
    assert missed == [("3", None), ("2", pytest.approx(0.269, abs=1e-3))]


def test_the_page_of_12_000_long_names_is_small_and_the_csv_whole(tmp_path):
    names = [f"{number} {'Informationsverarbeitung ' * 8}" for number in range(12_000)]
    page = write_report(tmp_path, listing(random_outcomes(names, num_rows=30), 64))
    assert page.stat().st_size < 5_000_000
    assert "nDCG@5" in page.read_text(encoding="utf-8")
    assert len((tmp_path / "labels.csv").read_text(encoding="utf-8").splitlines()) == 12_001


def test_many_labels_are_drawn_as_means_of_similar_counts():
    labels = Labels.of(list("abcde"), [1, 2, 3, 3, 200], {"tail": [0, 1, 2, 3], "head": [4]})
    head, tail = labels.means_by_frequency(np.array([0.1, 0.2, 0.6, np.nan, 0.9]))
    np.testing.assert_allclose([tail.x, tail.y], [[1, 2.5], [0.1, 0.4]])
    assert (head.x.tolist(), head.y.tolist()) == ([200], [0.9])


def test_tags_that_the_model_lacks_are_named_with_their_cost():
    names, targets = encode_labels([["a", "new"], ["a"], ["new", "odd"]])
    rows = Rows("text", ["", "", ""], ["1", "2", "3"], names, targets).with_labels(["a", "odd"])
    rows = rows.with_labels(["a"]).take(np.array([2, 0]))
    assert rows.unseen == [("new", "odd"), ("new",)]

    outcomes = replace(outcomes_of([[-1], [1]], [[0], [1]], ["a"]), rows=rows)
    found = findings(outcomes, {})[0]
    assert found.claim.startswith("75.0% of the test tags")
    assert found.labels == ["new", "odd"]


@pytest.mark.parametrize(
    "names",
    [
        [f"field::computer science::{end}" for end in ("theory", "theory of types", "vision", "")],
        [f"a long start, part {part}, a long middle, {end}" for part in "12" for end in "ab"],
        ["x" * length for length in range(15, 25)],
        [f"退款申请的处理和审核流程{number}" for number in range(12)],
    ],
)
def test_names_that_begin_alike_fit_and_differ(names):
    short = ticks(names, 18)
    assert len(set(short)) == len(names)
    assert max(map(cell_len, short)) <= 18
