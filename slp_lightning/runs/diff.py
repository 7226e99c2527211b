"""Two finished models on the same rows and labels."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from slp_lightning.data.files import ImageFiles, TableFiles, TextFiles
from slp_lightning.data.formats import ReadOptions, Rows
from slp_lightning.digests import row_digests, short_digests
from slp_lightning.errors import InputError, some_of
from slp_lightning.evaluation.changes import (
    LabelChange,
    MetricChange,
    RowChange,
    Side,
    label_changes,
    metric_changes,
    row_changes,
)
from slp_lightning.evaluation.intervals import HEADLINE
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.top_logits import Logits, TopLogits, join_logits, keep_top, top_k_for
from slp_lightning.finished import FinishedModel
from slp_lightning.inputs import FeatureTable, Inputs, take_inputs
from slp_lightning.models.scorers import score_batches
from slp_lightning.overwrites import guarding, protect, require_csv_output
from slp_lightning.progress import progress, stage
from slp_lightning.reports.page import write_csv
from slp_lightning.runs.folder import RunFolder
from slp_lightning.runs.labelling import one_device

_READERS = {reader.kind: reader for reader in (TextFiles, ImageFiles, TableFiles)}
_ROWS_AT_ONCE, _IMAGES_AT_ONCE = 4096, 64


@dataclass(frozen=True)
class Diff:
    """How a new model differs from an old one. Unless said otherwise, on the labels that both have.

    Attributes:
        rows: The rows that neither model has seen.
        seen_rows: How many others the file has.
        covered_labels: How many of the `shared_labels` are on a row.
        metrics_with_removed: On all the old model's labels, if the new one lacks any that is on a row.
        added: The labels that only the new model has; `removed` are those that only the old one has.
    """

    rows: Rows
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
        return [name for key, name in HEADLINE.items() if any(one[key].verdict == "worse" for one in found)]

    def input_of(self, row: int) -> str:
        """A row's text or the path of its image; nothing for features."""
        inputs = self.rows.inputs
        value = None if isinstance(inputs, FeatureTable) else inputs[row]
        return str(value) if isinstance(value, str | Path) else ""


@guarding()
def diff_models(
    old_path: str | Path,
    new_path: str | Path,
    source: str,
    *,
    reading: ReadOptions | None = None,
    output: str | Path | None = None,
    trust_checkpoint: bool = False,
) -> Diff:
    """Compare two models, each a run's folder or a checkpoint, on a labelled file.

    Args:
        output: A CSV file for the rows whose labels have changed.
    """
    old, new = (_load(Path(path).expanduser(), trust_checkpoint) for path in (old_path, new_path))
    protect([source, *vars(reading := reading or ReadOptions()).values()])
    if file := Path(output).expanduser() if output else None:
        require_csv_output(file)
    old_names, new_names = set(old.label_names), set(new.label_names)
    if not (shared := [name for name in old.label_names if name in new_names]):
        raise InputError(
            f"The models share no label: the old one has {some_of(old.label_names, 4)}, and the new one "
            f"{some_of(new.label_names, 4)}. Score each with `test`."
        )
    added = [name for name in new.label_names if name not in old_names]
    removed = [name for name in old.label_names if name not in new_names]

    old_inputs, rows, seen_rows = _unseen_rows(old, new, source, reading)
    if not rows.with_labels(shared).targets.nnz:
        raise InputError(
            f"No new row of {source} has a label that both models know, such as {some_of(shared, 4)}. Check "
            "the file, --data.label_columns and --data.label_aliases."
        )
    before, after = _side(old, old_inputs, rows, []), _side(new, rows.inputs, rows, removed)
    with stage("Comparing the scores"):
        gained, lost = label_changes(before, after, shared)
        diff = Diff(
            rows=rows,
            seen_rows=seen_rows,
            shared_labels=len(shared),
            covered_labels=int(np.count_nonzero(before.support(shared))),
            metrics=metric_changes(before, after, shared),
            metrics_with_removed=(
                metric_changes(before, after, old.label_names) if before.support(removed).any() else {}
            ),
            gained=gained,
            lost=lost,
            added=[LabelChange(name, count, None, f1) for name, count, f1 in _own_labels(after, added)],
            removed=[LabelChange(name, count, f1, None) for name, count, f1 in _own_labels(before, removed)],
            changed_rows=row_changes(before, after, shared),
        )
    if file:
        _write_changed_rows(diff, file)
    return diff


def _load(path: Path, trusted: bool) -> FinishedModel:
    return FinishedModel.load(RunFolder(path).model if path.is_dir() else path, trusted)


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
        digests, val = (
            short_digests(row_digests(own.inputs, own.kind)),
            (model.held_out_rows or {}).get("val"),
        )
        seen |= np.isin(digests, model.seen_rows if val is None else np.append(model.seen_rows, val[:, 0]))
    if seen.all():
        raise InputError(
            f"Each of the {len(rows):,} rows of {source} has served to train or tune one of the models. Give "
            "new rows, or train the new model with --data.keep_splits_of, so that both share test rows."
        )
    unseen = np.flatnonzero(~seen)
    return take_inputs(old_rows.inputs, unseen), rows.take(unseen), int(seen.sum())


def _side(model: FinishedModel, inputs: Inputs, rows: Rows, lacking: list[str]) -> Side:
    """The model's scores, and after its own labels some that it lacks, and so never predicts."""
    names, logits = [*model.label_names, *lacking], _logits(model, inputs, len(rows))
    if isinstance(logits, TopLogits):
        logits = replace(logits, num_labels=len(names))
    else:
        logits = np.pad(logits, [(0, 0), (0, len(lacking))], constant_values=-np.inf)
    truth = rows.with_labels(names)
    scores = Scores.of_rows(logits, truth.targets, truth.unknown)
    return Side(names, scores, np.pad(model.thresholds, (0, len(lacking))))


def _logits(model: FinishedModel, inputs: Inputs, count: int) -> Logits:
    device, top_k = one_device(), model.top_k or top_k_for(count, len(model.label_names))
    scorer, batch_size = model.scorer.to(device), model.config["data"]["batch_size"]
    step, parts = _IMAGES_AT_ONCE if scorer.kind == "image" else _ROWS_AT_ONCE, []
    for piece in progress(np.split(np.arange(count), range(step, count, step)), "Scoring the rows"):
        store = scorer.prepare(take_inputs(inputs, piece))
        parts += [
            keep_top(one, top_k) for one in score_batches(scorer, store, len(piece), batch_size, device)
        ]
    scorer.cpu()
    return join_logits(parts)


def _own_labels(side: Side, names: list[str]) -> list[tuple[str, int, float | None]]:
    """Each label with its number of rows and its F1, the most frequent first."""
    found = zip(names, side.support(names).tolist(), side.f1(names).tolist(), strict=True)
    return sorted(((name, rows, f1 if rows else None) for name, rows, f1 in found), key=lambda one: -one[1])


def _write_changed_rows(diff: Diff, path: Path) -> None:
    lines = [
        [
            diff.rows.ids[one.row],
            one.gain,
            *map("|".join, (one.added, one.removed, one.true)),
            diff.input_of(one.row),
        ]
        for one in diff.changed_rows
    ]
    write_csv(path, (["id", "gain", "added", "removed", "true_labels", "input"], lines))
