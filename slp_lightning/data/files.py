"""DataModules for a user's own files."""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from slp_lightning.data.copies import with_copies_grouped, with_repeats_marked
from slp_lightning.data.formats import ReadOptions, Rows, read_rows, stream_inputs
from slp_lightning.data.formats.checks import warn_about_giveaways
from slp_lightning.data.formats.columns.marks import UntaggedRows
from slp_lightning.data.formats.label_file import read_label_file
from slp_lightning.data.formats.rows import unlabelled_rows
from slp_lightning.data.loader import Batch
from slp_lightning.data.module import MultiLabelDataModule, Split, Splits
from slp_lightning.data.new_labels import unasked_as_unknown, under_final_names, with_additions
from slp_lightning.data.splits import earlier_parts, warn_of_moved_rows
from slp_lightning.errors import InputError, some_of
from slp_lightning.preprocessing.hierarchy import Parents
from slp_lightning.preprocessing.images import check_images
from slp_lightning.preprocessing.inputs import Meaning
from slp_lightning.utils.logging import silenced_log
from slp_lightning.utils.splitter import TOO_FEW_TIMES, UNASSIGNED, Splitter

__all__ = ["ImageFiles", "TableFiles", "TextFiles"]

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False)
class FileDataModule(ReadOptions, MultiLabelDataModule):
    """Labelled rows from files. With only `train`, validation and test rows are split off it.

    From Python, a DataFrame may stand in for any of the files.
    """

    train: str | None = None
    """The file or folder to train on."""
    val: str | None = None
    """The rows on which the epoch and the thresholds are chosen."""
    test: str | None = None
    """The rows for the final metrics."""
    extra: str | None = None
    """More rows, which all train. A label that `train` lacks counts as unknown on the rows of `train`."""
    labels: str | None = None
    """Labels with a `name`, and any `description`, `synonyms` and `parent`. One with no row is new."""
    predict: str | None = None
    """The rows for `predict` to label."""
    val_fraction: float = 0.1
    """The share of `train` to validate on, when there is no `val` file."""
    test_fraction: float = 0.1
    """The share of `train` to test on, when there is neither a `val` nor a `test` file."""
    split_seed: int = 0
    """The seed of the split, which does not change with the seed of the training."""
    keep_splits_of: str | None = None
    """An earlier run's folder. Each row that it knows stays in its split, and only new rows are dealt out."""
    fold: int | None = None
    """Cross-validate instead: hold out a tenth for validation, and test on this fold of the rest, from 0."""
    folds: int = 10
    """The number of folds."""
    min_label_count: int = 1
    """Leave out the labels that are on fewer rows of `train`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # The rows of `train`, if whoever made this has read them already.
        self.train_rows: Rows | None = None
        # As `--data.val ""` leaves it. Other values are compared with None, since a DataFrame has no truth.
        for split in ("val", "test", "extra", "labels", "keep_splits_of"):
            if isinstance(path := getattr(self, split), str) and not path:
                setattr(self, split, None)

    def read(self, path: Any, like: dict[str, Any] | None = None) -> Rows:
        """One labelled file or DataFrame, read as `like` says where the options are silent."""
        rows = path if isinstance(path, Rows) else read_rows(path, self, kind=self.kind, like=like or None)
        if self.kind == "image":
            # Pixels in memory cannot be missing, and are checked as they are used.
            check_images(image for image in rows.inputs if not hasattr(image, "__array_interface__"))  # type: ignore[union-attr]
        return unasked_as_unknown(rows, (like or {}).get("new_labels", ()))

    @property
    def _train_name(self) -> str:
        return str(self.train) if isinstance(self.train, str | Path) else "the training data"

    def read_splits(self) -> Splits:
        if not self.stored_hashes:
            return self._read_splits()
        # Earlier releases split copies apart, ignored parents and took any number of empty cells for no.
        # Their runs stay so.
        older, found = copy(self), []
        try:
            found.append(self._read_splits())
        except UntaggedRows:
            older.unclear_labels = "no=blank"
        if not found or found[0].hashes != self.stored_hashes:
            with silenced_log(), suppress(*[InputError] * len(found)):
                found.append(older._read_splits(group_copies=False))
        return max(found, key=lambda splits: len(splits.hashes.items() & self.stored_hashes.items()))

    def _read_splits(self, group_copies: bool = True) -> Splits:
        if self.train is None:
            raise InputError("There is nothing to train on. Name your file with --data.train FILE.")
        self._warn_about_idle_settings()
        whole = self.read(self.train_rows or self.train)
        warn_about_giveaways(whole)
        extra = None if self.extra is None else self.read(self.extra, whole.layout)
        train = self._without_rare_labels(whole, spared=extra.used_labels if extra else ())
        train = train if group_copies else replace(train, copies_grouped=True)
        if train.times is not None and (self.fold is not None or self.keep_splits_of is not None):
            rival = "keep_splits_of" if self.fold is None else "fold"
            raise InputError(
                f"--data.time_column and --data.{rival} each decide the splits. Drop one of them."
            )
        splits = self._split(train) if self.fold is None else self._split_by_fold(train, self.fold)
        if extra is not None and group_copies:
            extra = _outside_held_out_groups(extra, train, splits)
        if self.val is not None:
            val = with_copies_grouped(self.read(self.val, train.layout), "val")
            # Should it join the training rows, the copies between the two files are still to be found.
            splits = replace(splits, val=replace(val, copies_grouped=False))
        if self.test is not None:
            splits = replace(splits, test=self.read(self.test, train.layout))
        if self.extra is not None or self.labels is not None:
            meanings, parents = self._label_file(whole, train)
            splits = with_additions(splits, extra, meanings, parents if group_copies else {})
        _warn_unless_later(splits)
        if self.val is None and self.test is None and extra is None:
            return splits
        return with_repeats_marked(splits)

    def _label_file(self, whole: Rows, kept: Rows) -> tuple[dict[str, Meaning], Parents]:
        """The `labels` file, without the labels that `min_label_count` has left out."""
        listed, links = ({}, {}) if self.labels is None else read_label_file(self.labels)
        left_out = set(whole.used_labels) - set(kept.label_names)
        meanings, parents = under_final_names(listed, links, whole.layout.get("aliases", {}))
        return {name: meaning for name, meaning in meanings.items() if name not in left_out}, parents

    def rows(self, split: Split) -> Any:
        # A model that exists already needs no training file, and may have other labels than that has.
        stands_alone = "splits" not in vars(self) and (self.model_layout is not None or self.train is None)
        if split == "train" or split in self._pinned or not stands_alone:
            return super().rows(split)
        if (path := getattr(self, split)) is not None:
            return self.read(path, self.model_layout)
        return None if self.train is None else super().rows(split)

    def predict_dataloader(self) -> DataLoader[Batch]:
        if self.predict is None:
            return super().predict_dataloader()
        like = self.model_layout or None
        (whole,) = stream_inputs(self.predict, self, kind=self.kind, like=like, chunk_rows=sys.maxsize)
        return self.loader(unlabelled_rows(self.kind, whole.inputs, whole.ids), "predict")

    def _warn_about_idle_settings(self) -> None:
        """Name the settings of the split that were changed, but that another setting overrules."""
        overruled = {
            "val_fraction": ("val", "fold"),
            "test_fraction": ("val", "test", "fold"),
            "split_seed": ("val", "time_column"),
            "keep_splits_of": ("val", "fold"),
        }
        for name, rivals in overruled.items():
            given = [rival for rival in rivals if getattr(self, rival) is not None]
            if given and getattr(self, name) not in (0, getattr(FileDataModule, name)):
                log.warning("--data.%s has no effect beside --data.%s. Drop one of them.", name, given[0])
        if self.fold is None and self.folds != FileDataModule.folds:
            log.warning("--data.folds has no effect alone. Choose the fold to test on with --data.fold.")

    def _without_rare_labels(self, rows: Rows, spared: Sequence[str] = ()) -> Rows:
        counts = dict(zip(rows.label_names, rows.label_counts, strict=True))
        least = max(self.min_label_count, 1)
        counts |= {name: least for name in spared if counts.get(name)}
        kept = [name for name, count in counts.items() if count >= least]
        if not rows.targets.nnz:
            raise InputError(f"No row of {self._train_name} has a known label, so it cannot be trained on.")
        if not kept:
            raise InputError(
                f"No label of {self._train_name} is on {least} rows; the most frequent is on "
                f"{max(counts.values())}. Lower --data.min_label_count."
            )
        if dropped := [name for name, count in counts.items() if count < least]:
            reason = "are on no row" if least == 1 else f"are on fewer than {least} rows"
            labels = f"{len(dropped)} label(s) {reason} of {self._train_name}"
            log.warning(f"{labels}, and are left out: {some_of(dropped)}.")
        return rows.with_labels(kept)

    def _split(self, rows: Rows) -> Splits:
        if min(self.val_fraction, self.test_fraction) < 0 or self.val_fraction + self.test_fraction >= 1:
            raise InputError(
                f"--data.val_fraction {self.val_fraction} and --data.test_fraction {self.test_fraction} must "
                "each be 0 or more, and add up to less than 1."
            )
        if self.val is not None:
            return Splits(rows)
        fractions = [self.val_fraction, 0 if self.test is not None else self.test_fraction]
        kept = np.full(len(rows), UNASSIGNED)
        if self.keep_splits_of is not None:
            kept = earlier_parts(self.keep_splits_of, rows, has_test_file=self.test is not None)
        inherited = self._inherited(rows)
        assigned = kept if inherited is None else np.where(inherited, 0, kept)
        own = Splitter(len(rows), rows.groups, self.split_seed)
        rows = with_copies_grouped(rows)
        splitter = Splitter(len(rows), rows.groups, self.split_seed)
        if rows.times is None:
            parts = splitter.stratified_split(rows.targets, fractions, assigned)
        else:
            # The starting weights may have seen so many rows that both splits must shrink.
            room = min(np.mean(assigned != 0) / (sum(fractions) or 1), 1)
            times = np.where(assigned == 0, -np.inf, rows.times)
            parts = splitter.split_by_time(times, [room * fraction for fraction in fractions])
            if not all(len(part) for part, wanted in zip(parts[1:], fractions, strict=True) if wanted):
                raise InputError(TOO_FEW_TIMES)
        if (kept != UNASSIGNED).any():
            # An earlier run's rows stay where they were, even if it had split their copies apart.
            stays = np.isin(own.group_of_row, own.group_of_row[kept != UNASSIGNED])
            before = own.stratified_split(rows.targets, fractions, assigned)
            parts = [
                np.union1d(old[stays[old]], new[~stays[new]]) for old, new in zip(before, parts, strict=True)
            ]
        warn_of_moved_rows(rows, kept, parts)
        train, val, test = map(rows.take, parts)
        if self.val_fraction and not val:
            log.warning(
                "There are too few rows or groups in %s to set any aside for validation.", self._train_name
            )
        return Splits(train, val, test)

    def _inherited(self, rows: Rows) -> np.ndarray | None:
        """The rows that the starting weights have seen, which would flatter the metrics if held out."""
        if not len(self.inherited_rows):
            return None
        inherited = Splits(rows).among("train", self.inherited_rows)
        if inherited.all():
            log.warning(
                "The earlier model was trained on every row of %s, held out or not.", self._train_name
            )
            return None
        if inherited.any():
            log.info("The %d row(s) that the earlier model was trained on stay in training.", inherited.sum())
        return inherited

    def _split_by_fold(self, rows: Rows, fold: int) -> Splits:
        if self.val is not None or self.test is not None:
            raise InputError("--data.fold makes its own splits. Drop it, or --data.val and --data.test.")
        rows = with_copies_grouped(rows)
        parts = Splitter(len(rows), rows.groups, self.split_seed).cross_validation(fold, self.folds)
        train, val, test = map(rows.take, parts)
        return Splits(train, val, test)


def _warn_unless_later(splits: Splits) -> None:
    """A file of one's own may be older. So may a group, which stays whole from its first row on."""
    if (trained := splits.train.times) is None:
        return
    for split, rows in list(splits.present().items())[1:]:
        if rows.times is None or np.median(rows.times) < np.quantile(trained, 0.9, method="lower"):
            log.warning(
                f"Most {split} rows have no date, or none after the training rows, so their metrics do not "
                "show how the model will do on later rows."
            )


def _outside_held_out_groups(extra: Rows, whole: Rows, splits: Splits) -> Rows:
    """The extra rows that can train. The splits stay as they are, so that runs can still be compared."""
    if not (extra.groups and whole.groups):
        return extra
    # By id, as the splits' own groups have been joined where they share a copy.
    ids = {id_ for rows in (splits.val, splits.test) if rows for id_ in rows.ids}
    held_out = {group for id_, group in zip(whole.ids, whole.groups, strict=True) if id_ in ids}
    if shared := [group for group in extra.groups if group in held_out]:
        log.warning(
            f"{len(shared):,} row(s) of --data.extra are left out, as their groups validate or test: "
            f"{some_of(dict.fromkeys(shared))}. To use them, move them into --data.train."
        )
    return extra.take(np.flatnonzero([group not in held_out for group in extra.groups]))


class TextFiles(FileDataModule):
    """Tables with a text in each row."""

    kind = "text"


class ImageFiles(FileDataModule):
    """Tables of image paths, VOC folders and COCO files."""

    kind = "image"


class TableFiles(FileDataModule):
    """Tables of feature vectors, also as ARFF, LIBSVM or .mat."""

    kind = "table"
