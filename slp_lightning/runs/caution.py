"""Saying so when the split behind a run's headline figures is too small."""

import numpy as np

from slp_lightning.data.module import Split
from slp_lightning.evaluation.expectation import expectation, is_noisy, is_thin
from slp_lightning.evaluation.scores import Scores
from slp_lightning.finished import FinishedModel
from slp_lightning.runs.folder import RunResult


def add_caution(
    result: RunResult,
    model: FinishedModel,
    scores_by_split: dict[Split, Scores],
    has_trained: bool,
    out_of_fold: bool,
) -> None:
    """Give the result its `caution`, and the metrics of what to expect, if the shown split needs them."""
    if not scores_by_split:
        return
    split: Split = "test" if "test" in scores_by_split else "val"
    scores = scores_by_split[split]
    num_rows, support = len(scores.logits), scores.targets.sum(axis=0)
    small = f"The {split} split is too small for its figures to be taken as they are."
    # Out of fold, every label has all the rows that there are.
    if not (split == "val" and out_of_fold) and is_thin(support, np.array(model.label_counts)):
        why = (
            f"Its {num_rows:,} rows cover {np.count_nonzero(support):,} of the {len(support):,} labels, "
            f"{np.count_nonzero(support == 1):,} of them with a single row. Macro-F1 and mAP tend to be "
            "lower on more rows, and their intervals do not allow for that."
        )
    elif is_noisy(result.metrics, split):
        why = f"With {num_rows:,} rows, chance alone moves them by over five points."
    else:
        return

    held_out = len(scores_by_split["val"].logits) if out_of_fold and "val" in scores_by_split else 0
    advice = "Score more rows with `test --data.test FILE`."
    if held_out >= 2 * num_rows:
        result.metrics |= expectation(result.metrics)
        advice = (
            "Go by the expected range, which draws on the out-of-fold scores of the training rows, and is "
            f"meant for about as many new rows: {held_out:,}."
        )
    elif has_trained and not out_of_fold:
        advice = "With --threshold_folds 5, every training row is scored too, which shows what to expect."
    result.caution = f"{small} {why} {advice}"
