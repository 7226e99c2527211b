"""Telling people early when a run will take hours."""

import logging
import time
from collections.abc import Callable
from typing import Any

from lightning import Callback, Trainer

log = logging.getLogger(__name__)

_SECONDS_TO_WATCH = 20
_LONG_RUN_HOURS = 1.0
_FASTER = {
    "text": "configs/text_fast.yaml trains in minutes on a CPU.",
    "image": "configs/image_fast.yaml passes each image through the encoder only once.",
    "table": "configs/table.yaml, with no method file, is the fastest recipe for tables.",
}


class Forecast(Callback):
    """Times the first steps, and warns once if the whole run will be long."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._start: tuple[float, int] | None = None
        self._done = False

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, batch_idx: int) -> None:
        if self._done:
            return
        batches = trainer.current_epoch * int(trainer.num_training_batches) + batch_idx
        self._start = self._start or (self.clock(), batches)
        seconds, timed = self.clock() - self._start[0], batches - self._start[1]
        if seconds < _SECONDS_TO_WATCH or not timed:
            return
        self._done = True
        total = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
        hours = (total - batches) * seconds / timed / 3600
        if _LONG_RUN_HOURS <= hours < float("inf"):
            log.warning("On this hardware the run will take up to %.1f hours. %s", hours, _FASTER[task.kind])
