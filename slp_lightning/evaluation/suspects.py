"""The given labels that held-out scores speak most against, and the absent ones that they speak most for."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.matrices import ratio, row_blocks
from slp_lightning.evaluation.scores import Scores

# As many rows as this, on which the model knows nothing, are added to each label's own.
_SCEPTICAL_ROWS = 20
# Added to the seen and to the expected count of two labels together.
_PAIR_PRIOR = 0.25
# Lower probabilities count as 0, which keeps the table of pairs sparse.
_NEGLIGIBLE = 1e-3
_LEAST_SKILL = 1e-4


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
    cells = Cells.of(scores.logits, scores.targets, scores.mask)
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
