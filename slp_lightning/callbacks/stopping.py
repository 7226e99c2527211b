"""Ending all ranks promptly."""

import signal
import threading

from lightning import Callback, LightningModule, Trainer


class PromptStop(Callback):
    """Keeps the program's own SIGTERM handler, and takes the other ranks down when this one fails.

    Lightning's handler makes a collective call, which can hang a run that is told to stop. Nothing needs
    saving at that moment: the last whole epoch is on disk.
    """

    def __init__(self) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def _restore_handler(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)

    on_train_start = on_validation_start = on_test_start = on_predict_start = _restore_handler

    def on_exception(self, trainer: Trainer, task: LightningModule, exception: BaseException) -> None:
        for process in getattr(trainer.strategy.launcher, "procs", []):
            if hasattr(process, "kill"):
                process.kill()

    def __getstate__(self) -> dict[str, signal.Handlers]:
        # A spawned rank cannot be sent a function of the parent's.
        return {"_handler": signal.SIG_DFL}
