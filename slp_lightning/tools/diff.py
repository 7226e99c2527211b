"""`diff`: how two finished models differ on the same rows. Their labels are matched by name."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from slp_lightning.data.files import ImageFiles, TableFiles, TextFiles
from slp_lightning.data.formats import Chunk, ReadOptions, Rows
from slp_lightning.data.formats.write import write_table
from slp_lightning.errors import InputError, some_of
from slp_lightning.evaluation.bootstrap import resampled_headline
from slp_lightning.evaluation.cells import confusion, precision_recall_f1
from slp_lightning.evaluation.metrics import Values
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.significance import holm, normal_test, verdict
from slp_lightning.evaluation.titles import HEADLINE_KEYS, TITLES
from slp_lightning.evaluation.top_logits import Logits, TopLogits, join_logits, top_k_for
from slp_lightning.inference.batch import chunk_rows
from slp_lightning.inference.model import FinishedModel
from slp_lightning.inference.predictor import Predictor, default_device
from slp_lightning.preprocessing.inputs import Inputs, row_digests, short_digests, take_inputs
from slp_lightning.reports.figures import defined
from slp_lightning.reports.mistakes import input_text
from slp_lightning.runs.folder import RunFolder
from slp_lightning.utils.files import guarding, protect, require_csv_output
from slp_lightning.utils.logging import progress, stage

_COMPARED = (*HEADLINE_KEYS, "micro_precision", "micro_recall")
_READERS = {reader.kind: reader for reader in (TextFiles, ImageFiles, TableFiles)}
_VERDICTS = {"win": "better", "tie": "no clear change", "loss": "worse"}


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

    @property
    def merit(self) -> float:
        # By the change alone, labels with a single row would come first.
        return ((self.new_f1 or 0) - (self.old_f1 or 0)) * self.rows**0.5


class RowChange(NamedTuple):
    """The labels that only the new model gives a row, and those that only the old one does.

    Attributes:
        gain: How many more decisions are right.
        input: The row's text, the path of its image, or its first features.
    """

    id: str
    gain: int
    added: list[str]
    removed: list[str]
    true_labels: list[str]
    input: str


def metric_changes(resampled: list[Values], num_rows: int, scope: str = "") -> dict[str, MetricChange]:
    """A paired bootstrap, from the old and the new `resampled_headline`. `scope` is a group's prefix."""
    pairs = [[values[scope + key] for values in resampled] for key in _COMPARED]
    tests = [normal_test(new - old, num_rows) for old, new in pairs]
    p_values = holm([test.p_value for test in tests])
    return {
        key: MetricChange(old[0], new[0], test.mean, test.interval, p, _VERDICTS[verdict(test.mean, p)])
        for key, (old, new), test, p in zip(_COMPARED, pairs, tests, p_values, strict=True)
    }


def _row_changes(predicted: list[sparse.csr_array], rows: Rows) -> Iterator[RowChange]:
    """The rows whose predictions of their labels differ."""
    before, after = predicted
    changed = np.flatnonzero((before != after).sum(axis=1))
    matrices = after > before, before > after, rows.targets
    for row, *labels in zip(changed.tolist(), *(one[changed].tolil().rows for one in matrices), strict=True):
        added, removed, true = ([rows.label_names[label] for label in some] for some in labels)
        gain = sum(1 if (name in true) == (name in added) else -1 for name in added + removed)
        yield RowChange(rows.ids[row], gain, added, removed, true, input_text(rows.inputs, row, rows.layout))


@dataclass(frozen=True)
class Diff:
    """How a new model differs from an old one. Unless said otherwise, on the labels that both have.

    Attributes:
        rows: The number of rows that neither model has seen.
        seen_rows: How many others the file has.
        covered_labels: How many of the `shared_labels` are on a row.
        metrics_with_removed: On all the old model's labels, if the new one lacks any that is on a row.
        gained: The labels whose F1 rose, the clearest first; `lost` are those whose F1 fell.
        changed_rows: The most harmed first.
        added: The labels that only the new model has; `removed` are those that only the old one has.
    """

    rows: int
    seen_rows: int
    shared_labels: int
    covered_labels: int
    metrics: dict[str, MetricChange]
    metrics_with_removed: dict[str, MetricChange]
    gained: list[LabelChange]
    lost: list[LabelChange]
    added: list[LabelChange]
    removed: list[LabelChange]
    changed_rows: list[RowChange]

    @property
    def worse(self) -> list[str]:
        """The headline figures that have clearly fallen. A label that is gone counts as never predicted."""
        found = [changes for changes in (self.metrics, self.metrics_with_removed) if changes]
        return [TITLES[key] for key in HEADLINE_KEYS if any(one[key].verdict == "worse" for one in found)]


@guarding()
def diff_models(
    old_path: str | Path,
    new_path: str | Path,
    source: str,
    *,
    reading: ReadOptions | None = None,
    output: str | Path | None = None,
) -> Diff:
    """Compare two models, each a run's folder or a checkpoint, and write the changed rows to `output`."""
    paths = (Path(path).expanduser() for path in (old_path, new_path))
    old, new = (FinishedModel.load(RunFolder(path).model if path.is_dir() else path) for path in paths)
    protect([source, *vars(reading := reading or ReadOptions()).values()])
    if file := Path(output).expanduser() if output else None:
        require_csv_output(file)
    old_names, new_names = set(old.label_names), set(new.label_names)
    if not (shared := [name for name in old.label_names if name in new_names]):
        raise InputError(
            f"The models share no label: the old one has {some_of(old.label_names, 4)}, and the new one "
            f"{some_of(new.label_names, 4)}. Score each with `test`."
        )
    old_inputs, rows, seen_rows = _unseen_rows(old, new, source, reading)
    if not rows.with_labels(shared).targets.nnz:
        raise InputError(
            f"No new row of {source} has a label that both models know, such as {some_of(shared, 4)}. Check "
            "the file, --data.label_columns and --data.label_aliases."
        )
    # Both are scored on the same columns: the shared labels, then the removed ones, then the added ones.
    names = list(dict.fromkeys([*shared, *old.label_names, *new.label_names]))
    truth, count = rows.with_labels(names), len(shared)
    groups = {"shared": range(count), "old": range(len(old_names))}
    predicted, f1s, resampled = [], [], []
    for model, inputs, own in ((old, old_inputs, old_names), (new, rows.inputs, new_names)):
        logits, thresholds = _logits_and_thresholds(model, Chunk(inputs, rows.ids), names)
        scores = Scores.of_rows(logits, truth.targets, truth.unknown).grouped(rows.groups)
        with stage("Comparing the scores"):
            given = (cells := scores.cells()).predicted(thresholds)
            f1 = defined(precision_recall_f1(*confusion(given, cells.truth))[2])
            f1s.append([value if name in own else None for name, value in zip(names, f1, strict=True)])
            predicted.append(given[:, :count])
            resampled.append(resampled_headline(scores, thresholds, groups, effort=5))

    labels = list(map(LabelChange, names, cells.support.tolist(), *f1s))
    both, gone, come = labels[:count], labels[count : len(old_names)], labels[len(old_names) :]
    is_missed = any(one.rows for one in gone)
    diff = Diff(
        rows=len(rows),
        seen_rows=seen_rows,
        shared_labels=count,
        covered_labels=sum(one.rows > 0 for one in both),
        metrics=metric_changes(resampled, len(rows), "shared/"),
        metrics_with_removed=metric_changes(resampled, len(rows), "old/") if is_missed else {},
        gained=sorted((one for one in both if one.merit > 0), key=lambda one: -one.merit),
        lost=sorted((one for one in both if one.merit < 0), key=lambda one: one.merit),
        added=sorted(come, key=lambda one: -one.rows),
        removed=sorted(gone, key=lambda one: -one.rows),
        changed_rows=sorted(_row_changes(predicted, rows.with_labels(shared)), key=lambda one: one.gain),
    )
    if file:
        write_table(file, list(RowChange._fields), diff.changed_rows)
    return diff


def _unseen_rows(
    old: FinishedModel, new: FinishedModel, source: str, reading: ReadOptions
) -> tuple[Inputs, Rows, int]:
    """The old model's inputs, the rows as the new one reads them, and the number that are left out."""

    def read(model: FinishedModel) -> Rows:
        return _READERS[model.scorer.kind](**vars(reading)).read(source, model.layout)

    with stage("Reading the rows"):
        rows = read(new)
        old_rows = rows if (old.scorer.kind, old.layout) == (new.scorer.kind, new.layout) else read(old)
    if len(old_rows) != len(rows):
        raise InputError(
            f"The old model reads {len(old_rows):,} rows in {source}, and the new one {len(rows):,}. Say how "
            "to read it, with options such as --data.header and --data.delimiter."
        )
    seen = np.zeros(len(rows), dtype=bool)
    for model, own in ((old, old_rows), (new, rows)):
        # Validation rows have chosen the epoch and the thresholds.
        digests = short_digests(row_digests(own.inputs, own.kind))
        val = (model.held_out_rows or {}).get("val")
        seen |= np.isin(digests, model.seen_rows if val is None else np.append(model.seen_rows, val[:, 0]))
    if seen.all():
        raise InputError(
            f"Each of the {len(rows):,} rows of {source} has served to train or tune one of the models. Give "
            "new rows, or train the new model with --data.keep_splits_of, so that both share test rows."
        )
    unseen = np.flatnonzero(~seen)
    return take_inputs(old_rows.inputs, unseen), rows.take(unseen), int(seen.sum())


def _logits_and_thresholds(model: FinishedModel, rows: Chunk, names: list[str]) -> tuple[Logits, np.ndarray]:
    """For these labels, and as `predict` applies them. A label that the model lacks has a logit of -inf."""
    predictor, size = Predictor(model, default_device()), model.config["data"]["batch_size"]
    position = {name: at for at, name in enumerate(names)}
    columns, parts = np.array([position[name] for name in model.label_names], dtype=np.int32), []
    rule = replace(model.rule, top_k=model.top_k or top_k_for(len(rows), len(columns)))
    for chunk in progress(rows.split(chunk_rows(predictor, size)), "Scoring the rows"):
        found = predictor.decisions(chunk.inputs, size, rule)
        order = np.argsort(labels := columns[found.labels], axis=1)
        logits, labels = (np.take_along_axis(grid, order, axis=1) for grid in (found.logits, labels))
        top = TopLogits(logits, labels, len(names))
        parts.append(top if rule.top_k else top.dense())
    model.scorer.cpu()
    thresholds = np.zeros(len(names), dtype=np.float32)
    thresholds[columns] = model.thresholds
    return join_logits(parts), thresholds
