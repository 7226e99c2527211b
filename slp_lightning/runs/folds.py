"""`--threshold_folds`: scoring each training row with a network that has not seen it."""

import logging
from dataclasses import replace

import numpy as np
import torch
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping

from slp_lightning.data.copies import with_copies_grouped
from slp_lightning.data.module import MultiLabelDataModule, Splits
from slp_lightning.data.new_labels import joined
from slp_lightning.errors import InputError
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.top_logits import Logits, combined, join_logits, keep_top, top_k_for
from slp_lightning.models.heads import DirectHead
from slp_lightning.models.network import mean_probability, score_batches
from slp_lightning.runs.factories import make_task
from slp_lightning.runs.parser import RunParser
from slp_lightning.runs.trainer import make_trainer
from slp_lightning.utils.logging import progress, silenced_log
from slp_lightning.utils.splitter import Fold, Splitter

log = logging.getLogger(__name__)

# These need a folder or validation rows, and a fold has neither.
_ONLY_FOR_THE_MODEL = (Checkpoint, EarlyStopping)


def plan_folds(splits: Splits, folds: int) -> tuple[Splits, list[Fold]]:
    """The splits with the validation rows moved into training, and their folds.

    With no folds, or too few rows to make two, the splits stay as they are.
    """
    if not folds:
        return splits, []
    if folds < 2:
        raise InputError(f"--threshold_folds is {folds}. Use 2 or more, or 0 to use the validation rows.")
    train = (whole := with_val_in_training(splits)).train
    splitter = Splitter(len(train), train.groups, seed=0)
    if train.times is None:
        parts = splitter.against_the_rest(splitter.stratified_folds(train.targets, folds))
    else:
        parts = splitter.later_folds(train.times)
    if not all(train.targets[fold.train].nnz for fold in parts):
        log.warning("There are too few labelled rows or groups for --threshold_folds, which is not used.")
        return splits, []
    return whole, parts


def with_val_in_training(splits: Splits) -> Splits:
    """The splits with all the rows that folds are made of in `train`, and with their copies grouped."""
    if splits.val:
        splits = replace(splits, train=joined(splits.train, splits.val, "val"), val=None, as_read=splits)
    return splits if splits.train.copies_grouped else replace(splits, train=with_copies_grouped(splits.train))


def fit_folds(member: RunParser, whole: MultiLabelDataModule, parts: list[Fold]) -> Logits:
    """Each held-out row's logits. Nothing is written: a resumed run fits them again, to the same result."""
    rows, starts_afresh = whole.splits.train, _inherited(whole) is None
    top_k = top_k_for(*rows.targets.shape)
    logits: list[Logits] = []
    for fitted, held_out in progress(parts, "Fitting the folds"):
        data = whole.with_splits(Splits(rows.take(fitted)))
        # Building the model itself has said all that building a fold's would.
        with silenced_log():
            task = make_task(member)
            if starts_afresh:
                task.init_from = None
            task.build(data)
            trainer = make_trainer(member, None, [])
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        callbacks[:] = [callback for callback in callbacks if not isinstance(callback, _ONLY_FOR_THE_MODEL)]
        if isinstance(task.scorer.head, DirectHead):
            task.fit_directly(data.splits.train)
        else:
            trainer.fit(task, datamodule=data)
        device = trainer.strategy.root_device
        scorer = task.scorer.to(device).eval()
        store = scorer.prepare(rows.take(held_out).inputs, cache=True)
        batches = score_batches(scorer, store, len(held_out), data.batch_size, device)
        logits.append(join_logits([keep_top(batch, top_k) for batch in batches]))
    return join_logits(logits)[np.argsort(np.concatenate([part.held_out for part in parts]))]


def out_of_fold_scores(member_logits: list[Logits], data: MultiLabelDataModule, sample: np.ndarray) -> Scores:
    """The scores of one model, or of an ensemble from those of its members."""
    logits, rows = member_logits[0], data.splits.train
    if len(member_logits) > 1:
        logits = combined(
            member_logits, lambda members: mean_probability(list(map(torch.from_numpy, members))).numpy()
        )
    unknown, left_out = (None if part is None else part[sample] for part in (rows.unknown, _inherited(data)))
    return Scores.of_rows(logits, rows.targets[sample], unknown, left_out)


def _inherited(data: MultiLabelDataModule) -> np.ndarray | None:
    """The training rows that the starting weights have seen, whose scores cannot count as held out.

    None if they are the majority: too few would be left, so the folds then start without those weights.
    """
    inherited = data.splits.among("train", data.inherited_rows)
    return None if inherited.mean() > 0.5 else inherited
