"""Training a scorer: its networks, if it has any, and the reranker over them.

The result has held-out scores to calibrate it. The test rows are never scored here.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from lightning import Trainer

from slp_lightning.data.formats import Rows
from slp_lightning.data.module import MultiLabelDataModule, Splits
from slp_lightning.evaluation.calibration import FEWEST_ROWS, Calibration
from slp_lightning.evaluation.metrics import HEADLINE, headline_metrics
from slp_lightning.evaluation.scores import Scores
from slp_lightning.evaluation.thresholds import ThresholdRule
from slp_lightning.preprocessing.privacy import keep_rows, left_out_notes
from slp_lightning.preprocessing.words import tokenise_once
from slp_lightning.reranking.fitting import Fitted, Reranking
from slp_lightning.runs.factories import make_data, make_reranking, warn_about_training_options
from slp_lightning.runs.folder import Detail
from slp_lightning.runs.folds import with_val_in_training
from slp_lightning.runs.memory import require_room_to_rerank
from slp_lightning.runs.networks import RunLog, Trained, train
from slp_lightning.runs.parser import RunParser
from slp_lightning.runs.trainer import make_trainer
from slp_lightning.utils.logging import stage

_NEAR_TIE = 0.005
_LEAST_ROWS_TO_RERANK = 50


@tokenise_once()
def train_configured(parser: RunParser, splits: Splits, run_log: RunLog | None = None) -> Trained:
    """Train all that the config asks for: its networks, and the second stage."""
    with keep_rows(parser.config.keep_rows):
        trained = _train_all(parser, splits, run_log)
        rows, parts = trained.data.splits.train, trained.scorer.modules()
        notes = left_out_notes(rows.inputs, rows.targets, any(getattr(one, "terms", 0) for one in parts))
        return replace(trained, notes=[*trained.notes, *_small_data_notes(rows), *notes])


def _small_data_notes(train: Rows) -> Iterator[str]:
    if (counts := train.label_counts).max() < 2:
        yield (
            "Every label is on only one training row, so the model can learn next to nothing. Tag several "
            "rows with each label, or check that the right column holds the labels."
        )
    elif len(train) < FEWEST_ROWS:
        yield (
            f"The model has seen only {len(train)} rows, about {np.median(counts):.0f} a label. Its "
            f"probabilities are not calibrated under {FEWEST_ROWS} rows."
        )


def _train_all(parser: RunParser, splits: Splits, run_log: RunLog | None) -> Trained:
    reranking, seed = make_reranking(parser, splits.train.kind), int(parser.config.seed_everything)
    if not reranking:
        return train(parser, splits, run_log)
    if parser.config.model:
        require_room_to_rerank(splits)
        return _rerank(train(parser, splits, run_log), reranking, parser.make("thresholds"), seed)
    data = make_data(parser)
    warn_about_training_options(parser)
    trainer = make_trainer(parser, run_log.folder if run_log else None, [])
    for logger in trainer.loggers:
        logger.log_hyperparams(parser.full_config())
    require_room_to_rerank(splits, trainer.num_devices)
    return _rerank_alone(data, splits, trainer, reranking, seed)


@stage("Fitting the reranker")
def _rerank(trained: Trained, reranking: Reranking, rule: ThresholdRule, seed: int) -> Trained:
    """The training with the stage over its network. A stage that would lower the held-out mAP is left out."""
    if not trained.held_out or len(trained.held_out.logits) < _LEAST_ROWS_TO_RERANK:
        splits = trained.data.splits
        reason = f"it learns from held-out rows, and needs at least {_LEAST_ROWS_TO_RERANK}"
        is_split_small = (
            len(splits.val or ()) < _LEAST_ROWS_TO_RERANK <= len(splits.train) + len(splits.val or ())
        )
        if is_split_small and not trained.out_of_fold:
            reason += ". --threshold_folds 5 holds out every training row in turn"
        return _without_stage(trained, reason)
    train, val = trained.data.splits.train, None if trained.out_of_fold else trained.held_out_rows
    fitted = reranking.fit(trained.scorer, train, val, trained.held_out, seed, trained.device)
    if fitted is None or fitted.network_scores is None:
        return _without_stage(trained, "no held-out row had one of its labels on its shortlist")

    before = headline(fitted.network_scores, rule, train.label_counts)
    after = headline(fitted.scores, rule, train.label_counts, is_calibrated=True)
    changes = ", ".join(
        f"{name} from {100 * before[key]:.1f} to {100 * after[key]:.1f}" for key, name in HEADLINE.items()
    )
    # For texts a near tie goes to the stage, since only it copes with texts far longer than these.
    slack = _NEAR_TIE * (train.kind == "text")
    if after["map"] + slack < before["map"] or sum(after.values()) + 3 * slack < sum(before.values()):
        return _without_stage(trained, f"on held-out rows it took {changes}")
    return replace(
        trained,
        scorer=fitted.scorer,
        held_out=fitted.scores,
        sample=fitted.positions,
        notes=[*trained.notes, Detail(f"{_about_shortlist(fitted)} On those rows it took {changes}.")],
        metrics={"val/shortlist_recall": fitted.shortlist_recall}
        | {f"val/before_reranking/{key}": value for key, value in before.items()},
    )


@stage("Fitting the reranker")
def _rerank_alone(
    data: MultiLabelDataModule, splits: Splits, trainer: Trainer, reranking: Reranking, seed: int
) -> Trained:
    """A model of the stage alone. No epoch has to be chosen, so it learns from the validation rows too."""
    data = data.with_splits(with_val_in_training(splits))
    fitted = reranking.fit(None, data.splits.train, None, None, seed, trainer.strategy.root_device)
    assert fitted is not None
    return Trained(
        fitted.scorer,
        data,
        fitted.scores,
        trainer,
        splits.hashes,
        out_of_fold=True,
        sample=fitted.positions,
        notes=[Detail(_about_shortlist(fitted))],
        metrics={"val/shortlist_recall": fitted.shortlist_recall},
    )


def headline(
    scores: Scores, rule: ThresholdRule, label_counts: np.ndarray, is_calibrated: bool = False
) -> dict[str, float]:
    """Micro-F1, macro-F1 and mAP of held-out scores, with thresholds that the rule fits on them."""
    cuts = fitted_cuts(scores, rule, label_counts, is_calibrated)
    metrics = headline_metrics(scores.cells(), cuts)
    return {key: float(np.nan_to_num(metrics[key])) for key in HEADLINE}


def fitted_cuts(
    scores: Scores, rule: ThresholdRule, label_counts: np.ndarray, is_calibrated: bool
) -> np.ndarray:
    calibration = Calibration.identity(len(label_counts))
    if rule.calibrated and not is_calibrated:
        calibration = Calibration.fit(scores.logits, scores.targets, label_counts, scores.mask)
    return rule.raw_cuts(scores, label_counts, calibration)


def _about_shortlist(fitted: Fitted) -> str:
    return (
        f"The reranker scores about {fitted.shortlist_size:.0f} labels a row. That shortlist holds "
        f"{fitted.shortlist_recall:.1%} of the tags of {len(fitted.positions):,} held-out rows."
    )


def _without_stage(trained: Trained, reason: str) -> Trained:
    return replace(
        trained, notes=[*trained.notes, Detail(f"The reranker is left out of this model: {reason}.")]
    )
