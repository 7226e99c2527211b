"""What a run says about a finished model: its metrics, in the folder and in the loggers."""

from lightning import Callback, Trainer

from slp_lightning.data.formats import Rows
from slp_lightning.data.module import Split
from slp_lightning.evaluation.metrics import evaluate
from slp_lightning.evaluation.scores import Scores
from slp_lightning.finished import FinishedModel
from slp_lightning.runs.folder import RunFolder, RunResult, write_json
from slp_lightning.runs.layers import Config
from slp_lightning.runs.parsing import RunParser


def reporting_callbacks(parser: RunParser, folder: RunFolder) -> list[Callback]:
    """What has to be recorded during training."""
    return []


def report(
    trainer: Trainer,
    model: FinishedModel,
    scores_by_split: dict[Split, Scores],
    rows_by_split: dict[Split, Rows],
    config: Config,
    folder: RunFolder,
    result: RunResult,
) -> None:
    """Compute the metrics, add them to `result`, and write them to the folder and the loggers."""
    for split, scores in scores_by_split.items():
        metrics = evaluate(
            scores.logits,
            scores.targets,
            thresholds=model.thresholds,
            groups=model.label_groups,
            mask=scores.mask,
        )
        result.metrics.update({f"{split}/{key}": value for key, value in metrics.items()})
        scores.save(folder.scores(split), rows_by_split[split].ids, model.label_names, model.thresholds)
        if absent := int((~scores.targets.any(axis=0)).sum()):
            result.notes.append(
                f"{absent} of {len(model.label_names)} labels are on no {split} row, and are left out of its "
                "macro averages."
            )
        if len(scores.logits) < len(rows_by_split[split]):
            result.notes.append(f"The trainer's limits let only {len(scores.logits)} {split} rows be scored.")
    result.group_sizes = {group: len(labels) for group, labels in model.label_groups.items()}

    folder.update_record({"label_groups": model.label_groups, "notes": result.notes})
    write_json(folder.metrics, result.metrics)
    result.files.update(metrics=folder.metrics, config=folder.config)
    for logger in trainer.loggers:
        defined = {key: value for key, value in result.metrics.items() if value is not None}
        logger.log_metrics(defined, step=trainer.global_step)
        logger.finalize("success")
        result.files["logs"] = folder.logs
