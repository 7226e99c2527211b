"""Every metric of a score matrix, overall and for groups of labels.

`metric_values` assembles them for a split and for its resamples alike. `evaluate_top_labels` adds those of
each row's most probable labels, which need a calibration.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.cells import Cells, confusion, micro_and_macro, precision_recall_f1
from slp_lightning.evaluation.context import split_by_companion
from slp_lightning.evaluation.matrices import defined_mean, ratio_or_nan, row_blocks, weighted_sum
from slp_lightning.evaluation.ranking import LabelRanking, row_ranking
from slp_lightning.evaluation.titles import HEADLINE_KEYS, TITLES
from slp_lightning.evaluation.top_logits import Logits, Mask, Targets
from slp_lightning.preprocessing.hierarchy import Hierarchy

__all__ = ["evaluate", "per_label"]

Metrics = dict[str, float | None]
Values = dict[str, np.ndarray]
LabelGroups = Mapping[str, Sequence[int]]
_Scopes = dict[str, slice | np.ndarray]
# From the weights of the rows in some resamples, N x B or None, to B values of each of some metrics.
_Statistic = Callable[[np.ndarray | None], Values]

HEADLINE = {key: TITLES[key] for key in HEADLINE_KEYS}
KS = (1, 3, 5)

_CALIBRATION_BINS = 10
_LOWEST_LOGIT = -1e38
_DISCOUNTS = 1 / np.log2(np.arange(max(KS)) + 2)
# Resamples are scored in blocks whose temporaries hold about this many numbers.
_BLOCK_ENTRIES, _MIN_BLOCK = 1 << 20, 8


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
    groups: LabelGroups | None = None,
    mask: Mask = None,
    unseen: sparse.csr_array | None = None,
    companions: np.ndarray | None = None,
    count_unseen: bool = False,
) -> Metrics:
    """All metrics, under flat keys such as `map`, `tail/macro_f1` and `at_half/tail/macro_f1`.

    Values are fractions from 0 to 1, or None where undefined. That depends on the targets alone, so a key
    has a value in every epoch or in none. Macro averages cover the labels that have a positive.

    Args:
        logits: Scores, N x C.
        targets: True labels, N x C.
        thresholds: C logits; a label is predicted when its logit is above its threshold. Without
            them that is 0. With them, the results at 0 are added under `at_half/`.
        groups: The positions of the labels in each named group.
        mask: N x C, true where the target is known. Other entries take no part.
        unseen: N x U, the rows' tags that are none of the C labels. With it, micro- and macro-F1 that count
            them as misses are added under `with_unseen/`.
        companions: From `find_companions`. With them, `out_of_context_auc` and `companion_error` are added.
        count_unseen: Count the `unseen` tags as misses in `micro_f1` and `micro_recall` too.

    >>> metrics = evaluate(np.array([[2.0, -1.0], [-3.0, -2.0]]), np.array([[1, 1], [0, 0]]))
    >>> metrics["micro_recall"], metrics["map"]
    (0.5, 1.0)
    """
    cells = Cells(logits, targets, mask, unseen.sum(axis=1) if count_unseen and unseen is not None else None)
    values = {key: one[0] for key, one in metric_values(cells, thresholds, groups, companions).items()}
    if unseen is not None:
        missed = unseen[cells.known_by_row > 0].sum(axis=0)
        counts = [confusion(cells.predicted(thresholds), cells.truth), np.outer([0, 0, 1], missed)]
        averages = micro_and_macro(*np.concatenate(counts, axis=1))
        values |= {f"with_unseen/{name}": averages[name] for name in ("micro_f1", "macro_f1")}
    return {key: None if np.isnan(value) else float(value) for key, value in values.items()}


def per_label(
    logits: Logits, targets: Targets, *, thresholds: np.ndarray | None = None, mask: Mask = None
) -> LabelMetrics:
    """Each label's number of positives, precision, recall, F1 and average precision. See `evaluate`."""
    return label_metrics(Cells(logits, targets, mask), thresholds)


def label_metrics(cells: Cells, thresholds: np.ndarray | None) -> LabelMetrics:
    precision, recall, f1 = precision_recall_f1(*confusion(cells.predicted(thresholds), cells.truth))
    return LabelMetrics(cells.support, precision, recall, f1, LabelRanking(cells).ap_and_auc()[0][:, 0])


def headline_metrics(cells: Cells, thresholds: np.ndarray | None) -> dict[str, float]:
    """The metrics of the decisions, mAP and macro AUC alone; NaN where undefined."""
    return {key: float(one[0]) for key, one in metric_values(cells, thresholds, quick=True).items()}


def lower_is_better(key: str) -> bool:
    """Whether a metric improves as it falls. Prefixes are ignored.

    >>> lower_is_better("val/loss"), lower_is_better("val/tail/macro_f1")
    (True, False)
    """
    name = key.rpartition("/")[2]
    return name == "coverage" or not {"loss", "error"}.isdisjoint(name.split("_"))


def label_scopes(groups: LabelGroups | None) -> _Scopes:
    """The labels behind each prefix of a metric's key: all for "", and a group's for "tail/"."""
    named = {f"{group}/": np.asarray(labels, dtype=np.intp) for group, labels in (groups or {}).items()}
    return {"": slice(None), **named}


def metric_values(
    cells: Cells,
    thresholds: np.ndarray | None,
    groups: LabelGroups | None = None,
    companions: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    quick: bool = False,
) -> Values:
    """The metrics of `evaluate`, each with a value for every resample; NaN where undefined.

    Args:
        weights: N x B, how often each row occurs in each resample. None is the split itself, and B is 1.
        quick: Leave out the rankings within rows, and `at_half/`.
    """
    scopes = label_scopes(groups)
    statistics = [_decisions(cells, thresholds, scopes), _label_rankings(cells, scopes)]
    if not quick:
        statistics.append(_row_means(row_ranking(cells)))
        if thresholds is not None:
            statistics.append(_decisions(cells, None, scopes, "at_half/"))
    if companions is not None:
        statistics.append(_context_errors(cells, thresholds, companions))

    blocks: Iterable[np.ndarray | None] = [None]
    if weights is not None:
        step = max(_MIN_BLOCK, _BLOCK_ENTRIES // (cells.num_labels + cells.truth.nnz))
        blocks = (weights[:, start : start + step].copy() for start in range(0, weights.shape[1], step))
    parts = [
        {key: value for statistic in statistics for key, value in statistic(block).items()}
        for block in blocks
    ]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _decisions(cells: Cells, thresholds: np.ndarray | None, scopes: _Scopes, prefix: str = "") -> _Statistic:
    """The metrics that depend on the thresholds."""
    predicted, truth = cells.predicted(thresholds), cells.truth
    by_label = [entries.T.astype(np.float32) for entries in (predicted * truth, predicted, truth)]
    jaccard = _row_means({at: _jaccard(predicted[:, own], truth[:, own]) for at, own in scopes.items()})

    def statistic(weights: np.ndarray | None) -> Values:
        tp, given, support = (weighted_sum(entries, weights) for entries in by_label)
        unseen, known = weighted_sum(np.stack([cells.unseen, cells.known_by_row]), weights)
        fp, fn, jaccards = given - tp, support - tp, jaccard(weights)
        values: Values = {}
        for scope, labels in scopes.items():
            scoped = micro_and_macro(tp[labels], fp[labels], fn[labels], 0 if scope else unseen)
            scoped["jaccard"] = np.where(np.isnan(scoped["micro_f1"]), np.nan, jaccards[scope])
            values |= {prefix + scope + name: value for name, value in scoped.items()}
        return values | {f"{prefix}hamming_loss": ratio_or_nan((fp + fn).sum(axis=0), known)}

    return statistic


def _jaccard(predicted: sparse.csr_array, truth: sparse.csr_array) -> np.ndarray:
    """Intersection over union of each row's predicted and true labels.

    It is undefined when both are empty: counted as ones, such rows would swamp the score of a rare group.
    """
    both = (predicted * truth).sum(axis=1)
    return ratio_or_nan(both, predicted.sum(axis=1) + truth.sum(axis=1) - both)


def _label_rankings(cells: Cells, scopes: _Scopes) -> _Statistic:
    ranking = LabelRanking(cells)

    def statistic(weights: np.ndarray | None) -> Values:
        ap, auc = ranking.ap_and_auc(weights)
        values = {f"{scope}map": defined_mean(ap[labels]) for scope, labels in scopes.items()}
        return values | {"macro_auc": defined_mean(auc)}

    return statistic


def _row_means(by_row: Values) -> _Statistic:
    """Each metric's mean over the rows on which it is defined."""
    values = np.stack(list(by_row.values()))
    summands = sparse.csr_array(np.concatenate([np.nan_to_num(values), ~np.isnan(values)]))

    def statistic(weights: np.ndarray | None) -> Values:
        # Rows with no true label have a coverage a little below 0, and may be most of the rows.
        means = ratio_or_nan(*np.split(weighted_sum(summands, weights), 2)).clip(min=0)
        return dict(zip(by_row, means, strict=True))

    return statistic


def _context_errors(cells: Cells, thresholds: np.ndarray | None, companions: np.ndarray) -> _Statistic:
    beside, alone, _ = split_by_companion(cells, companions)
    ranking, given = LabelRanking(cells, among=(alone, beside)), beside * cells.predicted(thresholds)
    return lambda weights: {
        "out_of_context_auc": defined_mean(ranking.ap_and_auc(weights)[1]),
        "companion_error": defined_mean(
            ratio_or_nan(weighted_sum(given.T, weights), weighted_sum(beside.T, weights))
        ),
    }


def evaluate_hierarchy(cells: Cells, thresholds: np.ndarray | None, hierarchy: Hierarchy) -> Metrics:
    """Scores of the predicted and the true labels, each with all its ancestors (Kiritchenko et al. 2005).

    They are `hierarchical_f1`, its precision and recall, and micro- and macro-F1 under `level_1/` and so on.
    """
    implied = (hierarchy.ancestors + sparse.eye_array(*hierarchy.ancestors.shape)).astype(bool)
    counts = confusion(cells.predicted(thresholds) @ implied, cells.truth @ implied)
    overall = micro_and_macro(counts[0], counts[1], counts[2], cells.unseen.sum())
    values = {f"hierarchical_{name}": overall[f"micro_{name}"] for name in ("f1", "precision", "recall")}
    for level in np.unique(hierarchy.levels):
        own = micro_and_macro(*counts[:, hierarchy.levels == level])
        values |= {f"level_{level}/{name}": own[name] for name in ("micro_f1", "macro_f1")}
    return {key: None if np.isnan(value) else float(value) for key, value in values.items()}


def inverse_propensities(label_counts: np.ndarray, num_rows: int) -> np.ndarray:
    """The weight of a hit on each label, by Jain, Prabhu and Varma (KDD 2016) with A = 0.55 and B = 1.5."""
    scale = max(np.log(max(num_rows, 1)) - 1, 0) * 2.5**0.55
    return 1 + scale * (np.asarray(label_counts) + 1.5) ** -0.55


def evaluate_top_labels(
    logits: Logits,
    targets: Targets,
    *,
    calibration: Calibration,
    label_weights: np.ndarray,
    mask: Mask = None,
    unseen: sparse.csr_array | None = None,
) -> dict[str, float | None]:
    """`precision_at_K`, `ndcg_at_K`, their `ps_` forms, `recall_at_K` and the two calibration errors.

    Labels are ranked by calibrated probability, as users see them. Values are fractions from 0 to 1, or None
    where undefined.

    Args:
        logits: Raw scores, N x C.
        targets: True labels, N x C.
        calibration: Turns the logits into probabilities.
        label_weights: Each label's inverse propensity.
        mask: N x C, true where the target is known. Other entries take no part.
        unseen: N x U, the rows' tags that are none of the C labels. With it, precision, recall and nDCG that
            count them as misses are added under `with_unseen/`.
    """
    cells = Cells(logits, targets, mask)
    labels, probs, hits = top_cells(cells, calibration)
    values = {key: defined_mean(rows) for key, rows in top_labels_by_row(cells, hits).items()}
    if unseen is not None:
        with_unseen = top_labels_by_row(cells, hits, unseen.sum(axis=1))
        values |= {f"with_unseen/{key}": defined_mean(rows) for key, rows in with_unseen.items()}
    best = _heaviest(cells.truth, label_weights, hits.shape[1])
    for k in KS:
        gains, ideal = hits[:, :k] * label_weights[labels[:, :k]], best[:, :k]
        discounts = _DISCOUNTS[: gains.shape[1]]
        per_ideal = ratio_or_nan(np.ones(len(gains)), (ideal > 0) @ discounts)
        values[f"ps_precision_at_{k}"] = ratio_or_nan(gains.sum(), ideal.sum())
        values[f"ps_ndcg_at_{k}"] = ratio_or_nan(
            np.nansum(gains @ discounts * per_ideal), np.nansum(ideal @ discounts * per_ideal)
        )
    values["calibration_error"] = _calibration_error(probs, hits)
    values["raw_calibration_error"] = _calibration_error(
        *top_cells(cells, Calibration.identity(cells.num_labels))[1:]
    )
    # A perfect ranking adds the same weights in another order, and can round to just above 1.
    return {key: None if np.isnan(value) else min(float(value), 1.0) for key, value in values.items()}


def top_labels_by_row(cells: Cells, hits: np.ndarray, unseen: np.ndarray | int = 0) -> Values:
    """Each row's precision, recall and nDCG at each K, from its hits in rank order; NaN where undefined."""
    is_counted = cells.known_by_row > 0
    num_true = cells.truth.sum(axis=1) + unseen * is_counted
    values, best_gains = {}, np.append(0, _DISCOUNTS.cumsum())
    for k in KS:
        found = hits[:, :k]
        gains = found @ _DISCOUNTS[: found.shape[1]]
        values[f"precision_at_{k}"] = ratio_or_nan(found.sum(axis=1), k * is_counted)
        values[f"recall_at_{k}"] = ratio_or_nan(found.sum(axis=1), num_true)
        values[f"ndcg_at_{k}"] = ratio_or_nan(gains, best_gains[np.minimum(num_true, k)])
    return values


def _heaviest(truth: sparse.csr_array, label_weights: np.ndarray, count: int) -> np.ndarray:
    """The weights of each row's `count` heaviest true labels, descending and filled up with 0."""
    rows, labels = truth.nonzero()
    weights = label_weights[labels]
    weights, places = weights[np.lexsort((-weights, rows))], np.arange(len(rows)) - truth.indptr[rows]
    best, kept = np.zeros((truth.shape[0], count)), places < count
    best[rows[kept], places[kept]] = weights[kept]
    return best


def top_cells(cells: Cells, calibration: Calibration) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's best labels, their probabilities (NaN if unknown) and hits. Ties go to the earlier label."""
    places = np.empty((len(cells.logits), min(max(KS), cells.logits.shape[1])), dtype=np.intp)
    for rows in row_blocks(cells.logits):
        # An unknown entry ranks below every other, but above those that are taken already.
        scores = calibration.for_cells(cells, rows).logits(cells.logits[rows])
        scores = np.nan_to_num(scores, nan=2 * _LOWEST_LOGIT, neginf=_LOWEST_LOGIT)
        for rank in range(places.shape[1]):
            places[rows, rank] = best = scores.argmax(axis=1)
            scores[np.arange(len(scores)), best] = -np.inf
    labels, logits, hits = (
        np.take_along_axis(grid, places, 1) for grid in (cells.labels, cells.logits, cells.hits)
    )
    return labels, calibration.take(labels).probabilities(logits), hits


def _calibration_error(probs: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The gap between the mean probability and the share of hits, averaged over equal bins by their size."""
    known = ~np.isnan(probs)
    bins = np.minimum((probs[known] * _CALIBRATION_BINS).astype(np.intp), _CALIBRATION_BINS - 1)
    return ratio_or_nan(np.abs(np.bincount(bins, probs[known] - hits[known])).sum(), known.sum())
