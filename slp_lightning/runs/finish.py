"""From held-out scores to a finished model: calibration and thresholds. Nothing is written here.

New labels have no held-out rows, so theirs are set from those of the other labels.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from lightning import Trainer
from scipy.special import expit, logit

from slp_lightning.data.formats import Rows
from slp_lightning.data.module import MultiLabelDataModule, Splits
from slp_lightning.errors import InputError, some_of
from slp_lightning.evaluation.calibration import FEWEST_ROWS, Calibration
from slp_lightning.evaluation.context import find_companions
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.thresholds import Fixed, PerLabel, ThresholdRule
from slp_lightning.evaluation.top_logits import as_dense, top_k_for
from slp_lightning.inference.model import FinishedModel
from slp_lightning.models.name_evidence import NameEvidence
from slp_lightning.models.network import Scorer
from slp_lightning.models.reranked import Reranked
from slp_lightning.preprocessing.privacy import keep_rows
from slp_lightning.reranking.fitting import Reranking
from slp_lightning.reranking.fitting.new_labels import MOST_SHARE, add_new_label_model
from slp_lightning.runs.config import Config
from slp_lightning.runs.networks import Trained
from slp_lightning.tasks import MultiLabelTask, ScoringTask
from slp_lightning.tasks.checkpoint import untuned_model
from slp_lightning.utils.logging import quiet_libraries

log = logging.getLogger(__name__)

_SCORES_AT_ONCE = 20_000_000
# How far a new label's logits may be scaled to match the others' spread.
_LEAST_STRETCH, _MOST_STRETCH = 0.1, 3.0


def finish_model(trained: Trained, rule: ThresholdRule, config: Config) -> FinishedModel:
    """The model of a training, tuned on its held-out scores. `config` is recorded in it."""
    train = trained.data.splits.train
    with keep_rows(config["keep_rows"]):
        model = untuned_model(_with_new_labels(trained.scorer, train), trained.data, train)
    model = replace(
        model, config=config, data_hashes=trained.data_hashes, companions=find_companions(train.targets)
    )
    held_out, rows = trained.held_out, trained.held_out_rows
    return _tuned(model, held_out.grouped(rows.groups) if held_out and rows else None, rule)


def _tuned(model: FinishedModel, held_out: Scores | None, rule: ThresholdRule) -> FinishedModel:
    """The model with calibration and thresholds from these scores, or with 0.5 if there are none."""
    if not held_out and rule.needs_validation:
        rule = Fixed()
    evidence = held_out or Scores.empty(len(model.label_names))
    label_counts = np.array(model.label_counts)
    calibration = Calibration.identity(len(label_counts))
    if not model.scorer.is_calibrated and model.num_rows >= FEWEST_ROWS:
        calibration = Calibration.fit(evidence.logits, evidence.targets, label_counts, evidence.mask)
    calibration = _calibrated_like_others(model, calibration, evidence)
    top_k = held_out.top_k if held_out else top_k_for(0, len(label_counts))
    model = replace(model, calibration=calibration, top_k=top_k)
    return replace(model, thresholds=model.fit_thresholds(rule, model.with_ancestors(evidence)))


def finish_task(
    task: MultiLabelTask | str | Path,
    data: MultiLabelDataModule,
    thresholds: ThresholdRule | None = None,
    trainer: Trainer | None = None,
) -> FinishedModel:
    """Give a model from a Trainer of your own its calibration and thresholds, as `fit` does at its end.

    This is `slp_lightning.finish`. The result can be saved, and given to `Predictor`.

    Args:
        task: The trained task, whose weights the result shares, or the path of its checkpoint.
        data: Its validation rows are scored.
        thresholds: The rule; by default `PerLabel()`.
        trainer: Scores the rows. By default, one device does.
    """
    source = task if isinstance(task, ScoringTask) else MultiLabelTask.load_from_checkpoint(task)
    model = source.as_model()
    scoring = ScoringTask(model.scorer, model)
    with quiet_libraries():
        trainer = trainer or Trainer(devices=1, barebones=True, default_root_dir=os.devnull)
        trainer.validate(scoring, datamodule=data, verbose=False)
    if scoring.scores is None:
        raise InputError("Thresholds are fitted on validation rows, and this DataModule has none.")
    _warn_if_trained_on(trainer.val_dataloaders.dataset.rows, model)  # type: ignore[union-attr]
    if model.is_new.any():
        model = replace(
            model, scorer=_with_new_labels(model.scorer, data.splits.train.with_labels(model.label_names))
        )
    return _tuned(model, scoring.scores.without(model.is_new), thresholds or PerLabel())


def _warn_if_trained_on(rows: Rows, model: FinishedModel) -> None:
    seen = Splits(rows).among("train", model.seen_rows)
    # A few may be mere duplicates, which the DataModule reports itself.
    if seen.mean() > 0.5:
        log.warning(
            "The model was trained on %s of these %s validation rows, so its thresholds will not suit new "
            "rows. Finish it on the rows that its training held out.",
            f"{seen.sum():,}",
            f"{len(seen):,}",
        )


def _with_new_labels(scorer: Scorer, train: Rows) -> Scorer:
    """The scorer, with a model for the new labels. Only a network can match images to names."""
    if not train.new_labels:
        return scorer
    staged = (
        scorer if isinstance(scorer, Reranked) else Reranked(train.kind, scorer, Reranking().encoder(train))
    )
    reads_names = any(isinstance(part, NameEvidence) for part in scorer.modules())
    if train.kind == "image" and (reads_names or staged.featuriser is None):
        return scorer
    add_new_label_model(staged.eval(), train)
    return staged


def _calibrated_like_others(model: FinishedModel, calibration: Calibration, held_out: Scores) -> Calibration:
    """Give new labels the spread and share of a usual one, unless they have a model of their own."""
    is_new, slopes, offsets = model.is_new, calibration.slopes.copy(), calibration.offsets.copy()
    slopes[is_new], offsets[is_new] = 1, 0
    has_own_model = isinstance(model.scorer, Reranked) and model.scorer.stage.new_labels
    if is_new.any() and not has_own_model and len(held_out.logits):
        logits = as_dense(held_out.logits[: max(_SCORES_AT_ONCE // len(is_new), 1)]).clip(min=-30)
        spreads = logits.std(axis=0) * slopes
        slopes[is_new] = (np.median(spreads[~is_new]) / spreads[is_new].clip(min=1e-6)).clip(
            _LEAST_STRETCH, _MOST_STRETCH
        )
        share = np.median(np.array(model.label_counts)[~is_new]) / model.num_rows
        offsets[is_new] = _offsets_for(min(share, MOST_SHARE), logits[:, is_new] * slopes[is_new])
    return Calibration(slopes, offsets)


def _offsets_for(share: float, logits: np.ndarray) -> np.ndarray:
    """For each column, the offset that makes its mean probability this share."""
    low, high = logit(share) - logits.max(axis=0), logit(share) - logits.min(axis=0)
    for _ in range(30):
        middle = (low + high) / 2
        is_over = expit(logits + middle).mean(axis=0) > share
        low, high = np.where(is_over, low, middle), np.where(is_over, middle, high)
    return np.asarray(low)


def new_label_notes(model: FinishedModel) -> Iterator[str]:
    if unproven := model.unproven_labels:
        yield (
            f"{len(unproven):,} label(s) are unproven: they have no training row, and are predicted from "
            f"what --data.labels says of them: {some_of(unproven)}."
        )
    is_shown = model.is_new & (np.array(model.label_counts) > 0)
    if shown := [model.label_names[label] for label in np.flatnonzero(is_shown)]:
        yield (
            f"{len(shown):,} label(s) are newer than the training file, and unknown on its rows: "
            f"{some_of(shown)}. Only a --data.test file that has them can measure them."
        )
