"""Every metric of a score matrix, overall and for groups of labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torchmetrics.functional.classification import multilabel_stat_scores

from slp_lightning.evaluation.matrices import decide, mean_or_none, prepare, ratio
from slp_lightning.evaluation.ranking import rank_by_label, rank_by_row

Metrics = dict[str, float | None]
_Labels = slice | np.ndarray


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
    scopes: dict[str, _Labels] = {"": slice(None)}
    scopes |= {f"{group}/": np.asarray(labels, dtype=np.intp) for group, labels in (groups or {}).items()}
    by_label, by_row = rank_by_label(logits, targets), rank_by_row(logits, targets)
    coverage = mean_or_none(by_row.coverage)

    metrics = _decision_metrics(logits, targets, thresholds, scopes)
    metrics |= {f"{scope}map": mean_or_none(by_label.ap[labels]) for scope, labels in scopes.items()}
    metrics |= {
        "ranking_ap": mean_or_none(by_row.ap),
        "macro_auc": mean_or_none(by_label.auc),
        "one_error": mean_or_none(by_row.one_error),
        # Rows with no true label count a little below 0, and may be most of the rows.
        "coverage": None if coverage is None else max(coverage, 0.0),
        "ranking_loss": mean_or_none(by_row.loss),
    }
    if thresholds is not None:
        at_half = _decision_metrics(logits, targets, None, scopes)
        metrics |= {f"at_half/{key}": value for key, value in at_half.items()}
    return metrics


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
    support = tp + fn
    precision, recall, f1 = np.where(support > 0, _precision_recall_f1(tp, fp, fn), np.nan)
    return LabelMetrics(support, precision, recall, f1, rank_by_label(logits, targets).ap)


def lower_is_better(key: str) -> bool:
    """Whether a metric improves as it falls. Prefixes are ignored.

    >>> lower_is_better("val/loss"), lower_is_better("val/tail/macro_f1")
    (True, False)
    """
    name = key.rpartition("/")[2]
    return name in {"one_error", "coverage"} or "loss" in name.split("_")


def _decision_metrics(
    logits: np.ndarray, targets: np.ndarray, thresholds: np.ndarray | None, scopes: Mapping[str, _Labels]
) -> Metrics:
    """The metrics that depend on the thresholds."""
    predicted = decide(logits, thresholds)
    counts = _confusion(predicted, targets)
    both, either = predicted & targets, predicted | targets

    metrics: Metrics = {}
    for scope, labels in scopes.items():
        tp, fp, fn = counts[:, labels]
        present = tp + fn > 0
        precision, recall, f1 = _precision_recall_f1(tp.sum(), fp.sum(), fn.sum())
        union = either[:, labels].sum(axis=1)
        values = {
            "micro_f1": f1,
            "macro_f1": ratio(ratio(2 * tp, 2 * tp + fp + fn).sum(), present.sum()),
            "micro_precision": precision,
            "micro_recall": recall,
            # Rows with nothing true and nothing predicted are left out: as ones, they would swamp a tail.
            "jaccard": ratio(ratio(both[:, labels].sum(axis=1), union).sum(), (union > 0).sum()),
        }
        metrics |= {scope + name: float(value) if present.any() else None for name, value in values.items()}

    num_known = logits.size - np.count_nonzero(np.isnan(logits))
    metrics["hamming_loss"] = float(counts[1:].sum() / num_known) if num_known else None
    return metrics


def _confusion(predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """True positives, false positives and false negatives of each label, 3 x C."""
    # Given decisions instead of scores, torchmetrics has no sigmoid to guess at.
    decisions, truth = (torch.from_numpy(matrix.astype(np.uint8)) for matrix in (predicted, targets))
    counts = multilabel_stat_scores(decisions, truth, targets.shape[1], average="none", validate_args=False)
    tp, fp, _tn, fn, _support = counts.reshape(-1, 5).numpy().T
    return np.stack([tp, fp, fn])


def _precision_recall_f1(tp: np.ndarray, fp: np.ndarray, fn: np.ndarray) -> np.ndarray:
    return np.stack([ratio(tp, tp + fp), ratio(tp, tp + fn), ratio(2 * tp, 2 * tp + fp + fn)])
