"""`fit`, `validate` and `test`. Config files are found here, and LightningCLI parses the other options."""

import gc
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any, Literal

from slp_lightning.cli.output import show_run
from slp_lightning.errors import InputError
from slp_lightning.runs.config import find_config, layer, parse_value, read_yaml
from slp_lightning.utils.options import split_options, wants_help


def fit(
    *, config: Sequence[str] = (), ckpt_path: Path | None = None, help_all: bool = False, options: list[str]
) -> None:
    """Train a model, or resume a run.

    examples:
      slp-lightning fit --data.train tickets.csv --run_dir runs/tickets
      slp-lightning fit -c configs/text.yaml -c configs/methods/r_bce_slp_v.yaml --data.train tickets.csv
      slp-lightning fit --ckpt_path runs/tickets/last.ckpt

    common options:
      --data.train FILE         Labelled rows. With no --config, a recipe is chosen to suit them.
      --data.val FILE           Rows that choose the epoch and thresholds. Default: 10% of the rows.
      --data.test FILE          Rows for the final metrics. Default: 10% of the rows.
      --data.text_columns A,B   The columns that hold the text, if they are not found.
      --data.feature_columns C  Numbers, categories, dates and lists to read beside the text.
      --data.label_columns A    The column of labels, or a yes/no column for each.
      --data.group_column A     Rows with the same value here stay in one split.
      --data.time_column A      A column of dates. The latest rows validate and test.
      --run_dir DIR             Where to write. Default: a new folder under runs/.
      --time_budget 30m         Try slower models for this long, and keep what gains.
      --trainer.max_epochs N    How long to train.
      --trainer.devices N       How many GPUs to use. Default: one.

    --model.help TextTask and --data.help TextFiles describe one class, and --print_config shows every
    setting in force.

    Args:
        config: A recipe, a method or settings of your own. Later files go over earlier ones.
        ckpt_path: A run's last.ckpt, to resume it.
        help_all: List every option.
    """
    _help_or_check("fit", config, ["--help"] if help_all else options)
    given = split_options(options)
    if not (config or ckpt_path or any(option.name.startswith(("model", "data")) for option in given)):
        raise InputError(
            "`fit` needs rows to learn from. Name your file with --data.train FILE, or try "
            "--config configs/demo.yaml."
        )
    with _importing_lightning():
        from slp_lightning.runs.fit import fit

    # A preset is filled into the config files, so it is needed before they are parsed.
    presets = [option for option in given if option.name.startswith("preset.")]
    values = {option.name.removeprefix("preset."): parse_value(option.value) for option in presets}
    options = [word for option in given if option not in presets for word in option.words]
    show_run(fit(config, options, ckpt_path=ckpt_path, preset_options=values))


def evaluate(
    *,
    ckpt_path: Path | None = None,
    config: Sequence[str] = (),
    help_all: bool = False,
    command: str,
    options: list[str],
) -> None:
    """Evaluate a finished model on labelled rows.

    `validate` takes them from --data.val FILE, and `test` from --data.test FILE. With no file, they are that
    split of the model's own run. The metrics and the report go to --run_dir DIR, or a new folder under runs/.

    Args:
        ckpt_path: A run's best.ckpt.
        config: Files of settings for the data, the trainer and the report.
        help_all: List every option.
    """
    ckpt_path = finished_model(command, ckpt_path, config, ["--help"] if help_all else options)
    with _importing_lightning():
        from slp_lightning.runs.evaluate import evaluate_checkpoint

    split: Literal["val", "test"] = "test" if command == "test" else "val"
    show_run(evaluate_checkpoint(split, ckpt_path, config, options))


validate = test = evaluate


def finished_model(command: str, ckpt_path: Path | None, config: Sequence[str], options: list[str]) -> Path:
    """The checkpoint that the option or a config file names."""
    _help_or_check(command, config, options)
    if not (path := ckpt_path or layer(config).get("ckpt_path")):
        raise InputError(f"`{command}` needs a finished model: --ckpt_path DIR/best.ckpt")
    return Path(path).expanduser()


@contextmanager
def _importing_lightning() -> Iterator[None]:
    """Nearly halve the time of a new process's imports."""
    if "torchmetrics" in sys.modules:
        yield
        return
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # What imports make lives to the end, so the collector need not go through it, now or later.
    gc.disable()
    try:
        _import_part_of_torchmetrics()
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import_part_of_torchmetrics() -> None:
    """Its `__init__` imports torchvision and transformers. It runs only for a name that is not here."""

    def whole(name: str) -> Any:
        del package.__getattr__
        spec.loader.exec_module(package)
        return getattr(package, name)

    spec: Any = util.find_spec("torchmetrics")
    package: Any = sys.modules.setdefault(spec.name, util.module_from_spec(spec))
    package._logger, package.__version__ = logging.getLogger(spec.name), metadata.version(spec.name)
    try:
        import_module("torchmetrics.utilities")
        package.Metric = import_module("torchmetrics.metric").Metric
        package.MetricCollection = import_module("torchmetrics.collections").MetricCollection
        package.__getattr__ = whole
    except (ImportError, AttributeError):  # A release that is laid out differently is imported as usual.
        for name in [name for name in sys.modules if name.partition(".")[0] == spec.name]:
            del sys.modules[name]


def _help_or_check(command: str, config: Sequence[str], options: list[str]) -> None:
    """Show LightningCLI's help and exit, or else refuse a bad config file before the wait for torch."""
    if wants_help(options):
        from slp_lightning.runs.parser import RunParser

        RunParser(command, {}, options)
    for path in config:
        read_yaml(find_config(path))
