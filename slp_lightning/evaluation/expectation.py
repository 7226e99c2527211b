"""When a split is too small for its figures to be taken as they are, and what to expect instead."""

from math import hypot

import numpy as np

from slp_lightning.evaluation.intervals import HEADLINE
from slp_lightning.evaluation.metrics import Metrics

# A split is thin if more than this share of the labels are on one of its rows or none.
_MOST_THIN_LABELS = 0.3
_WIDEST_INTERVAL = 0.1


def is_thin(support: np.ndarray, label_counts: np.ndarray) -> bool:
    """Whether so many labels have next to no row in a split that its macro averages are flattered."""
    return bool((support[label_counts > 0] < 2).mean() > _MOST_THIN_LABELS) if label_counts.any() else False


def is_noisy(metrics: Metrics, split: str) -> bool:
    """Whether chance alone moves a headline figure by more than five points."""
    return any(2 * _margin(metrics, split, key) > _WIDEST_INTERVAL for key in HEADLINE)


def expectation(metrics: Metrics) -> Metrics:
    """`val/expected_low/map` and the like: a range for as many new rows as there are out-of-fold ones.

    A small test split flatters: a label that it lacks drops out with its false alarms, and the others have
    few negatives to outrank. Resampling that split cannot show this. The out-of-fold figure is free of it,
    but comes from models that saw fewer rows. So the range runs from that figure halfway to the test figure,
    and is widened by the noise of both and of the new rows. It is a rule of thumb, which
    `benchmarks/expectation.py` checks.

    Args:
        metrics: Those of a test split and of out-of-fold scores, with their intervals.
    """
    ranges: Metrics = {}
    for key in HEADLINE:
        test, out_of_fold = metrics[f"test/{key}"], metrics[f"val/{key}"]
        if test is not None and out_of_fold is not None:
            low, high = sorted([out_of_fold, (out_of_fold + test) / 2])
            margin = hypot(2**0.5 * _margin(metrics, "val", key), _margin(metrics, "test", key) / 2)
            ranges[f"val/expected_low/{key}"] = max(low - margin, 0.0)
            ranges[f"val/expected_high/{key}"] = min(high + margin, 1.0)
    return ranges


def _margin(metrics: Metrics, split: str, key: str) -> float:
    return ((metrics[f"{split}/high/{key}"] or 0) - (metrics[f"{split}/low/{key}"] or 0)) / 2
