"""How far a split's metrics can be trusted: the bootstrap over its rows, and the intervals from it.

A resample is a weight for each row: how often it was drawn. So the scores are sorted once, and the sums of
all resamples are sparse products.
"""

from collections.abc import Sequence

import numpy as np

from slp_lightning.errors import InputError
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.metrics import (
    LabelGroups,
    Metrics,
    Values,
    label_scopes,
    metric_values,
    top_cells,
    top_labels_by_row,
)
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.titles import HEADLINE_KEYS
from slp_lightning.evaluation.top_logits import Logits, Mask, Targets

__all__ = ["RowBootstrap"]

_Z = 1.96
_FEWEST_RESAMPLES, _MOST_RESAMPLES, _WORK = 40, 200, 4_000_000
# Out-of-fold scores come from other models than the one that is shipped, an error that no resample shows.
_OUT_OF_FOLD_VARIANCE = 2


class RowBootstrap:
    """Resamples of one test set, drawn with replacement and shared by every run that is scored on it.

    Args:
        targets: True labels, N x C.
        groups: The positions of the labels in each named group.
        mask: N x C, true where the target is known.
        resamples: How many to draw. No p-value can be below 2 / (resamples + 1).
        seed: Decides the draws.
        halves: Take each row twice or not at all. A label with one row is then left out of half the resamples
            instead of 37%, without which a macro average over rare labels seems to vary a quarter too little.
        row_groups: The number of each row's group, such as its copies. A group is drawn whole.
        unseen: Each row's number of tags that the model cannot know, which are misses in micro-F1 and recall.

    Attributes:
        weights: How often each row occurs, N x (1 + resamples). The first column is the test set itself.
    """

    def __init__(
        self,
        targets: Targets,
        *,
        groups: LabelGroups | None = None,
        mask: Mask = None,
        resamples: int = 1000,
        seed: int = 0,
        halves: bool = False,
        row_groups: np.ndarray | None = None,
        unseen: np.ndarray | None = None,
    ) -> None:
        if resamples < 1:
            raise InputError(f"The bootstrap needs at least 1 resample, not {resamples}.")
        self._targets, self._mask, self._groups, self._unseen = targets, mask, groups, unseen

        num_rows, generator = np.shape(targets)[0], np.random.default_rng(seed)
        # Float32 halves the time, and its sums of counts are exact up to 16 million rows.
        self.weights = np.ones((num_rows, 1 + resamples), dtype=np.float32)
        found, group_of_row = np.unique_inverse(np.arange(num_rows) if row_groups is None else row_groups)
        for column in self.weights.T[1:]:
            drawn = generator.integers(2 if halves else len(found), size=len(found))
            column[:] = (2 * drawn if halves else np.bincount(drawn, minlength=len(found)))[group_of_row]

    def evaluate(
        self, logits: Logits, thresholds: np.ndarray | None = None, companions: np.ndarray | None = None
    ) -> Values:
        """What `metrics.evaluate` gives for one run, on the test set and then on each resample.

        Returns:
            For each of its keys, 1 + resamples values, NaN where undefined.
        """
        cells = Cells(logits, self._targets, self._mask, self._unseen)
        return metric_values(cells, thresholds, self._groups, companions, self.weights)


def resampled_headline(
    scores: Scores, thresholds: np.ndarray, groups: LabelGroups | None = None, effort: int = 1
) -> Values:
    """The F1s, precision, recall and mAP: on the rows, and then on enough resamples for a standard error.

    The resamples depend on the targets alone, so those of two models are paired.

    Args:
        effort: Draw this many times as many, where a verdict rests on the standard error.
    """
    cells = scores.cells()
    # Few will do, and a large split's standard error hardly matters.
    size = len(cells.logits) + cells.num_labels + cells.truth.nnz
    resamples = effort * int(np.clip(_WORK // size, _FEWEST_RESAMPLES, _MOST_RESAMPLES))
    bootstrap = RowBootstrap(scores.targets, resamples=resamples, halves=True, row_groups=scores.row_groups)
    return metric_values(cells, thresholds, groups, weights=bootstrap.weights, quick=True)


def intervals(
    scores: Scores, thresholds: np.ndarray, calibration: Calibration, groups: LabelGroups
) -> Metrics:
    """95% intervals under keys such as `low/map` and `high/tail/macro_f1`, and each group's `covered_share`.

    An interval says how a figure varies between splits of this size. It does not remove the gain that a
    macro average has from the labels that a small split lacks.
    """
    cells, scopes = scores.cells(), label_scopes(groups)
    resampled, found = resampled_headline(scores, thresholds, groups), {}
    for scope, labels in scopes.items():
        support = cells.support[labels]
        for name in HEADLINE_KEYS if scope else (*HEADLINE_KEYS, "micro_precision", "micro_recall"):
            value, others = resampled[scope + name][0], resampled[scope + name][1:]
            found[scope + name] = _interval(value, _variance(others), support.sum())
    by_row = top_labels_by_row(cells, top_cells(cells, calibration)[2])
    for name in ("precision_at_1", "recall_at_5", "ndcg_at_5"):
        found[name] = _share(_by_group(scores, np.nan_to_num(by_row[name]), ~np.isnan(by_row[name])))[1:]

    values = {
        f"{end}/{key}": ends[at] for at, end in enumerate(("low", "high")) for key, ends in found.items()
    }
    for scope, labels in scopes.items():
        covered = cells.support[labels] > 0
        values[f"{scope}covered_share"] = float(covered.mean()) if len(covered) else np.nan
    return {key: None if np.isnan(value) else value for key, value in values.items()}


def pooled_micro_f1(parts: Sequence[Scores], thresholds: np.ndarray) -> list[float | None]:
    """The micro-F1 of out-of-fold scores and any others together, and the ends of its 95% interval."""
    sums = []
    for scores in parts:
        predicted, truth = (cells := scores.cells()).predicted(thresholds), cells.truth
        sizes = predicted.sum(axis=1) + truth.sum(axis=1) + cells.unseen
        sums.append(_by_group(scores, 2 * (predicted * truth).sum(axis=1), sizes))
    return [None if np.isnan(one) else one for one in _share(np.hstack(sums), _OUT_OF_FOLD_VARIANCE)]


def _by_group(scores: Scores, parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """2 x groups: each group's sum of its rows' parts, and of their wholes."""
    groups = np.arange(len(scores.logits)) if scores.row_groups is None else scores.row_groups
    return np.array([np.bincount(groups, parts), np.bincount(groups, wholes)])


def _share(sums: np.ndarray, inflation: float = 1) -> tuple[float, float, float]:
    """The groups' parts over their wholes, and its interval. The variance is the limit of the bootstrap's."""
    parts, wholes = sums[:, sums[1] > 0]
    if not len(wholes):
        return np.nan, np.nan, np.nan
    value = float(parts.sum() / wholes.sum())
    variance = inflation * _variance(parts - value * wholes) * len(wholes) / wholes.sum() ** 2
    return value, *_interval(value, variance, len(wholes))


def _variance(values: np.ndarray) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.var(ddof=1)) if len(defined) > 1 else 0.0


def _interval(value: float, variance: float, cases: int) -> tuple[float, float]:
    """Wilson's interval, for as many trials as would give a share this variance.

    Percentiles of the resamples would lie too high, as a resample lacks even more labels than its split. And
    they would call a perfect score on a few `cases` certain.

    >>> [round(end, 2) for end in _interval(1.0, 0.0, 10)]
    [0.72, 1.0]
    """
    if np.isnan(value):
        return np.nan, np.nan
    value = min(float(value), 1.0)
    spread = value * (1 - value)
    pull = _Z**2 / float(spread / variance if min(spread, variance) > 1e-12 else cases)
    centre, margin = (value + pull / 2) / (1 + pull), (pull * spread + pull**2 / 4) ** 0.5 / (1 + pull)
    return max(min(centre - margin, value), 0.0), min(max(centre + margin, value), 1.0)
