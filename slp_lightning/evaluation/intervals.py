"""How far the headline figures of a split can be trusted."""

from collections.abc import Mapping, Sequence

import numpy as np

from slp_lightning.evaluation.bootstrap import RowBootstrap
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.matrices import label_scopes, ratio_or_nan
from slp_lightning.evaluation.metrics import Metrics
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.top_labels import headline_by_row

HEADLINE = {"micro_f1": "micro-F1", "macro_f1": "macro-F1", "map": "mAP"}

_Z = 1.96
# The resamples give only a standard error, for which few will do. A large split's hardly matters.
_FEWEST_RESAMPLES, _MOST_RESAMPLES, _WORK = 40, 200, 4_000_000


def intervals(
    scores: Scores, thresholds: np.ndarray, calibration: Calibration, groups: Mapping[str, Sequence[int]]
) -> Metrics:
    """95% intervals under keys such as `low/map` and `high/tail/macro_f1`, and each group's `covered_share`.

    An interval says how a figure varies between splits of this size. It does not remove the gain that a
    macro average has from the labels that a small split lacks: see `expectation`.
    """
    cells, scopes = Cells.of(scores.logits, scores.targets, scores.mask), label_scopes(groups)
    size = len(cells.logits) + cells.num_labels + cells.truth.nnz
    resamples = int(np.clip(_WORK // size, _FEWEST_RESAMPLES, _MOST_RESAMPLES))
    bootstrap = RowBootstrap(scores.targets, groups=groups, resamples=resamples, halves=True)
    resampled, found = bootstrap.headline(cells, thresholds), {}
    for scope, labels in scopes.items():
        support = cells.support[labels]
        for name in HEADLINE if scope else (*HEADLINE, "micro_precision", "micro_recall"):
            value, others = resampled[scope + name][0], resampled[scope + name][1:]
            found[scope + name] = _interval(value, _variance(others), support.sum())
    for name, by_row in headline_by_row(cells, calibration).items():
        defined = by_row[~np.isnan(by_row)]
        mean, variance = ratio_or_nan(np.array([defined.sum(), _variance(defined)]), np.full(2, len(defined)))
        found[name] = _interval(float(mean), float(variance), len(defined))

    values = {
        f"{end}/{key}": ends[at] for at, end in enumerate(("low", "high")) for key, ends in found.items()
    }
    for scope, labels in scopes.items():
        covered = cells.support[labels] > 0
        values[f"{scope}covered_share"] = float(covered.mean()) if len(covered) else np.nan
    return {key: None if np.isnan(value) else value for key, value in values.items()}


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
