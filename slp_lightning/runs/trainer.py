"""A run's Trainer and loggers. It has one device, unless an option or a launcher says otherwise."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, DeviceStatsMonitor, LearningRateMonitor
from lightning.pytorch.callbacks import ProgressBar as AnyProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LSFEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from slp_lightning.callbacks.checkpointing import AtomicCheckpointIO
from slp_lightning.callbacks.distributed import PromptStop, SyncBatchNormOnGPUs
from slp_lightning.callbacks.logging import ProgressBar
from slp_lightning.errors import InputError
from slp_lightning.runs.config import as_list
from slp_lightning.runs.folder import RunFolder, claimed
from slp_lightning.runs.parser import RunParser
from slp_lightning.runs.wandb import make_safe
from slp_lightning.utils.devices import announce_device
from slp_lightning.utils.logging import launcher_rank

log = logging.getLogger(__name__)

# In Lightning's order: torchrun may itself have been started by SLURM.
_LAUNCHERS: dict[Any, str] = {
    TorchElasticEnvironment: "torchrun",
    SLURMEnvironment: "SLURM",
    LSFEnvironment: "LSF",
    MPIEnvironment: "MPI",
}
_UNSUPPORTED_PRECISIONS = ("16-true", "bf16-true", "64-true", "64", 64)
_NEED_A_LOGGER = (DeviceStatsMonitor, LearningRateMonitor)


def is_rank_zero() -> bool:
    """Whether this is the process that writes. It is known from the launcher, before the ranks meet."""
    return launcher_rank() == 0


@contextmanager
def run_folder(run_dir: str | Path | None, resuming: bool = False) -> Iterator[RunFolder]:
    """The claimed folder on rank 0. The other ranks write nothing, and get a name only."""
    if is_rank_zero():
        with claimed(run_dir, resuming) as folder:
            yield folder
    else:
        yield RunFolder(Path(run_dir or os.devnull))


def trainer_settings(parser: RunParser) -> dict[str, Any]:
    """The Trainer's arguments, checked as far as that does not depend on the machine."""
    settings: dict[str, Any] = dict(parser.make("trainer").items(nested=False))
    if settings["precision"] in _UNSUPPORTED_PRECISIONS:
        raise InputError(
            f"--trainer.precision {settings['precision']} would convert the weights and the loss's "
            "statistics, which must stay in float32. Use bf16-mixed, 16-mixed or 32-true."
        )
    return settings


def make_trainer(parser: RunParser, folder: RunFolder | None, callbacks: list[Callback]) -> Trainer:
    """The configured Trainer, with our callbacks after the user's. With no folder, nothing is logged."""
    settings = trainer_settings(parser)
    if settings["default_root_dir"] and folder:
        log.warning("--trainer.default_root_dir has no effect. --run_dir says where a run is written.")
    # Under SLURM, Lightning would load any hpc_ckpt_N.ckpt that another program has left in its root.
    if folder or SLURMEnvironment.detect():
        settings["default_root_dir"] = folder.logs if folder else os.devnull
    is_training = parser.command == "fit"
    if is_training and settings["precision"] is None and _has_fast_bfloat16(settings["accelerator"]):
        settings["precision"] = "bf16-mixed"
    settings["callbacks"] = [*as_list(settings["callbacks"]), *callbacks, PromptStop()]
    has_bar = any(isinstance(callback, AnyProgressBar) for callback in settings["callbacks"])
    if settings["enable_progress_bar"] is not False and not has_bar:
        settings["callbacks"].append(ProgressBar())
    settings["plugins"] = [*as_list(settings["plugins"]), AtomicCheckpointIO()]
    if settings["sync_batchnorm"]:
        settings["plugins"].append(SyncBatchNormOnGPUs())
    settings["enable_checkpointing"] = any(isinstance(one, Checkpoint) for one in settings["callbacks"])

    settings["logger"] = _loggers(settings["logger"], folder) or False
    if folder is None or not is_rank_zero():
        settings["callbacks"] = [one for one in settings["callbacks"] if not isinstance(one, _NEED_A_LOGGER)]
    try:
        trainer = _placed_trainer(settings)
    except InputError:
        raise
    except (MisconfigurationException, ValueError) as error:
        if SLURMEnvironment.detect() and "You requested gpu" in str(error):
            raise InputError(
                "Each SLURM task must see all the GPUs that the job uses on its machine, and this one sees "
                "fewer. Ask for one for each task with --gpus-per-node, not with --gpus-per-task."
            ) from error
        raise InputError(f"The --trainer options do not work here: {error}") from error
    if settings["use_distributed_sampler"] and trainer.world_size > 1:
        log.warning(
            "--trainer.use_distributed_sampler has no effect: each batch is shared out over the devices "
            "already. --data.sampler says how rows are drawn."
        )
    if folder or parser.command == "predict":
        _announce_hardware(trainer, folder)
    return trainer


def start_logging(trainer: Trainer, parser: RunParser, folder: RunFolder) -> None:
    """Give a Trainer that was made without a folder the loggers of the run in this one."""
    trainer.loggers = _loggers(parser.make("trainer").logger, folder)
    _announce_hardware(trainer, folder)
    for logger in trainer.loggers:
        logger.log_hyperparams(parser.full_config())


def _loggers(setting: Any, folder: RunFolder | None) -> list[Logger]:
    """The user's loggers, and a CSV log. Those that cannot start are left out."""
    if folder is None or setting is False or not is_rank_zero():
        return []
    loggers = [] if setting is True else as_list(setting)
    if not any(isinstance(logger, CSVLogger) for logger in loggers):
        loggers = [*loggers, CSVLogger(folder.logs, name=None, flush_logs_every_n_steps=1)]
    started = [make_safe(logger, folder) for logger in loggers]
    return [logger for logger in started if not isinstance(logger, DummyLogger)]


def _has_fast_bfloat16(accelerator: object) -> bool:
    on_gpu = accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available()
    return on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)


def _placed_trainer(settings: dict[str, Any]) -> Trainer:
    """A Trainer with these arguments, on the processes that were asked for and no others."""
    launcher = next((one for one in settings["plugins"] if isinstance(one, ClusterEnvironment)), None)
    if launcher is None and (launcher := _detected_launcher()):
        settings["plugins"].append(launcher)
    if isinstance(launcher, SLURMEnvironment):
        _settle_slurm(launcher)
    started = launcher.world_size() if launcher and type(launcher) in _LAUNCHERS else None
    if settings["devices"] == "auto":
        if started and settings["num_nodes"] == 1:
            settings["num_nodes"] = _machines(launcher, started)
        settings["devices"] = max((started or 1) // settings["num_nodes"], 1)

    trainer = Trainer(**settings)
    if isinstance(trainer.strategy.launcher, _MultiProcessingLauncher):
        raise InputError(
            "ddp_spawn, ddp_fork and ddp_notebook bring only the weights back from their processes, and the "
            "thresholds need the scores too. Use --trainer.strategy ddp; in a notebook, use one device, or "
            "run the command in a cell: !slp-lightning fit ..."
        )
    wanted = trainer.num_devices * trainer.num_nodes
    if started and started != wanted:
        raise InputError(
            f"{_LAUNCHERS[type(launcher)]} has started {started} process(es), but --trainer.devices and "
            f"--trainer.num_nodes ask for {trainer.num_devices} x {trainer.num_nodes}. Start one process for "
            "each device (with SLURM, --ntasks-per-node), or drop those options."
        )
    return trainer


def allow_for_late_ranks(trainer: Trainer) -> None:
    """Call this before the trainer may start the other ranks, which first repeat all that this one has done.

    That can take longer than the 30 minutes for which a rank waits by default.
    """
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and strategy._timeout and not torch.distributed.is_initialized():
        head_start = time.time() - psutil.Process().create_time()
        # They share the cores, so each may be slower than this one was alone.
        strategy._timeout += timedelta(seconds=head_start * trainer.num_devices)


def _announce_hardware(trainer: Trainer, folder: RunFolder | None) -> None:
    hardware = announce_device(trainer.strategy.root_device, trainer.world_size, trainer.precision)
    if folder and is_rank_zero():
        folder.update_record({"hardware": hardware})


def _detected_launcher() -> ClusterEnvironment | None:
    kind = next((kind for kind in _LAUNCHERS if kind.detect()), None)
    if kind is None and int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or 1) > 1:
        raise InputError("Under mpirun, the processes meet through mpi4py. Run: pip install mpi4py")
    try:
        return SLURMEnvironment(auto_requeue=False) if kind is SLURMEnvironment else kind and kind()
    except RuntimeError as error:
        raise InputError(str(error)) from error


def _settle_slurm(slurm: SLURMEnvironment) -> None:
    if slurm.auto_requeue:
        # Lightning would save in the middle of an epoch, and load that file in every later fit and test.
        log.warning("SLURMEnvironment's auto_requeue is not used. A requeued job goes on by --resume auto.")
        slurm.auto_requeue = False
    is_the_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if is_the_batch_script and slurm.world_size() > 1:
        raise InputError(
            f"The job has {slurm.world_size()} tasks, but this command would wait for the others for ever: "
            "it was started once. Put srun before it, or ask for one task with several --cpus-per-task."
        )


def _machines(launcher: ClusterEnvironment | None, started: int) -> int:
    if isinstance(launcher, SLURMEnvironment):
        return int(os.environ.get("SLURM_NNODES", 1))
    names = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    return started // int(next(filter(None, map(os.environ.get, names)), started))
