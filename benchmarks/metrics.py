"""Per-label thresholds and all metrics on a large score matrix, beside scikit-learn, in CPU time.

Run as `python -m benchmarks.metrics`. It fails if the two disagree on a metric.
"""

import argparse
import time

import numpy as np
from sklearn import metrics as sk

from benchmarks._timing import show
from slp_lightning.evaluation.groups import frequency_groups
from slp_lightning.evaluation.metrics import evaluate
from slp_lightning.evaluation.thresholds import PerLabel

TARGET_SPEED_UP = 3


def zipf_scores(num_rows: int, num_labels: int) -> tuple[np.ndarray, np.ndarray]:
    """Logits and targets with about three labels a row. No row or label is empty, so definitions agree."""
    generator = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, num_labels + 1)
    frequencies /= frequencies.sum()
    targets = np.zeros((num_rows, num_labels), dtype=bool)
    np.put_along_axis(targets, generator.choice(num_labels, (num_rows, 3), p=frequencies), True, axis=1)
    targets[generator.integers(num_rows, size=num_labels), np.arange(num_labels)] = True
    return generator.standard_normal(targets.shape, dtype=np.float32) + np.float32(3) * targets - 3, targets


def scikit_learn_thresholds(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each label's best F1. This is less work than Lin and Lin's rule, which scikit-learn lacks."""
    cuts = []
    for scores, truth in zip(logits.T, targets.T, strict=True):
        precision, recall, candidates = sk.precision_recall_curve(truth, scores)
        f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
        cuts.append(candidates[f1[:-1].argmax()])
    return np.array(cuts)


def scikit_learn_metrics(
    logits: np.ndarray, targets: np.ndarray, thresholds: np.ndarray, groups: dict[str, list[int]]
) -> dict[str, float]:
    """The same keys as `evaluate`, with each label's counts and AP computed once for all groups."""
    scopes = {"": list(range(logits.shape[1]))} | {f"{name}/": at for name, at in groups.items() if at}
    ap = sk.average_precision_score(targets, logits, average=None)
    values = {f"{scope}map": ap[labels].mean() for scope, labels in scopes.items()}
    values |= {
        "macro_auc": sk.roc_auc_score(targets, logits),
        "ranking_ap": sk.label_ranking_average_precision_score(targets, logits),
        "ranking_loss": sk.label_ranking_loss(targets, logits),
        "coverage": (sk.coverage_error(targets, logits) - 1) / logits.shape[1],
        "one_error": 1 - targets[np.arange(len(logits)), logits.argmax(axis=1)].mean(),
    }
    for prefix, predicted in [("", logits > thresholds), ("at_half/", logits > 0)]:
        _, fp, fn, tp = sk.multilabel_confusion_matrix(targets, predicted).reshape(-1, 4).T
        values[f"{prefix}hamming_loss"] = (fp + fn).sum() / targets.size
        for scope, labels in scopes.items():
            hits, extra, missed = tp[labels], fp[labels], fn[labels]
            truth, decisions = targets[:, labels], predicted[:, labels]
            used = (truth | decisions).any(axis=1)
            scoped = {
                "micro_f1": 2 * hits.sum() / (2 * hits + extra + missed).sum(),
                "macro_f1": np.mean(2 * hits / (2 * hits + extra + missed)),
                "micro_precision": hits.sum() / (hits + extra).sum(),
                "micro_recall": hits.sum() / (hits + missed).sum(),
                "jaccard": sk.jaccard_score(truth[used], decisions[used], average="samples"),
            }
            values |= {prefix + scope + name: value for name, value in scoped.items()}
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--labels", type=int, default=1_000)
    options = parser.parse_args()
    logits, targets = zipf_scores(options.rows, options.labels)
    label_counts = targets.sum(axis=0)
    groups = frequency_groups(label_counts)

    clock = [time.process_time()]
    thresholds = PerLabel().fit(logits, targets, label_counts)
    ours = evaluate(logits, targets, thresholds=thresholds, groups=groups)
    clock.append(time.process_time())
    scikit_learn_thresholds(logits, targets)
    theirs = scikit_learn_metrics(logits, targets, thresholds, groups)
    clock.append(time.process_time())

    # The two break ties within a row differently, and float32 noise has a few.
    for key, value in theirs.items():
        np.testing.assert_allclose(np.float64(ours[key]), value, atol=1e-5, err_msg=key)

    our_time, their_time = np.diff(clock)
    gain = their_time / our_time
    work = f"All metrics and thresholds, {options.rows:,} x {options.labels:,} scores"
    times = f"{our_time:.2f} s", f"{their_time:.1f} s (scikit-learn)"
    show(work, *times, f"{gain:.0f}x faster", f"at least {TARGET_SPEED_UP}x", gain >= TARGET_SPEED_UP)


if __name__ == "__main__":
    main()
