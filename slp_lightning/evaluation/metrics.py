"""Every metric of a score matrix, overall and for groups of labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torchmetrics.functional.classification import multilabel_stat_scores

from slp_lightning.evaluation.decisions import decide, jaccard_by_row, micro_and_macro, precision_recall_f1
from slp_lightning.evaluation.matrices import (
    Scopes,
    defined_mean,
    label_scopes,
    prepare,
    ratio_or_nan,
    row_blocks,
)
from slp_lightning.evaluation.ranking import rank_by_label, rank_by_row

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class LabelMetrics:
    """One value for each label. All but `support` are NaN for a label with no positive."""

    support: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    ap: np.ndarray


def evaluate(
    logits: np.ndarray,
    targets: np.ndarray,
    *,
    thresholds: np.ndarray | None = None,
    groups: Mapping[str, Sequence[int]] | None = None,
    mask: np.ndarray | None = None,
) -> Metrics:
    """All metrics, under flat keys such as `map`, `tail/macro_f1` and `at_half/tail/macro_f1`.

    Values are fractions from 0 to 1, or None where undefined. That depends on the targets alone, so a key
    has a value in every epoch or in none. Macro averages cover the labels that have a positive.

    Args:
        logits: Scores, N x C.
        targets: True labels, N x C.
        thresholds: C cuts in logit space; a label is predicted when its logit is above its cut. Without
            them the cut is 0. With them, the results at 0 are added under `at_half/`.
        groups: The positions of the labels in each named group.
        mask: N x C, true where the target is known. Other entries take no part.

    >>> metrics = evaluate(np.array([[2.0, -1.0], [-3.0, -2.0]]), np.array([[1, 1], [0, 0]]))
    >>> metrics["micro_recall"], metrics["map"]
    (0.5, 1.0)
    """
    logits, targets = prepare(logits, targets, mask)
    scopes = label_scopes(groups)
    by_label, by_row = rank_by_label(logits, targets), rank_by_row(logits, targets)

    values = _decision_metrics(logits, targets, thresholds, scopes)
    values |= {f"{scope}map": defined_mean(by_label.ap[labels]) for scope, labels in scopes.items()}
    values["macro_auc"] = defined_mean(by_label.auc)
    # Rows with no true label have a coverage a little below 0, and may be most of the rows.
    values |= {name: defined_mean(rows).clip(min=0) for name, rows in by_row._asdict().items()}
    if thresholds is not None:
        at_half = _decision_metrics(logits, targets, None, scopes)
        values |= {f"at_half/{key}": value for key, value in at_half.items()}
    return {key: None if np.isnan(value) else float(value) for key, value in values.items()}


def per_label(
    logits: np.ndarray,
    targets: np.ndarray,
    *,
    thresholds: np.ndarray | None = None,
    mask: np.ndarray | None = None,
) -> LabelMetrics:
    """Each label's number of positives, precision, recall, F1 and average precision. See `evaluate`."""
    logits, targets = prepare(logits, targets, mask)
    tp, fp, fn = _confusion(decide(logits, thresholds), targets)
    precision, recall, f1 = precision_recall_f1(tp, fp, fn)
    return LabelMetrics(tp + fn, precision, recall, f1, rank_by_label(logits, targets).ap)


def lower_is_better(key: str) -> bool:
    """Whether a metric improves as it falls. Prefixes are ignored.

    >>> lower_is_better("val/loss"), lower_is_better("val/tail/macro_f1")
    (True, False)
    """
    name = key.rpartition("/")[2]
    return name == "coverage" or not {"loss", "error"}.isdisjoint(name.split("_"))


def _decision_metrics(
    logits: np.ndarray, targets: np.ndarray, thresholds: np.ndarray | None, scopes: Scopes
) -> dict[str, np.ndarray]:
    """The metrics that depend on the thresholds."""
    predicted = decide(logits, thresholds)
    tp, fp, fn = _confusion(predicted, targets)
    values: dict[str, np.ndarray] = {}
    for scope, labels in scopes.items():
        scoped = micro_and_macro(tp[labels], fp[labels], fn[labels])
        jaccard = defined_mean(jaccard_by_row(predicted[:, labels], targets[:, labels]))
        scoped["jaccard"] = np.where(np.isnan(scoped["micro_f1"]), np.nan, jaccard)
        values |= {scope + name: value for name, value in scoped.items()}
    values["hamming_loss"] = ratio_or_nan((fp + fn).sum(), (~np.isnan(logits)).sum())
    return values


def _confusion(predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """True positives, false positives and false negatives of each label, 3 x C."""
    counts = torch.zeros(targets.shape[1], 5, dtype=torch.int64)
    for block in row_blocks(targets):
        # Given decisions instead of scores, torchmetrics has no sigmoid to guess at.
        decisions, truth = (torch.from_numpy(rows[block].astype(np.uint8)) for rows in (predicted, targets))
        counts += multilabel_stat_scores(decisions, truth, len(counts), average="none", validate_args=False)
    tp, fp, _tn, fn, _support = counts.numpy().T
    return np.stack([tp, fp, fn])
