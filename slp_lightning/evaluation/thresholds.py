"""Rules that turn validation scores into one threshold, or cut, for each label."""

import logging
from abc import ABC, abstractmethod
from copy import copy
from typing import ClassVar, Literal

import numpy as np
from scipy.special import betaincinv, logit

from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.cut_search import (
    SortedLogits,
    cuts_under_ceilings,
    first_best,
    macro_f1_at,
    pool_labels,
    reachable,
)
from slp_lightning.evaluation.matrices import ratio
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.top_logits import Logits, Mask, Targets, TopLogits
from slp_lightning.utils.logging import stage
from slp_lightning.utils.settings import check_choice, number

__all__ = ["AtPrecision", "Fixed", "Global", "OverallPrecision", "PerLabel", "ThresholdRule"]

log = logging.getLogger(__name__)

# What cuts that differ must find, beside one shared cut, to be worth the loss of simplicity.
_WORTHWHILE_FACTOR, _WORTHWHILE_HITS = 1.2, 100


class ThresholdRule(ABC):
    """Chooses the cuts. A label is predicted when its logit is above its cut."""

    needs_validation: ClassVar[bool] = True
    """Whether `fit` reads anything but `label_counts`."""
    calibrated: bool = False
    """Whether `fit` should get calibrated logits, so that its cuts must be mapped back to raw ones."""
    takes_top_logits: ClassVar[bool] = False
    """Whether `fit` reads a large split's `TopLogits`. If not, it gets them as rows x labels."""
    untested_probability: float = 0.2
    """The cut of a label that is too new to have held-out rows. Half its likely F1 is best for that F1."""

    @abstractmethod
    def fit(
        self, logits: Logits, targets: Targets, label_counts: np.ndarray, mask: Mask = None
    ) -> np.ndarray:
        """C cuts in logit space, float32. A cut of +inf means that the label is never predicted.

        Args:
            logits: Scores of rows that the model was not trained on, N x C.
            targets: Their true labels, N x C.
            label_counts: The number of training rows of each label.
            mask: N x C, true where the target is known. Other entries take no part.
        """

    def raw_cuts(self, scores: Scores, label_counts: np.ndarray, calibration: Calibration) -> np.ndarray:
        """The cuts of a model's raw logits, from its held-out scores in either form."""
        scores = scores if self.takes_top_logits else scores.dense()
        logits = calibration.logits(scores.logits) if self.calibrated else scores.logits
        with stage("Choosing the thresholds"):
            cuts = self.fit(logits, scores.targets, label_counts, scores.mask)
        return calibration.raw_logits(cuts) if self.calibrated else cuts


class Fixed(ThresholdRule):
    """One probability for all labels, whatever the validation scores.

    Args:
        probability: A label is predicted when its calibrated probability, which `predict` shows, is above
            this. Left out, the raw logit must be above 0: the uncalibrated 0.5 that papers report.
    """

    needs_validation = False
    takes_top_logits = True

    def __init__(self, probability: float | None = None) -> None:
        if probability is not None:
            number(self, "probability", probability, above=0, below=1)
        self.probability, self.calibrated = probability, probability is not None
        self.untested_probability = probability or 0.5

    def fit(
        self, logits: Logits, targets: Targets, label_counts: np.ndarray, mask: Mask = None
    ) -> np.ndarray:
        return np.full(len(label_counts), logit(self.probability or 0.5), dtype=np.float32)


class Global(ThresholdRule):
    """The one cut for all labels that is best on the validation rows. The search is exact.

    Args:
        metric: What to maximise.
        low: The lowest uncalibrated probability that the cut may have.
        high: The highest uncalibrated probability that the cut may have.
    """

    takes_top_logits = True

    def __init__(
        self, metric: Literal["micro_f1", "macro_f1"] = "micro_f1", low: float = 0.0, high: float = 1.0
    ) -> None:
        check_choice(self, "metric", metric, ("micro_f1", "macro_f1"))
        number(self, "high", high, at_least=number(self, "low", low, at_least=0), at_most=1)
        self.metric, self.low, self.high = metric, low, high

    def fit(
        self, logits: Logits, targets: Targets, label_counts: np.ndarray, mask: Mask = None
    ) -> np.ndarray:
        cells = _cells(logits, targets, mask)
        pooled = SortedLogits.of(cells, slice(None))
        cuts = pooled.candidate_cuts().clip(*logit([self.low, self.high]).astype(np.float32))
        if self.metric == "micro_f1":
            tp, predicted = pooled.counts(cuts)
            quality = ratio(2 * tp, predicted + len(pooled.positives))
        else:
            quality = macro_f1_at(cuts, cells)
        return np.full(cells.num_labels, cuts[first_best(quality)], dtype=np.float32)


class PerLabel(ThresholdRule):
    """A cut for each label, by the rule of Lin and Lin (CIKM 2023), shared where evidence is scarce.

    Labels are visited from most to least frequent. The k-th takes the cut that maximises its own F1 over k,
    plus the micro-F1 of all labels so far. A pool of m labels acts as one label that counts m times.

    Args:
        min_positives: The validation positives that a label needs for a cut of its own. Labels with fewer
            are pooled with others of similar training frequency, until the pool has that many.
        calibrated: The labels of a pool share a calibrated probability, and not a raw logit.
    """

    takes_top_logits = True

    def __init__(self, min_positives: int = 20, calibrated: bool = False) -> None:
        number(self, "min_positives", min_positives, at_least=1)
        self.min_positives, self.calibrated = min_positives, calibrated

    def fit(
        self, logits: Logits, targets: Targets, label_counts: np.ndarray, mask: Mask = None
    ) -> np.ndarray:
        cells = _cells(logits, targets, mask)
        thresholds = np.empty(cells.num_labels, dtype=np.float32)
        # F1 is 2 tp / size, where size is the predictions plus the positives.
        num_fixed = total_tp = total_size = 0
        for labels, borrowed in pool_labels(label_counts, reachable(cells), self.min_positives):
            pooled = SortedLogits.of(cells, labels + borrowed)
            cuts = pooled.candidate_cuts()
            tp, predicted = pooled.counts(cuts)
            size = predicted + len(pooled.positives)
            num_fixed += len(labels)
            own_f1, micro_f1 = ratio(2 * tp, size), ratio(2 * (total_tp + tp), total_size + size)
            best = first_best(len(labels) / num_fixed * own_f1 + micro_f1)
            thresholds[labels] = cuts[best]
            if not borrowed:  # A borrowed label's entries count when its own turn comes.
                total_tp, total_size = total_tp + tp[best], total_size + size[best]

        # A few positives cannot justify predicting a label on most rows, whatever suits its pool.
        is_rare = reachable(cells) < self.min_positives
        return np.where(is_rare, np.maximum(thresholds, cells.negatives.upper_quartiles()), thresholds)


class _PrecisionRule(ThresholdRule):
    """The most recall at a required precision."""

    takes_top_logits = True
    _fix_for_low_cuts: ClassVar[str]

    def __init__(self, precision: float) -> None:
        self.precision = self.untested_probability = number(self, "precision", precision, above=0, at_most=1)

    def raw_cuts(self, scores: Scores, label_counts: np.ndarray, calibration: Calibration) -> np.ndarray:
        cuts = super().raw_cuts(scores, label_counts, calibration)
        # Many sure predictions can pay for some that are almost certainly wrong.
        probs = calibration.probabilities(cuts)
        if num_lax := np.count_nonzero(probs < self.precision / 4):
            log.warning(
                f"{num_lax:,} label(s) will be given at probabilities under {self.precision / 4:.0%}, "
                f"down to {probs.min():.1%}. {self._fix_for_low_cuts}"
            )
        return cuts


class AtPrecision(_PrecisionRule):
    """For each label, the most recall at a required precision on the validation rows.

    A label that cannot reach the precision is never predicted.

    Args:
        precision: The share of a label's predictions that must be right.
        min_positives: The validation positives that a label needs for a cut of its own. Labels with fewer
            are pooled with others of similar training frequency, and reach the precision together.
    """

    _fix_for_low_cuts = "The OverallPrecision rule applies only the most probable labels."

    def __init__(self, precision: float, min_positives: int = 20) -> None:
        super().__init__(precision)
        self.min_positives = int(number(self, "min_positives", min_positives, at_least=1))

    def fit(
        self, logits: Logits, targets: Targets, label_counts: np.ndarray, mask: Mask = None
    ) -> np.ndarray:
        cells = _cells(logits, targets, mask)
        thresholds = np.full(cells.num_labels, np.inf, dtype=np.float32)
        for labels, borrowed in pool_labels(label_counts, reachable(cells), self.min_positives):
            pooled = SortedLogits.of(cells, labels + borrowed)
            thresholds[labels] = pooled.lowest_cut_with(self.precision)
        if num_silent := np.count_nonzero(thresholds == np.inf):
            log.warning(
                f"{num_silent:,} of {len(thresholds):,} labels cannot reach a precision of {self.precision} "
                "on the validation rows, and will never be predicted. Ask for less precision to keep them."
            )
        return thresholds


class OverallPrecision(_PrecisionRule):
    """One calibrated probability for all labels: the most recall at a required precision over all of them.

    Only if the model is too sure of itself, and it finds clearly more that way, do the labels' cuts differ.

    Args:
        precision: The share of all predicted labels that must be right on the validation rows.
    """

    calibrated = True
    _fix_for_low_cuts = "Ask for more precision, or set the lowest probability with the Fixed rule."
    _row_groups: np.ndarray | None = None

    def raw_cuts(self, scores: Scores, label_counts: np.ndarray, calibration: Calibration) -> np.ndarray:
        # `fit` takes no groups, so a copy of the rule carries them.
        rule = copy(self)
        rule._row_groups = scores.row_groups
        return super(OverallPrecision, rule).raw_cuts(scores, label_counts, calibration)

    def fit(
        self, logits: Logits, targets: Targets, label_counts: np.ndarray, mask: Mask = None
    ) -> np.ndarray:
        cells = _cells(logits, targets, mask)
        pooled = SortedLogits.of(cells, slice(None))
        cut = pooled.lowest_cut_with(self.precision)
        (tp,), (predicted,) = pooled.counts(np.array([cut], dtype=np.float32))
        cuts = np.full(len(label_counts), cut, dtype=np.float32)
        capped = cuts_under_ceilings(cells, self._row_groups, self.precision)
        if capped[1] > max(_WORTHWHILE_FACTOR * tp, tp + _WORTHWHILE_HITS):
            cuts, tp, predicted = capped
            log.warning(
                "The model is too sure of its most probable labels, so each label's cut allows for how often "
                f"its sure predictions are right. {np.isinf(cuts).sum():,} of {len(cuts):,} labels cannot be "
                "that precise, and will never be predicted. A reranked model (--rerank true) does better."
            )
        if not tp:
            log.warning(
                f"No threshold reaches a precision of {self.precision} on the validation rows, so no label "
                "will ever be predicted. Ask for less precision."
            )
        # The one-sided 95% bound of Clopper and Pearson.
        elif (least := betaincinv(tp, predicted - tp + 1, 0.05)) < self.precision - 0.05:
            log.warning(
                f"Only {predicted:,} label(s) are predicted on the validation rows at this precision, so on "
                f"new rows it may be as low as {least:.0%}. Ask for less precision, or validate on more rows."
            )
        return cuts


def _cells(logits: Logits, targets: Targets, mask: Mask) -> Cells:
    """In float32, as the cuts are."""
    return Cells(logits if isinstance(logits, TopLogits) else np.asarray(logits, np.float32), targets, mask)
