"""The one step that ends every training: calibration, thresholds, the finished model, and its metrics."""

import time

import numpy as np
from lightning import Trainer

from slp_lightning.data.module import MultiLabelDataModule, Split
from slp_lightning.digests import short_digests
from slp_lightning.evaluation.calibration import Calibration
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.thresholds import Fixed, ThresholdRule
from slp_lightning.finished import FinishedModel
from slp_lightning.models.scorers import Scorer
from slp_lightning.runs.folder import RunFolder, RunResult
from slp_lightning.runs.layers import Config
from slp_lightning.runs.reporting import report
from slp_lightning.tasks import ScoringTask


def finish(
    trainer: Trainer,
    scorer: Scorer,
    data: MultiLabelDataModule,
    rule: ThresholdRule,
    config: Config,
    folder: RunFolder,
    save_model: bool = True,
    out_of_fold: Scores | None = None,
    data_hashes: dict[str, str] | None = None,
) -> RunResult:
    """Fit calibration and thresholds on held-out scores, write `best.ckpt`, and only then see the test rows.

    Args:
        out_of_fold: Scores of the training rows, which then stand in for the validation split's.
        data_hashes: Those of the splits as they were read, if they have been regrouped since.
    """
    splits, result = data.splits, RunResult(notes=list(data.splits.caveats))
    train = splits.train
    scores: dict[Split, Scores] = {}
    rows = splits.present()
    if out_of_fold:
        scores["val"], rows["val"] = out_of_fold, train
        result.notes.append(
            f"The model is fitted on all {len(train):,} rows outside the test split. Thresholds, calibration "
            "and val metrics come from their out-of-fold scores."
        )
    elif val := splits.val and score(trainer, scorer, data, "val"):
        scores["val"] = val
    elif rule.needs_validation:
        rule = Fixed()
        result.notes.append("With no validation rows, the last epoch and a threshold of 0.5 are used.")
    evidence = scores.get("val") or Scores.empty(len(train.label_names))
    truth = (evidence.targets, train.label_counts, evidence.mask)
    calibration = Calibration.fit(evidence.logits, *truth)
    if rule.calibrated:
        thresholds = calibration.raw_logits(rule.fit(calibration.logits(evidence.logits), *truth))
    else:
        thresholds = rule.fit(evidence.logits, *truth)

    model = FinishedModel(
        scorer=scorer,
        label_names=train.label_names,
        label_counts=train.label_counts.tolist(),
        label_groups=data.label_groups(train),
        thresholds=thresholds,
        layout=train.layout,
        config=config,
        data_hashes=data_hashes or splits.hashes,
        calibration=calibration,
        num_rows=len(train),
        trained_rows=np.unique(short_digests(splits.digests["train"])),
        inherited_rows=data.inherited_rows,
    )
    for split in ("val", "test"):
        if split in splits.present():
            note_seen_rows(splits.among(split, data.inherited_rows), split, result)
    if trainer.is_global_zero and save_model:
        model.save(folder.model)
        result.files["model"] = folder.model

    started = time.perf_counter()
    if test := splits.test and score(trainer, scorer, data, "test"):
        scores["test"] = test
    if trainer.is_global_zero:
        folder.update_record({"test_seconds": time.perf_counter() - started})
        report(trainer, model, scores, rows, config, folder, result)
    return result


def note_seen_rows(seen: np.ndarray, split: Split, result: RunResult) -> None:
    if seen.any():
        result.notes.append(
            f"The model, or one that it was started from, was trained on {seen.sum():,} of the {len(seen):,} "
            f"{split} rows, which flatters the {split} metrics."
        )


def score(trainer: Trainer, scorer: Scorer, data: MultiLabelDataModule, split: Split) -> Scores | None:
    """A split's logits; None if the trainer's limits leave it no batch."""
    task = ScoringTask(scorer)
    (trainer.validate if split == "val" else trainer.test)(task, datamodule=data, verbose=False)
    return task.scores
