"""What differs between two models' scores of the same rows. Their labels are matched by name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse, stats

from slp_lightning.evaluation.bootstrap import RowBootstrap, Values
from slp_lightning.evaluation.cells import Cells
from slp_lightning.evaluation.decisions import confusion, precision_recall_f1
from slp_lightning.evaluation.intervals import HEADLINE
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.significance import Difference, holm, verdict

COMPARED = HEADLINE | {"micro_precision": "precision", "micro_recall": "recall"}

_VERDICTS = {"win": "better", "tie": "no clear change", "loss": "worse"}
_FEWEST_RESAMPLES, _MOST_RESAMPLES, _WORK = 200, 1000, 40_000_000


@dataclass(frozen=True)
class Side:
    """One model's scores and thresholds."""

    label_names: list[str]
    scores: Scores
    thresholds: np.ndarray

    @cached_property
    def cells(self) -> Cells:
        return Cells.of(self.scores.logits, self.scores.targets, self.scores.mask)

    @cached_property
    def predicted(self) -> sparse.csr_array:
        return self.cells.predicted(self.thresholds)

    def positions(self, names: Sequence[str]) -> list[int]:
        position = {name: at for at, name in enumerate(self.label_names)}
        return [position[name] for name in names]

    def f1(self, names: Sequence[str]) -> np.ndarray:
        return precision_recall_f1(*confusion(self.predicted, self.cells.truth))[2][self.positions(names)]

    def support(self, names: Sequence[str]) -> np.ndarray:
        return self.cells.support[self.positions(names)]


@dataclass(frozen=True)
class MetricChange:
    """New minus old, with a 95% interval. The p-value is adjusted for the number of metrics."""

    old: float
    new: float
    change: float
    interval: tuple[float, float] | None
    p_value: float
    verdict: str


@dataclass(frozen=True)
class LabelChange:
    """A label's number of positive rows, and its F1 in each model that has it."""

    label: str
    rows: int
    old_f1: float | None
    new_f1: float | None


@dataclass(frozen=True)
class RowChange:
    """The labels that only the new model gives a row, those that only the old one does, and the true ones."""

    row: int
    added: list[str]
    removed: list[str]
    true: list[str]

    @property
    def gain(self) -> int:
        """How many more decisions are right."""
        added, removed = (
            [1 if name in self.true else -1 for name in one] for one in (self.added, self.removed)
        )
        return sum(added) - sum(removed)


def metric_changes(old: Side, new: Side, names: Sequence[str]) -> dict[str, MetricChange]:
    """A paired bootstrap over the rows, on these labels. At least one of them must be on a row."""
    size = len(old.cells.logits) + old.cells.num_labels + old.cells.truth.nnz
    resamples = int(np.clip(_WORK // size, _FEWEST_RESAMPLES, _MOST_RESAMPLES))

    def resampled(side: Side) -> Values:
        # One seed, so both sides get the same resamples.
        groups = {"compared": side.positions(names)}
        bootstrap = RowBootstrap(side.scores.targets, groups=groups, resamples=resamples, halves=True)
        values = bootstrap.headline(side.cells, side.thresholds)
        return {key: values[f"compared/{key}"] for key in COMPARED}

    before, after = resampled(old), resampled(new)
    tests = [_normal_test(after[key] - before[key], old.cells.truth.shape[0]) for key in COMPARED]
    return {
        key: MetricChange(
            float(before[key][0]),
            float(after[key][0]),
            test.mean,
            test.interval,
            p_value,
            _VERDICTS[verdict(test.mean, p_value)],
        )
        for key, test, p_value in zip(COMPARED, tests, holm([test.p_value for test in tests]), strict=True)
    }


def _normal_test(changes: np.ndarray, num_rows: int) -> Difference:
    """From a change, and then its values on the resamples.

    These give only the standard error. Their percentiles would be off centre for a macro average, as a
    resample lacks many rare labels.
    """
    changes = changes.round(12)
    change, error = float(changes[0]), float(np.nanstd(changes[1:]))
    margin = float(stats.norm.ppf(0.975)) * error
    p_value = float(2 * stats.norm.sf(abs(change) / max(error, 1e-12)))
    # A few rows that all change alike show no error, but prove no more than a sign test allows.
    return Difference(change, (change - margin, change + margin), max(p_value, 0.5 ** (num_rows - 1)))


def label_changes(old: Side, new: Side, names: Sequence[str]) -> tuple[list[LabelChange], list[LabelChange]]:
    """The labels whose F1 rose, and those whose F1 fell, the clearest change first."""
    support, before, after = old.support(names), old.f1(names), new.f1(names)
    # By the change alone, labels with a single row would fill both lists.
    weights = np.nan_to_num(after - before) * np.sqrt(support)

    def listed(merits: np.ndarray) -> list[LabelChange]:
        order = np.argsort(-merits, kind="stable")[: np.count_nonzero(merits > 0)]
        return [LabelChange(names[at], int(support[at]), float(before[at]), float(after[at])) for at in order]

    return listed(weights), listed(-weights)


def row_changes(old: Side, new: Side, names: Sequence[str]) -> list[RowChange]:
    """The rows whose predictions of these labels differ, the most harmed first."""
    before, after = (side.predicted[:, side.positions(names)] for side in (old, new))
    rows = np.flatnonzero((before != after).sum(axis=1))

    def named(matrix: sparse.csr_array) -> Iterator[list[str]]:
        chosen = matrix[rows].sorted_indices()
        for start, end in zip(chosen.indptr[:-1], chosen.indptr[1:], strict=True):
            yield [names[label] for label in chosen.indices[start:end]]

    truth = old.cells.truth[:, old.positions(names)]
    changes = map(RowChange, rows.tolist(), named(after > before), named(before > after), named(truth))
    return sorted(changes, key=lambda change: change.gain)
