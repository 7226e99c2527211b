"""The one step that ends every training: thresholds, the finished model, and its metrics."""

import time

from lightning import Trainer

from slp_lightning.data.module import MultiLabelDataModule, Split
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
) -> RunResult:
    """Fit the thresholds on the validation rows, write `best.ckpt`, and only then look at the test rows."""
    splits, result = data.splits, RunResult(notes=list(data.splits.caveats))
    train = splits.train
    scores: dict[Split, Scores] = {}
    if val := splits.val and score(trainer, scorer, data, "val"):
        scores["val"] = val
    elif rule.needs_validation:
        rule = Fixed()
        result.notes.append("With no validation rows, the last epoch and a threshold of 0.5 are used.")
    evidence = scores.get("val") or Scores.empty(len(train.label_names))

    model = FinishedModel(
        scorer=scorer,
        label_names=train.label_names,
        label_counts=train.label_counts.tolist(),
        label_groups=data.label_groups(train),
        thresholds=rule.fit(evidence.logits, evidence.targets, train.label_counts, evidence.mask),
        layout=train.layout,
        config=config,
        data_hashes=splits.hashes,
    )
    if trainer.is_global_zero and save_model:
        model.save(folder.model)
        result.files["model"] = folder.model

    started = time.perf_counter()
    if test := splits.test and score(trainer, scorer, data, "test"):
        scores["test"] = test
    if trainer.is_global_zero:
        folder.update_record({"test_seconds": time.perf_counter() - started})
        report(trainer, model, scores, splits.present(), config, folder, result)
    return result


def score(trainer: Trainer, scorer: Scorer, data: MultiLabelDataModule, split: Split) -> Scores | None:
    """A split's logits; None if the trainer's limits leave it no batch."""
    task = ScoringTask(scorer)
    (trainer.validate if split == "val" else trainer.test)(task, datamodule=data, verbose=False)
    return task.scores
