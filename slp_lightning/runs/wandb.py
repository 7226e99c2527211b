"""Loggers that cannot end a run; and one Weights & Biases run for each run folder, with never a prompt."""

import logging
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger

from slp_lightning.errors import survivable
from slp_lightning.runs.folder import RunFolder

log = logging.getLogger(__name__)

_WRITES = ("log_hyperparams", "log_metrics", "log_graph", "after_save_checkpoint", "save", "finalize")

# Where the user has not set them. Capturing the console would upload warnings, which can quote the user's
# rows. With no time limit, a lost network would hold the end of a run, and its GPUs, for ever.
_WANDB_SETTINGS = {"silent": True, "console": "off", "finish_timeout": 300, "finish_timeout_raises": True}
_OWN_PROJECT = "slp_lightning"


class SafeLogging:
    """Passes a logger's writes on until one fails. Then it warns once, and the run goes on without them."""

    def __init__(self, logger: Logger) -> None:
        self.logger, self.has_failed = logger, False

    def attempt(self, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.has_failed:
            with survivable(f"{type(self.logger).__name__} is off for the rest of this run, as it"):
                return action(*args, **kwargs)
        self.has_failed = True
        return None

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.attempt(getattr(type(self.logger), method), self.logger, *args, **kwargs)


def make_safe(logger: Logger, folder: RunFolder) -> Logger:
    """Start a logger, and keep its failures from ending the run. A `DummyLogger` if it cannot start.

    It stays the same object, so that a user's callback finds the logger that it expects.
    """
    safe = SafeLogging(logger)
    if isinstance(logger, WandbLogger):
        safe.attempt(_start_wandb, logger, folder)
    else:
        safe.attempt(getattr, logger, "experiment", None)
    for method in _WRITES:
        setattr(logger, method, partial(safe.call, method))
    if isinstance(logger, WandbLogger):
        logger.log_metrics = partial(safe.attempt, _log_curves, logger)  # type: ignore[method-assign]
    return DummyLogger() if safe.has_failed else logger


def _log_curves(logger: WandbLogger, metrics: dict[str, float], step: int | None = None) -> None:
    from slp_lightning.reports.wandb import curves_among  # Late, as it imports W&B.

    type(logger).log_metrics(logger, curves_among(metrics), step)


def _start_wandb(logger: WandbLogger, folder: RunFolder) -> None:
    """Start its run; offline if there is no key, or the server cannot be reached."""
    _name_run(logger._wandb_init, folder)
    online = _settle_mode(logger)
    try:
        run = logger.experiment
    except Exception as error:
        if not online:
            raise
        log.warning("W&B could not start (%s), so this run is logged offline.", error)
        _go_offline(logger._wandb_init)
        run, online = logger.experiment, False
    if online:
        log.info("W&B: %s", run.url)


def _name_run(start: dict[str, Any], folder: RunFolder) -> None:
    """Tie the arguments with which a logger will start its W&B run to our run's folder."""
    if earlier_id := folder.read_record().get("wandb_id"):
        # Offline too, where it tells `wandb sync` to add to the run's earlier part.
        start.update(resume="allow", resume_from=None, fork_from=None)
    elif not (start["id"] or os.environ.get("WANDB_RUN_ID")) and start["resume"] == "allow":
        start["resume"] = None  # Lightning's default. A new id has nothing to resume, and W&B may warn.
    # A sweep's agent gives each run its id through the environment.
    start["id"] = start["id"] or earlier_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:8]
    start["name"] = start["name"] or os.environ.get("WANDB_NAME") or folder.path.absolute().name
    if start["project"] == _OWN_PROJECT:
        start["project"] = os.environ.get("WANDB_PROJECT") or _OWN_PROJECT
    # Absolute, since W&B's own process stays in the folder that it was first started in.
    start["dir"] = str((folder.path if start["dir"] in (None, ".") else Path(start["dir"])).absolute())
    if not start.get("anonymous"):
        start.pop("anonymous", None)  # Lightning always passes it, and W&B warns that it is obsolete.
    folder.update_record({"wandb_id": start["id"]})


def _settle_mode(logger: WandbLogger) -> bool:
    """Follow W&B's own settings, but go offline rather than ask for a key. Returns whether it is online."""
    import wandb

    # `wandb.login(prompt=False)` would ask the server who the user is, and Colab's version lacks it.
    from wandb.sdk.lib.wbauth import read_netrc_auth

    start = logger._wandb_init
    # From W&B's settings files and variables, and from `wandb.login` in this process.
    users = wandb.setup().settings
    given = start.get("settings") or {}
    given = given if isinstance(given, dict) else {key: getattr(given, key) for key in given.model_fields_set}
    ours = {key: value for key, value in _WANDB_SETTINGS.items() if key not in users.model_fields_set}
    start["settings"] = ours | given

    def setting(name: str) -> Any:
        # W&B has read the variables only once, perhaps for an earlier run of this process.
        return given.get(name) or os.environ.get(f"WANDB_{name.upper()}") or getattr(users, name)

    mode = "offline" if logger._offline else start.get("mode") or setting("mode")
    if mode == "disabled":
        start["mode"] = mode
        return False
    if mode not in ("offline", "dryrun"):
        if setting("api_key") or setting("identity_token_file") or read_netrc_auth(host=setting("base_url")):
            return True
        log.warning("W&B has no API key, so this run is logged offline.")
    _go_offline(start)
    return False


def _go_offline(start: dict[str, Any]) -> None:
    start["mode"] = "offline"
    log.info("To upload it later: wandb login && wandb sync %s/wandb/offline-run-*", start["dir"])


@contextmanager
def closing_wandb(folder: RunFolder) -> Iterator[None]:
    """End the W&B run with ours. Lightning never does, and the next run in the process would join it."""
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        if "wandb_id" in folder.read_record() and (wandb := sys.modules.get("wandb")):
            sync_folder = wandb.run and Path(wandb.run.dir).parent
            with survivable("Closing the W&B run"):
                try:
                    wandb.finish(exit_code)
                except TimeoutError:
                    log.warning(
                        "W&B has not taken all of this run in time. To upload the rest: wandb sync %s",
                        sync_folder,
                    )
