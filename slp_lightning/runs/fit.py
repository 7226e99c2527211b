"""Training a model, from its config to its run folder."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from slp_lightning.callbacks.checkpointing import RunCheckpoint, Selection
from slp_lightning.callbacks.forecast import Forecast
from slp_lightning.callbacks.training_log import TrainingLog
from slp_lightning.checkpoints import read_checkpoint
from slp_lightning.data.module import MultiLabelDataModule, Splits
from slp_lightning.errors import InputError, some_of
from slp_lightning.finished import FinishedModel
from slp_lightning.models.heads import DirectHead
from slp_lightning.models.scorers import Ensemble, Network
from slp_lightning.runs.finish import finish
from slp_lightning.runs.folder import RunFolder, RunResult
from slp_lightning.runs.layers import Config, Layer, layer
from slp_lightning.runs.out_of_fold import out_of_fold_logits, out_of_fold_scores, plan_folds
from slp_lightning.runs.parsing import RunParser
from slp_lightning.runs.reporting import reporting_callbacks
from slp_lightning.runs.tracking import closing_wandb
from slp_lightning.runs.trainers import is_rank_zero, make_trainer, run_folder
from slp_lightning.tasks import MultiLabelTask
from slp_lightning.tasks.optimization import Schedule

log = logging.getLogger(__name__)

# The checkpoint holds the state of these, and would win over a new value without a word.
_FIXED_ON_RESUME = (
    "model",
    "seed_everything",
    "ensemble",
    "threshold_folds",
    "selection.monitor",
    "selection.tie_breakers",
)
# These set the steps in an epoch, by which the schedule's stored position is counted.
_FIXED_BY_A_SCHEDULE = ("data.batch_size", "data.sampler", "trainer.accumulate_grad_batches")


def fit(
    layers: Sequence[Layer],
    options: Sequence[str] = (),
    *,
    ckpt_path: str | Path | None = None,
    preset_options: Config | None = None,
    splits: Splits | None = None,
    save_model: bool = True,
) -> RunResult:
    """Train, finish and evaluate one model.

    Args:
        layers: Config files and dicts, the later over the earlier.
        options: Command-line options such as `["--run_dir", "out"]`, which win over the layers.
        ckpt_path: A run's `last.ckpt`. Its config becomes the first layer, and the run goes on in its folder.
        preset_options: Preset values from the command line.
        splits: The rows of the configured data, from an earlier run that has read them.
        save_model: Write `best.ckpt`.
    """
    earlier = read_checkpoint(Path(ckpt_path), "training") if ckpt_path else None
    parser = RunParser(
        "fit", layer([earlier["config"], *layers] if earlier else layers, preset_options), options
    )
    config, run_dir = parser.full_config(), parser.config.run_dir
    if parser.config.ckpt_path and not ckpt_path:
        raise InputError(
            "A config sets ckpt_path. Give it on the command line: fit --ckpt_path DIR/last.ckpt"
        )
    if earlier:
        _require_same_run(earlier["config"], config, Path(str(ckpt_path)), run_dir)
        run_dir = Path(str(ckpt_path)).parent

    with run_folder(run_dir, resuming=bool(earlier)) as folder, closing_wandb(folder):
        rule = parser.make("thresholds")
        data = _read_data(parser, splits)
        if earlier and earlier["data_hashes"] != data.splits.hashes:
            raise InputError(
                f"The data has changed since {ckpt_path} was written. Restore it, or start a new run; "
                "--model.init_from starts one from a finished model."
            )
        if is_rank_zero():
            folder.write_config(config)
            folder.update_record({"data_hashes": data.splits.hashes, "caveats": data.splits.caveats})

        hashes = data.splits.hashes
        data.splits, folds = plan_folds(data.splits, config["threshold_folds"])
        if folds and config["selection"] != vars(Selection()):
            log.warning("--selection has no effect with --threshold_folds, which keeps the last epoch.")
        started, networks, held_out = time.perf_counter(), [], []
        for member, overrides in enumerate(config["ensemble"] or [None]):
            if overrides is not None:
                log.info("Training member %d of %d.", member + 1, len(config["ensemble"]))
                seed = {"seed_everything": config["seed_everything"] + member}
                parser = RunParser("fit", layer([config, seed, overrides]))
                data = _read_data(parser, data.splits)
            resume_from = Path(ckpt_path) if ckpt_path and overrides is None else folder.last(member)
            resume = bool(earlier) and resume_from.is_file()
            record, seed_of_member = {"config": config, "data_hashes": hashes}, torch.initial_seed()
            trainer, network = _train(parser, data, record, folder, member, resume_from if resume else None)
            networks.append(network)
            # After the model, whose last.ckpt makes the run resumable.
            if folds:
                held_out.append(out_of_fold_logits(parser, data, folds, seed_of_member))
        if is_rank_zero():
            seconds = folder.read_record().get("train_seconds", 0) + time.perf_counter() - started
            folder.update_record({"train_seconds": seconds})
        scorer = networks[0] if len(networks) == 1 else Ensemble(networks)
        out_of_fold = out_of_fold_scores(held_out, data) if folds else None
        return finish(trainer, scorer, data, rule, config, folder, save_model, out_of_fold, hashes)


def make_data(parser: RunParser) -> MultiLabelDataModule:
    """The DataModule of a fit, which knows the rows that the starting weights have seen."""
    data: MultiLabelDataModule = parser.make("data")
    if init_from := parser.config.model.init_args.get("init_from"):
        data.inherited_rows = FinishedModel.load(init_from, trust_checkpoint=True).seen_rows
    return data


def _read_data(parser: RunParser, splits: Splits | None) -> MultiLabelDataModule:
    """Read before the trainer starts other processes, so that a bad file is reported once, and at once."""
    data = make_data(parser)
    if splits is not None:
        data.splits = splits
        return data
    data.prepare_data()
    sizes = ", ".join(f"{len(rows):,} {split}" for split, rows in data.splits.present().items())
    log.info("Rows: %s. Labels: %s.", sizes, f"{len(data.splits.train.label_names):,}")
    return data


def _train(
    parser: RunParser,
    data: MultiLabelDataModule,
    record: dict[str, Any],
    folder: RunFolder,
    member: int,
    resume_from: Path | None,
) -> tuple[Trainer, Network]:
    """Train one network, and leave it with the weights of its best epoch."""
    task: MultiLabelTask = parser.make("model")
    checkpoint = RunCheckpoint(
        parser.make("selection"), folder.last(member), folder.best_epoch(member), record
    )
    trainer = make_trainer(
        parser, folder, [TrainingLog(), Forecast(), *reporting_callbacks(parser), checkpoint]
    )
    task.build(data)
    task.scorer.describe()  # So that a part which cannot be saved is refused before the training.
    _warn_about_mismatched_recipe(task, parser)
    for logger in trainer.loggers:
        logger.log_hyperparams(record["config"])

    if isinstance(task.scorer.head, DirectHead):
        task.fit_directly(data.splits.train)
        return trainer, task.scorer
    try:
        trainer.fit(task, datamodule=data, ckpt_path=resume_from)
    except RuntimeError as error:
        if not str(error).startswith("Early stopping conditioned on metric"):
            raise
        raise InputError(f"{error}. --selection.patience stops early without a callback.") from error
    checkpoint.restore_best(trainer, task)
    if trainer.is_global_zero:
        kept = trainer.current_epoch if checkpoint.best_epoch is None else checkpoint.best_epoch + 1
        folder.update_record({"epochs": trainer.current_epoch, "best_epoch": kept})
    return trainer, task.scorer


def _warn_about_mismatched_recipe(task: MultiLabelTask, parser: RunParser) -> None:
    head = task.scorer.head
    is_labelwise = "LabelwiseAdamW" in str(parser.config.model.init_args.get("optimizer"))
    if is_labelwise and not (hasattr(head, "labelwise") or isinstance(head, DirectHead)):
        log.warning(
            "This recipe's optimiser and epochs are made for SparseLinearHead, and will train %s poorly. "
            "Use it with configs/text.yaml, or set --model.optimizer and --trainer.max_epochs.",
            type(head).__name__,
        )


def _require_same_run(old: Config, new: Config, ckpt_path: Path, run_dir: str | None) -> None:
    if run_dir and Path(run_dir).resolve() != ckpt_path.parent.resolve():
        raise InputError(
            f"A resumed run goes on in its own folder, {ckpt_path.parent}. Drop --run_dir; to keep the run "
            "as it is, copy the folder and resume the copy."
        )
    is_scheduled = old["model"]["schedule"] != vars(Schedule())
    fixed = _FIXED_ON_RESUME + (_FIXED_BY_A_SCHEDULE if is_scheduled else ())
    changed = [key for key in _differences(old, new) if key.startswith(fixed)]
    if changed:
        raise InputError(
            f"{some_of(changed)} cannot change when a run is resumed, since {ckpt_path} holds the state that "
            "goes with the old value. Start a new run; --model.init_from starts one from a finished model."
        )


def _differences(old: Any, new: Any, prefix: str = "") -> list[str]:
    """The dotted keys at which two configs differ. A key that the older one lacks is a newer release's."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [found for key in old for found in _differences(old[key], new.get(key), f"{prefix}{key}.")]
    return [] if old == new else [prefix.rstrip(".")]
