"""Cuts for a high precision from a model that is too sure of itself.

A text that names a label gets a probability near 1, but the tag may be given to 95% of such texts for one
label and to 60% for another. No calibration by slope and offset can level off there, so the most probable
predictions are not the most precise.
"""

import numpy as np
from scipy.special import expit, logit

from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.cuts import Evidence

_SURE = 0.9
# A label's own record counts as much as that of all labels once it has this many sure predictions.
_PEERS_WEIGHT = 25
_FOLDS = 10


def cuts_under_ceilings(cells: Cells, precision: float) -> tuple[np.ndarray, int, int]:
    """Calibrated cuts that share one value of probability x ceiling, and their held-out hits and predictions.

    A label's ceiling is the share of its sure predictions that are right. Each row is judged by the ceilings
    of the other folds, so the precision is one that new rows can repeat.
    """
    rows, places = np.nonzero(cells.logits > 0)
    labels, hits, probs = (
        cells.labels[rows, places],
        cells.hits[rows, places],
        expit(cells.logits[rows, places]),
    )

    def ceilings(used: np.ndarray) -> np.ndarray:
        found, expected = (np.bincount(labels[used], part[used], cells.num_labels) for part in (hits, probs))
        typical = (found.sum() + 1) / (expected.sum() + 1)
        return ((found + _PEERS_WEIGHT * typical) / (expected + _PEERS_WEIGHT)).clip(max=1)

    scores, is_sure = np.empty(len(rows), dtype=np.float32), probs > _SURE
    for fold in range(_FOLDS):
        inside = rows % _FOLDS == fold
        scores[inside] = probs[inside] * ceilings(is_sure & ~inside)[labels[inside]]
    cut = Evidence(np.sort(scores), np.sort(scores[hits])).lowest_cut_with(precision)
    cuts = logit((cut / ceilings(is_sure)).clip(0.5, 1)).astype(np.float32)
    return cuts, int(hits[scores > cut].sum()), int((scores > cut).sum())
