"""The first few of what `audit` lists, and which rows an audit covers."""

from dataclasses import dataclass

import numpy as np

from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.suspects import find_suspects
from slp_lightning.evaluation.top_logits import SparseMask
from slp_lightning.reports.mistakes import Mistake, glimpse
from slp_lightning.reports.outcomes import Outcomes

_MOST_SHOWN = 5


@dataclass(frozen=True)
class Audit:
    """The most suspect labels of each kind. One that is `missed` is given, and may be wrong."""

    suspects: list[Mistake]
    coverage: str


def short_audit(held_out: Outcomes, out_of_fold: bool, count: int) -> Audit | None:
    """Up to `count` suspects of each kind; None if there are none."""
    if not count:
        return None
    found, model = find_suspects(held_out.scores, held_out.model.calibration), held_out.model
    shown = [np.flatnonzero(found.given == given)[: min(count, _MOST_SHOWN)] for given in (True, False)]
    suspects = [
        Mistake(
            missed=bool(found.given[at]),
            label=model.label_names[found.labels[at]],
            prob=float(found.probs[at]) or None,
            row=glimpse(held_out.rows, row := int(found.rows[at])),
            true_labels=held_out.true_labels(row),
            predicted_labels=held_out.predicted_labels(row),
        )
        for at in np.concatenate(shown)
    ]
    return Audit(suspects, coverage(held_out.scores, model.num_rows, out_of_fold)) if suspects else None


def coverage(held_out: Scores, num_trained: int, out_of_fold: bool) -> str:
    """Which rows have held-out scores, and how to get them for all."""
    num_scored = len(held_out.logits)
    if not out_of_fold:
        return (
            f"Only the {num_scored:,} validation rows have held-out scores, so none of the {num_trained:,} "
            "training rows is audited. To audit both, train with --threshold_folds 5."
        )
    mask = SparseMask.of(held_out.mask, held_out.logits.shape)
    num_known = np.count_nonzero(mask.known_rows & (mask.unknown.sum(axis=1) < mask.shape[1]))
    if num_known == num_trained:
        return f"All {num_trained:,} training rows have held-out scores, and are audited."
    sentences = [f"Only {num_known:,} of the {num_trained:,} training rows are audited."]
    if num_scored < num_trained:
        sentences.append(
            "The reranker keeps held-out scores of a sample, which changes with --seed_everything. For all, "
            "train a network with --rerank false --threshold_folds 5."
        )
    if num_known < num_scored:
        sentences.append(
            f"Of {num_scored - num_known:,}, no label is known, or the model of --model.init_from has seen "
            "them. Train without that option to audit those."
        )
    return " ".join(sentences)
