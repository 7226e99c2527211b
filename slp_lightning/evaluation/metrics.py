"""Every metric of a score matrix, overall and for groups of labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.context import ContextErrors
from slp_lightning.evaluation.decisions import confusion, jaccard_by_row, micro_and_macro, precision_recall_f1
from slp_lightning.evaluation.matrices import Scopes, defined_mean, label_scopes, ratio_or_nan
from slp_lightning.evaluation.ranking import label_ranking, row_ranking
from slp_lightning.evaluation.top_logits import Logits, Mask, Targets

__all__ = ["evaluate", "per_label"]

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
    logits: Logits,
    targets: Targets,
    *,
    thresholds: np.ndarray | None = None,
    groups: Mapping[str, Sequence[int]] | None = None,
    mask: Mask = None,
    unseen: sparse.csr_array | None = None,
    companions: np.ndarray | None = None,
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
        unseen: N x U, the rows' tags that are none of the C labels. With it, micro- and macro-F1 that count
            them as misses are added under `with_unseen/`.
        companions: From `find_companions`. With them, `out_of_context_auc` and `companion_error` are added.

    >>> metrics = evaluate(np.array([[2.0, -1.0], [-3.0, -2.0]]), np.array([[1, 1], [0, 0]]))
    >>> metrics["micro_recall"], metrics["map"]
    (0.5, 1.0)
    """
    cells, scopes = Cells.of(logits, targets, mask), label_scopes(groups)
    by_label, by_row = label_ranking(cells), row_ranking(cells)

    values = _decision_metrics(cells, thresholds, scopes)
    values |= {f"{scope}map": defined_mean(by_label.ap[labels]) for scope, labels in scopes.items()}
    values["macro_auc"] = defined_mean(by_label.auc)
    # Rows with no true label have a coverage a little below 0, and may be most of the rows.
    values |= {name: defined_mean(rows).clip(min=0) for name, rows in by_row._asdict().items()}
    if thresholds is not None:
        at_half = _decision_metrics(cells, None, scopes)
        values |= {f"at_half/{key}": value for key, value in at_half.items()}
    if companions is not None:
        values |= ContextErrors.of(cells, companions, thresholds).means()
    if unseen is not None:
        missed = unseen[cells.known_by_row > 0].sum(axis=0)
        counts = [confusion(cells.predicted(thresholds), cells.truth), np.outer([0, 0, 1], missed)]
        averages = micro_and_macro(*np.concatenate(counts, axis=1))
        values |= {f"with_unseen/{name}": averages[name] for name in ("micro_f1", "macro_f1")}
    return {key: None if np.isnan(value) else float(value) for key, value in values.items()}


def per_label(
    logits: Logits,
    targets: Targets,
    *,
    thresholds: np.ndarray | None = None,
    mask: Mask = None,
) -> LabelMetrics:
    """Each label's number of positives, precision, recall, F1 and average precision. See `evaluate`."""
    return label_metrics(Cells.of(logits, targets, mask), thresholds)


def label_metrics(cells: Cells, thresholds: np.ndarray | None) -> LabelMetrics:
    precision, recall, f1 = precision_recall_f1(*confusion(cells.predicted(thresholds), cells.truth))
    return LabelMetrics(cells.support, precision, recall, f1, label_ranking(cells).ap)


def lower_is_better(key: str) -> bool:
    """Whether a metric improves as it falls. Prefixes are ignored.

    >>> lower_is_better("val/loss"), lower_is_better("val/tail/macro_f1")
    (True, False)
    """
    name = key.rpartition("/")[2]
    return name == "coverage" or not {"loss", "error"}.isdisjoint(name.split("_"))


def _decision_metrics(cells: Cells, thresholds: np.ndarray | None, scopes: Scopes) -> dict[str, np.ndarray]:
    """The metrics that depend on the thresholds."""
    predicted, targets = cells.predicted(thresholds), cells.truth
    tp, fp, fn = confusion(predicted, targets)
    values: dict[str, np.ndarray] = {}
    for scope, labels in scopes.items():
        scoped = micro_and_macro(tp[labels], fp[labels], fn[labels])
        jaccard = defined_mean(jaccard_by_row(predicted[:, labels], targets[:, labels]))
        scoped["jaccard"] = np.where(np.isnan(scoped["micro_f1"]), np.nan, jaccard)
        values |= {scope + name: value for name, value in scoped.items()}
    values["hamming_loss"] = ratio_or_nan((fp + fn).sum(), cells.known_by_row.sum())
    return values
