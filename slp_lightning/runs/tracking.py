"""Weights & Biases: one W&B run for each run folder, and never a prompt."""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.loggers import Logger, WandbLogger
from requests.utils import get_netrc_auth

from slp_lightning.runs.folder import RunFolder

log = logging.getLogger(__name__)


def attach_wandb(logger: Logger, folder: RunFolder) -> Logger:
    """Point a W&B logger at the run's folder, and take it offline if there is no key. Others pass through."""
    if not isinstance(logger, WandbLogger):
        return logger
    # The logger has not started its run yet, and these are the arguments that it will start it with.
    start = logger._wandb_init
    start["id"] = start["id"] or folder.read_record().get("wandb_id") or uuid.uuid4().hex[:8]
    start["name"] = start["name"] or folder.path.absolute().name
    if start["dir"] == ".":
        start["dir"] = str(folder.path)
    folder.update_record({"wandb_id": start["id"]})

    mode = "offline" if logger._offline else start.get("mode") or os.environ.get("WANDB_MODE", "online")
    if mode == "online" and not _has_api_key():
        mode = start["mode"] = "offline"
        log.warning("W&B has no API key, so this run is logged offline.")
    if mode == "offline":
        start["resume"] = None
        log.info("To upload it later: wandb login && wandb sync %s/wandb/offline-run-*", start["dir"])
    return logger


def _has_api_key() -> bool:
    host = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    return any(map(os.environ.get, ["WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"])) or bool(
        get_netrc_auth(host)
    )


@contextmanager
def closing_wandb(folder: RunFolder) -> Iterator[None]:
    """End the W&B run with ours. Lightning never does, and the next run in the process would join it."""
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        if "wandb_id" in folder.read_record():
            import wandb

            wandb.finish(exit_code)
