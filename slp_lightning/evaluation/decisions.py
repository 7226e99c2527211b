"""Metrics of thresholded decisions. A result is NaN where it is undefined."""

import numpy as np

from slp_lightning.evaluation.matrices import defined_mean, ratio, ratio_or_nan


def decide(logits: np.ndarray, thresholds: np.ndarray | None) -> np.ndarray:
    """Which labels are predicted: those whose logit is above their cut, or above 0 with no cuts."""
    if thresholds is None:
        return logits > 0
    cuts = np.asarray(thresholds)
    if cuts.shape != logits.shape[1:] or np.isnan(cuts).any():
        raise ValueError(f"thresholds must be {logits.shape[1]} cuts, one for each label and none NaN.")
    return logits > cuts


def precision_recall_f1(tp: np.ndarray, fp: np.ndarray, fn: np.ndarray) -> np.ndarray:
    """The three, stacked. They are undefined with no positive, and 0 if positives exist but none is found."""
    values = [ratio(tp, tp + fp), ratio(tp, tp + fn), ratio(2 * tp, 2 * tp + fp + fn)]
    return np.where(tp + fn > 0, values, np.nan)


def micro_and_macro(tp: np.ndarray, fp: np.ndarray, fn: np.ndarray) -> dict[str, np.ndarray]:
    """Averages over the labels, which lie along the first axis of the counts."""
    precision, recall, f1 = precision_recall_f1(tp.sum(axis=0), fp.sum(axis=0), fn.sum(axis=0))
    macro_f1 = defined_mean(precision_recall_f1(tp, fp, fn)[2])
    return {"micro_f1": f1, "macro_f1": macro_f1, "micro_precision": precision, "micro_recall": recall}


def jaccard_by_row(predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Intersection over union of each row's predicted and true labels.

    It is undefined when both are empty: counted as ones, such rows would swamp the score of a rare group.
    """
    return ratio_or_nan((predicted & targets).sum(axis=1), (predicted | targets).sum(axis=1))
