"""One-vs-rest logistic regression on a table benchmark, as the yardstick for configs/table.yaml.

    python -m benchmarks.logistic_baseline corel5k

It gets the same rows and threshold rule as the recipe, and its C is chosen by validation mAP.
"""

import sys
import time

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from slp_lightning.data.benchmarks import TableBenchmark
from slp_lightning.data.module import Splits
from slp_lightning.evaluation.metrics import evaluate
from slp_lightning.evaluation.thresholds import PerLabel

STRENGTHS = (0.1, 0.3, 1.0)
NEVER = -30.0


def fit_and_score(splits: Splits, strength: float) -> dict[str, np.ndarray]:
    """The logits of each split."""
    # By way of a dense array, which gives the 32-bit indices that liblinear wants.
    features = {
        name: sparse.csr_matrix(sparse.csr_array(rows.inputs.values).toarray())
        for name, rows in splits.present().items()
    }
    targets = splits.train.targets.toarray()
    weights = np.zeros((features["train"].shape[1], targets.shape[1]))
    biases = np.full(targets.shape[1], NEVER)
    for label in np.flatnonzero(targets.any(axis=0)):
        # A large intercept scaling keeps liblinear from shrinking the biases of rare labels.
        model = LogisticRegression(C=strength, solver="liblinear", intercept_scaling=10)
        model.fit(features["train"], targets[:, label])
        weights[:, label], biases[label] = model.coef_[0], model.intercept_[0]
    return {name: matrix @ weights + biases for name, matrix in features.items()}


def main(name: str) -> None:
    data = TableBenchmark(name=name)
    data.prepare_data()
    splits, started = data.splits, time.process_time()
    val_targets = splits.val.targets.toarray()
    tried = {strength: fit_and_score(splits, strength) for strength in STRENGTHS}
    val_map = {strength: evaluate(logits["val"], val_targets)["map"] for strength, logits in tried.items()}
    best = max(val_map, key=val_map.get)
    cuts = PerLabel().fit(tried[best]["val"], val_targets, splits.train.label_counts)
    metrics = evaluate(tried[best]["test"], splits.test.targets.toarray(), thresholds=cuts)
    print(f"{name}: validation mAP by C {val_map}, {time.process_time() - started:.0f} CPU seconds in all")
    print({key: round(100 * metrics[key], 1) for key in ("micro_f1", "macro_f1", "map")})


if __name__ == "__main__":
    main(sys.argv[1])
