"""The rows to look at: a model's surest mistakes, and the labels that held-out scores speak against."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy import sparse
from scipy.special import expit, logit

from slp_lightning.data.formats import Rows
from slp_lightning.errors import InputError
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.matrices import ratio, row_blocks
from slp_lightning.evaluation.scores import Scores
from slp_lightning.preprocessing.images import load_image
from slp_lightning.preprocessing.inputs import FeatureTable, Inputs
from slp_lightning.reports.outcomes import Outcomes
from slp_lightning.utils.matrices import dense

_MOST_TEXT = 30_000
_THUMBNAIL_SIDE = 240
_FEATURES = 10
_PER_LABEL = 2
_MOST_SHOWN = 5
# As many rows as this, on which the model knows nothing, are added to each label's own.
_SCEPTICAL_ROWS = 20
# Added to the seen and to the expected count of two labels together.
_PAIR_PRIOR = 0.25
# Lower probabilities count as 0, which keeps the table of pairs sparse.
_NEGLIGIBLE = 1e-3
_LEAST_SKILL = 1e-4


@dataclass(frozen=True)
class Mistake:
    """One label that was missed on a row, or else predicted for a row that lacks it.

    Attributes:
        prob: None if the label is not among the row's listed ones.
        text: The row's text or its first features. A row that is an image has a `picture` instead.
    """

    missed: bool
    label: str
    prob: float | None
    id: str
    text: str
    picture: Image.Image | None
    true_labels: list[str]
    predicted_labels: list[str]

    @classmethod
    def at(cls, outcomes: Outcomes, row: int, label: int, missed: bool, prob: float | None) -> "Mistake":
        rows, labels = outcomes.rows, (outcomes.true_labels(row), outcomes.predicted_labels(row))
        return cls(missed, outcomes.labels.names[label], prob, rows.ids[row], *preview(rows, row), *labels)


def confident_mistakes(outcomes: Outcomes, count: int) -> list[Mistake]:
    """Up to `count` wrongly predicted labels, and as many missed ones."""
    return [one for missed in (False, True) for one in _surest(outcomes, missed, count)]


def preview(rows: Rows, row: int) -> tuple[str, Image.Image | None]:
    """Enough of a row to recognise it: some text, or else a thumbnail."""
    if rows.kind != "image":
        text = input_text(rows.inputs, row, rows.layout)
        more = f" [{len(text) - _MOST_TEXT:,} more characters are in the file]" if text[_MOST_TEXT:] else ""
        return " ".join(text[:_MOST_TEXT].split()) + more, None
    try:
        picture = load_image(rows.inputs[row], min_side=_THUMBNAIL_SIDE).copy()  # type: ignore[index]
    except InputError as error:
        return str(error), None
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return "", picture


def input_text(inputs: Inputs, row: int, layout: Mapping[str, Any]) -> str:
    """A row's text, the path of its image, or its first features."""
    if not isinstance(inputs, FeatureTable):
        return str(inputs[row])
    values = dense(inputs.values[[row]])[0]
    # Of sparse features, such as word counts, only those that are present say anything.
    is_sparse = np.count_nonzero(values) < len(values) / 2 and len(values) > _FEATURES
    columns, dates = np.flatnonzero(values) if is_sparse else np.arange(len(values)), layout.get("dates", ())
    parts = [
        f"{inputs.names[at]} missing" if np.isnan(values[at]) else inputs.shown(at, values[at], dates)
        for at in columns[:_FEATURES]
    ]
    more = f" and {len(columns) - len(parts):,} more" if len(columns) > len(parts) else ""
    return (", ".join(parts) or "Every feature is 0.") + more


def _surest(outcomes: Outcomes, missed: bool, count: int) -> list[Mistake]:
    """With no row twice, and no label filling the list."""
    rows, labels = (outcomes.missed_cells if missed else outcomes.wrongly_predicted_cells).nonzero()
    logits, f1 = outcomes.cells.logits_at(rows, labels), outcomes.metrics.f1[labels]
    log_odds = outcomes.model.calibration.take(labels).logits(logits)
    # A label that the model never gets right says nothing about its rows, so such labels come last. Of
    # those that a row does not even list, the best learnt are the most surprising.
    order = np.lexsort((-f1, log_odds if missed else -log_odds, ~(f1 > 0)))
    quota = max(_PER_LABEL, math.ceil(count / max(len(np.unique(labels)), 1)))
    chosen: dict[int, Mistake] = {}
    uses: Counter[int] = Counter()
    for at in order:
        if len(chosen) == count:
            break
        row, label = int(rows[at]), int(labels[at])
        if row not in chosen and uses[label] < quota:
            prob = None if logits[at] == -np.inf else float(expit(log_odds[at]))
            chosen[row] = Mistake.at(outcomes, row, label, missed, prob)
            uses[label] += 1
    return list(chosen.values())


class Suspects(NamedTuple):
    """Entries of the targets, the most suspect first.

    Attributes:
        given: Whether the row has the label.
        probs: The held-out probability of the label; 0 if the row does not list it.
        suspicion: What they are sorted by: the log-odds of an error, but for a constant.
    """

    rows: np.ndarray
    labels: np.ndarray
    given: np.ndarray
    probs: np.ndarray
    suspicion: np.ndarray


def find_suspects(scores: Scores, calibration: Calibration) -> Suspects:
    """Rank the known entries on which the model disagrees: a probability on the wrong side of a half.

    A low probability alone says little, since a rare label has one on most of its own rows. If stray tags
    fall on labels as true ones do, a given label's odds of being wrong follow its base odds over its odds on
    the row, and an absent label's odds of being missing follow its odds on the row. Both then allow for the
    row's other labels, and are multiplied by how well the label is predicted.
    """
    cells = scores.cells()
    probs = _probabilities(cells, calibration)
    rates = (cells.support + 0.5) / (cells.known_by_label + 1)
    rows, labels = (cells.truth != (probs > 0.5)).nonzero()
    given = _at(cells.truth, rows, labels).astype(bool)

    logits, maps = cells.logits_at(rows, labels), calibration.take(labels)
    # Of an unlisted label, all that is known is that it scored below the listed ones.
    lowest = np.fmin.reduce(cells.logits, axis=1, where=np.isfinite(cells.logits), initial=0)
    log_odds = maps.logits(np.where(logits == -np.inf, lowest[rows], logits))
    log_odds += _from_other_labels(cells.truth, probs, rows, labels, given)
    suspicion = np.where(given, logit(rates[labels]) - log_odds, log_odds)
    suspicion += np.log(_skill(cells, probs))[labels]

    order = np.argsort(-suspicion, kind="stable")
    return Suspects(*(one[order] for one in (rows, labels, given, expit(maps.logits(logits)), suspicion)))


def _probabilities(cells: Cells, calibration: Calibration) -> sparse.csr_array:
    """N x C, with 0 at unknown and unlisted entries."""
    chosen, values = np.empty(cells.logits.shape, dtype=bool), []
    for rows in row_blocks(cells.logits):
        probs = calibration.for_cells(cells, rows).probabilities(cells.logits[rows])
        chosen[rows] = probs > _NEGLIGIBLE
        values.append(probs[chosen[rows]].astype(np.float32))
    matrix = cells.matrix(chosen)
    return sparse.csr_array((np.concatenate(values), matrix.indices, matrix.indptr), shape=matrix.shape)


def _skill(cells: Cells, probs: sparse.csr_array) -> np.ndarray:
    """Each label's mean probability on its own rows, less that on the others."""
    on_own = (probs * cells.truth).sum(axis=0)
    elsewhere = ratio(probs.sum(axis=0) - on_own, cells.known_by_label - cells.support)
    return ((on_own - elsewhere * cells.support) / (cells.support + _SCEPTICAL_ROWS)).clip(min=_LEAST_SKILL)


def _from_other_labels(
    truth: sparse.csr_array, probs: sparse.csr_array, rows: np.ndarray, labels: np.ndarray, given: np.ndarray
) -> np.ndarray:
    """What each entry's log-odds gain from the row's other labels, which the model has not seen.

    Each adds the log of how much more often the two labels meet on other rows than the model expects.
    """
    entries, others = truth[rows].nonzero()
    is_other = others != labels[entries]
    entries, others = entries[is_other], others[is_other]
    by_label = sparse.csr_array(truth.T, dtype=np.float32)
    seen = _at(by_label @ truth, others, labels[entries]) - given[entries]
    expected = _at(by_label @ probs, others, labels[entries]) - _at(probs, rows, labels)[entries]
    gains = np.log((seen + _PAIR_PRIOR) / (expected.clip(min=0) + _PAIR_PRIOR))
    return np.bincount(entries, gains, minlength=len(rows))


def _at(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    # SciPy searches a row by halves only if it is sorted, and returns a matrix when asked for no entries.
    matrix.sum_duplicates()
    return matrix[rows, columns] if len(rows) else np.empty(0)


def first_suspects(held_out: Outcomes, count: int) -> list[Mistake]:
    """Up to `count` suspects of each kind. One that is `missed` is given, and may be wrong."""
    rows, labels, given, probs, _ = find_suspects(held_out.scores, held_out.model.calibration)
    return [
        Mistake.at(held_out, int(rows[at]), int(labels[at]), missed, float(probs[at]) or None)
        for missed in (True, False)
        for at in np.flatnonzero(given == missed)[: min(count, _MOST_SHOWN)]
    ]


def coverage(held_out: Scores, num_trained: int, out_of_fold: bool) -> str:
    """Which rows have held-out scores, and how to get them for all."""
    num_scored = len(held_out.logits)
    if not out_of_fold:
        return (
            f"Only the {num_scored:,} validation rows have held-out scores, so none of the {num_trained:,} "
            "training rows is audited. To audit both, train with --threshold_folds 5."
        )
    num_known = np.count_nonzero(held_out.cells().known_by_row)
    if num_known == num_trained:
        return f"All {num_trained:,} training rows have held-out scores, and are audited."
    if num_scored < num_trained:
        why = "The reranker scores a sample. For all, train with --rerank false --threshold_folds 5."
    else:
        why = "Of the others, no label is known, or the model of --model.init_from has seen them."
    return f"Only {num_known:,} of the {num_trained:,} training rows are audited. {why}"
