"""Training the networks of a config, and scoring their held-out rows."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Trainer

from slp_lightning.callbacks.checkpointing import BestEpoch, RunCheckpoint, Selection
from slp_lightning.callbacks.logging import Forecast, HistoryRecorder, TrainingLog, WarmupWatch, warmup_notes
from slp_lightning.data.formats import Rows
from slp_lightning.data.module import MultiLabelDataModule, Split, Splits
from slp_lightning.errors import InputError, some_of
from slp_lightning.evaluation.scores import Scores
from slp_lightning.models.encoders.base import require_rebuildable
from slp_lightning.models.heads import DirectHead, SparseLinearHead
from slp_lightning.models.network import Ensemble, Network, Scorer
from slp_lightning.runs.factories import make_data, make_task, member_parsers
from slp_lightning.runs.folder import RunFolder
from slp_lightning.runs.folds import fit_folds, out_of_fold_scores, plan_folds
from slp_lightning.runs.memory import MemoryCheck
from slp_lightning.runs.parser import RunParser
from slp_lightning.runs.trainer import allow_for_late_ranks, make_trainer
from slp_lightning.tasks import ScoringTask
from slp_lightning.utils.logging import stage, stages

log = logging.getLogger(__name__)

# More are rounded before any row is scored, so that they can be stored in half precision.
_MOST_EXACT_WEIGHTS = 1_000_000


@dataclass(frozen=True)
class RunLog:
    """Where a training keeps its log and its checkpoints.

    Attributes:
        record: What each checkpoint holds of the run: its `config` and `data_hashes`.
        resume_from: The checkpoint to go on from. An ensemble's members each take their own from the folder.
    """

    folder: RunFolder
    record: dict[str, Any]
    resume_from: Path | None = None


@dataclass(frozen=True)
class Trained:
    """A scorer, and the scores on which it is calibrated and given thresholds.

    Attributes:
        data: Serves the splits as they were trained on. With folds, the validation rows are in `train`.
        held_out: The scores of `held_out_rows` by a model that has not seen them; None if there are none.
        trainer: The last network's, with its loggers and its history.
        data_hashes: Those of the splits as they were read.
        out_of_fold: Whether the held-out rows are the training rows, rather than the validation rows.
        kept_epoch: The last network's epoch, from 1; None for a head that takes no steps.
        sample: The positions of the held-out rows in their split, where they may not be all of it.
        notes: What a reader of the metrics should know.
        metrics: Figures of the training itself, for `metrics.json`.
    """

    scorer: Scorer
    data: MultiLabelDataModule
    held_out: Scores | None
    trainer: Trainer
    data_hashes: dict[str, str]
    out_of_fold: bool = False
    kept_epoch: int | None = None
    sample: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    @property
    def held_out_rows(self) -> Rows | None:
        rows = self.data.splits.train if self.out_of_fold else self.data.splits.val
        if not rows or self.sample is None or len(self.sample) == len(rows):
            return rows
        return rows.take(self.sample)


def train(parser: RunParser, splits: Splits, run_log: RunLog | None = None) -> Trained:
    """Train each network, and score the held-out rows with their mean. With no `run_log`, nothing is written.

    With `--threshold_folds`, the validation rows are trained on too, and folds give the held-out scores.
    """
    members, data_hashes = member_parsers(parser), splits.hashes
    with stage("Dealing the rows into folds"):
        splits, folds = plan_folds(splits, parser.config.threshold_folds)
    if folds and members[0].make("selection") != Selection():
        log.warning("--selection has no effect with --threshold_folds, which keeps the last epoch.")
    networks, fold_logits, notes = [], [], []
    for number, member in enumerate(members):
        if len(members) > 1:
            log.info("Training member %d of %d.", number + 1, len(members))
        data = make_data(member).with_splits(splits)
        resume_from = run_log.resume_from if run_log else None
        if run_log and resume_from and len(members) > 1:
            resume_from = run_log.folder.last(number) if run_log.folder.last(number).is_file() else None
        network, trainer, kept_epoch = _train_network(member, data, run_log, number, resume_from, bool(folds))
        networks.append(network)
        notes += [note for note in warmup_notes(trainer) if note not in notes]
        # After the model, whose last.ckpt makes the run resumable.
        if folds:
            fold_logits.append(fit_folds(member, data, folds))

    scorer = networks[0] if len(networks) == 1 else Ensemble(networks)
    if folds:
        sample = np.sort(np.concatenate([fold.held_out for fold in folds]))
        held_out: Scores | None = out_of_fold_scores(fold_logits, data, sample)
    else:
        sample, held_out = None, score(trainer, scorer, data, "val")
    held_out = held_out and held_out.without(splits.train.is_new)
    return Trained(scorer, data, held_out, trainer, data_hashes, bool(folds), kept_epoch, sample, notes)


def score(
    trainer: Trainer, scorer: Scorer, data: MultiLabelDataModule, split: Split, top_k: int | None = None
) -> Scores | None:
    """A split's scores; None if it has no rows, or the trainer's limits leave it no batch.

    Args:
        top_k: A finished model's, so that a small split is scored as `predict` would label it.
    """
    if not data.rows(split):
        return None
    task = ScoringTask(scorer, top_k=top_k)
    allow_for_late_ranks(trainer)
    (trainer.validate if split == "val" else trainer.test)(task, datamodule=data, verbose=False)
    return task.scores


def _train_network(
    member: RunParser,
    data: MultiLabelDataModule,
    run_log: RunLog | None,
    number: int,
    resume_from: Path | None,
    has_folds: bool,
) -> tuple[Network, Trainer, int | None]:
    """Train one network, and leave it with the weights of its best epoch."""
    task = make_task(member)
    _require_name_reader(task.scorer, data.splits.train)
    memory = MemoryCheck(task, data, has_folds)
    with memory.building(), stage("Building the model"):
        task.build(data)
    # So that a part which cannot be saved, or would come back changed, is refused before the training.
    task.scorer.describe()
    require_rebuildable(task.scorer.encoder, data.splits.train.inputs)
    selection = member.make("selection")
    best, folder = BestEpoch(selection), run_log.folder if run_log else None
    if run_log and folder and member.config.trainer.enable_checkpointing is not False:
        best = RunCheckpoint(selection, folder.last(number), folder.best_epoch(number), run_log.record)
    watch = WarmupWatch(task.schedule.warmup)
    trainer = make_trainer(member, folder, [TrainingLog(), Forecast(), HistoryRecorder(), watch, best])
    memory.require_room(trainer)
    if run_log:
        for logger in trainer.loggers:
            logger.log_hyperparams(run_log.record["config"])

    if isinstance(task.scorer.head, DirectHead):
        if (encoder := task.scorer.encoder).frozen:
            encoder.to(trainer.strategy.root_device)
            encoder.num_workers = data.num_workers
        with stage("Fitting the head"):
            task.fit_directly(data.splits.train)
        return task.scorer, trainer, None
    allow_for_late_ranks(trainer)
    try:
        with stage("Fitting the network") if stages else nullcontext():
            trainer.fit(task, datamodule=data, ckpt_path=resume_from)
    except RuntimeError as error:
        if not str(error).startswith("Early stopping conditioned on metric"):
            raise
        raise InputError(f"{error}. --selection.patience stops early without a callback.") from error
    best.restore_best(trainer, task)
    task.scorer.encoder.end_training()
    if isinstance(head := task.scorer.head, SparseLinearHead) and head.weight.numel() > _MOST_EXACT_WEIGHTS:
        head.weight.data = head.weight.data.half().float()
    return task.scorer, trainer, trainer.current_epoch if best.best_epoch is None else best.best_epoch + 1


def _require_name_reader(network: Network, train: Rows) -> None:
    """Refuse a label with only a name, where nothing could match an image to it."""
    named = sorted(set(train.new_labels) - set(train.used_labels))
    if named and train.kind != "text" and not network.name_evidence:
        raise InputError(
            f"No row has {some_of(named)} of --data.labels, and this model does not read names. Use a recipe "
            "with --model.name_evidence, or give each label a few rows in --data.extra."
        )
