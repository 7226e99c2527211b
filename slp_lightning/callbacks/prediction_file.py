"""Writing predictions as they come."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from slp_lightning.data.files import PredictionBatch
from slp_lightning.data.formats.predictions import PredictionWriter
from slp_lightning.finished import FinishedModel

# Batches are pooled up to this many scores, since tiny writes are slow and make a poor Parquet file.
_SCORES_PER_WRITE = 500_000
_ROWS_PER_WRITE = 8192


class PredictionFile(Callback):
    """Hands each batch's decisions to an open writer. Only rank 0 has one."""

    def __init__(self, model: FinishedModel, writer: PredictionWriter) -> None:
        self.model, self.writer = model, writer
        self.rows = 0
        self._logits: list[Tensor] = []
        self._ids: list[str] = []
        self._kept: dict[str, list[Any]] = {}

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        task: LightningModule,
        outputs: Tensor,
        batch: PredictionBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._logits.append(outputs.cpu())
        self._ids += batch.passengers.ids
        for name, values in batch.passengers.kept.items():
            self._kept.setdefault(name, []).extend(values)
        if len(self._ids) >= min(_ROWS_PER_WRITE, _SCORES_PER_WRITE // outputs.shape[1]):
            self._flush()

    def on_predict_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if self._ids:
            self._flush()

    def _flush(self) -> None:
        self.writer.write(self._ids, *self.model.decide(torch.cat(self._logits).numpy()), self._kept)
        self.rows += len(self._ids)
        self._logits, self._ids, self._kept = [], [], {}
