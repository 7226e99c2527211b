"""`predict`: a finished model on new rows.

Torch is imported late, so that `--help` and an export do without it. Only a Trainer brings Lightning.
"""

from pathlib import Path
from typing import Any

from slp_lightning.errors import InputError
from slp_lightning.inference.batch import Labeller, is_folder
from slp_lightning.inference.spark import label_on_spark
from slp_lightning.runs.folder import RunResult
from slp_lightning.runtime.model import Model, is_export
from slp_lightning.runtime.predictor import BasePredictor
from slp_lightning.utils.class_paths import is_trusted
from slp_lightning.utils.files import guarding
from slp_lightning.utils.logging import stage


@guarding()
def predict(
    ckpt_path: str | Path,
    source: str,
    output: str | Path = "predictions.csv",
    *,
    trainer: Any = None,
    spark: str | None = None,
    **options: Any,
) -> RunResult:
    """Label new rows with a finished model, a chunk at a time.

    Args:
        trainer: A Trainer whose devices share each batch. By default one device does the work.
        spark: The master of a Spark cluster, whose executors share the files.
        options: Those of `Labeller`.
    """
    ckpt_path, files = Path(ckpt_path).expanduser(), {"predictions": Path(output).expanduser()}
    if spark:
        if not is_folder(output):
            raise InputError("With --spark, each input gets its own output. Give --output a folder: tags/")
        return RunResult(files=files, notes=label_on_spark(spark, ckpt_path, source, output, options))
    labeller = Labeller(load_predictor(ckpt_path, is_trusted.get(), "cpu" if trainer else None), **options)
    plan = labeller.plan(source, output)

    def label_rows(writes: bool = True) -> None:
        with stage("Labelling"):
            for target, sources in plan.items():
                labeller.label_files(sources, target, writes)

    if trainer is None:
        label_rows()
    else:
        _on_each_device(trainer, labeller, label_rows)
    is_first = trainer is None or trainer.is_global_zero
    return RunResult(files=files, notes=labeller.summary(source, output) if is_first else [])


def load_predictor(path: Path, trust_checkpoint: bool, device: Any = None) -> BasePredictor:
    """The model of an export, or of a checkpoint."""
    if is_export(path):
        return Model(path)
    from slp_lightning.inference.predictor import Predictor, default_device
    from slp_lightning.utils.devices import announce_device

    if device is None:
        announce_device(device := default_device())
    return Predictor.load(path, device, trust_checkpoint)


def _on_each_device(trainer: Any, labeller: Any, label_rows: Any) -> None:
    """Have the Trainer start its processes, move the model to each one's device, and label the rows."""
    import torch
    from lightning import LightningModule

    from slp_lightning.inference.predictor import DistributedPredictor, Predictor

    class OneStep(LightningModule):
        def predict_step(self, batch: int) -> None:
            predictor = DistributedPredictor if trainer.world_size > 1 else Predictor
            labeller.predictor = predictor(labeller.predictor.model, self.device)
            # Always float32, so that a model gives the same scores however it is run.
            with torch.autocast(self.device.type, enabled=False):
                label_rows(writes=not self.global_rank)

    if trainer.progress_bar_callback:
        trainer.callbacks.remove(trainer.progress_bar_callback)
    trainer.predict(OneStep(), range(1), return_predictions=False)
