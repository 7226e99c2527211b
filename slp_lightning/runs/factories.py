"""Turning a parsed config into the objects that training takes."""

import logging

from lightning import seed_everything

from slp_lightning.data.module import MultiLabelDataModule, Splits
from slp_lightning.errors import InputError
from slp_lightning.inference.model import FinishedModel
from slp_lightning.models.heads import DirectHead
from slp_lightning.preprocessing.inputs import Kind
from slp_lightning.reranking.fitting import Reranking
from slp_lightning.runs.config import Config, layer
from slp_lightning.runs.parser import RunParser
from slp_lightning.tasks import MultiLabelTask
from slp_lightning.utils.logging import stage

log = logging.getLogger(__name__)

# The Trainer's options that also say where and how rows are scored, and what is logged.
_FOR_ANY_MODEL = (
    *("accelerator", "devices", "num_nodes", "strategy", "plugins", "deterministic", "default_root_dir"),
    *("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing", "limit_test_batches"),
)


def make_data(parser: RunParser) -> MultiLabelDataModule:
    """The DataModule of a fit, which knows the rows that the starting weights have seen."""
    return with_inherited_rows(parser.make("data"), parser.config.get("model.init_args.init_from"))


def with_inherited_rows(data: MultiLabelDataModule, init_from: str | None) -> MultiLabelDataModule:
    """Tell the DataModule which rows the model at `init_from` has seen, so that they stay in training."""
    if init_from:
        data.inherited_rows = FinishedModel.load(init_from).seen_rows
    return data


def read_splits(data: MultiLabelDataModule) -> Splits:
    """Read before the trainer starts other processes, so that a bad file is reported once, and at once."""
    data.prepare_data()
    with stage("Reading and splitting the rows"):
        train, val, test = data.splits.train, data.splits.val or (), data.splits.test or ()
    sizes = (f"{size:,}" for size in (len(train) + len(val), len(test), len(train.label_names)))
    log.info("Rows: %s to train and tune on, %s to test on. Labels: %s.", *sizes)
    return data.splits


def make_reranking(parser: RunParser, kind: Kind) -> Reranking | None:
    """The second stage, if the config has one. A config must have that or a network."""
    reranking = parser.make("rerank")
    reranking = Reranking() if reranking is True else reranking or None
    if reranking:
        reranking.check(kind, has_network=bool(parser.config.model))
    elif not parser.config.model:
        raise InputError("With no --model there is only the reranker to train. Set --rerank true.")
    return reranking


def network_options(config: Config) -> list[str]:
    """Those options of a flattened config that only the training of a network uses."""
    found = [f"--trainer.{key}" for key in config.get("trainer") or () if key not in _FOR_ANY_MODEL]
    found += [f"--selection.{key}" for key in config.get("selection") or ()]
    found += [f"--data.{key}" for key in ("sampler", "epoch_like") if key in config.get("data", {})]
    return found + [f"--{key}" for key in ("ensemble", "threshold_folds") if key in config]


def warn_about_training_options(parser: RunParser) -> None:
    """For a model with no network. A run's own config holds every default, and those are passed over."""

    def is_set(option: str) -> bool:
        key = option[2:].replace("data.", "data.init_args.")
        return bool(parser.config.get(key) != defaults.get(key))

    defaults = parser.parser.get_defaults()
    if idle := list(filter(is_set, network_options(parser.full_config()))):
        log.warning(
            "This model has no network, so %s has no effect. To train one, add a recipe such as "
            "--config configs/text_fast.yaml.",
            ", ".join(idle),
        )


def member_parsers(parser: RunParser) -> list[RunParser]:
    """The config of each network: the one, or those of an ensemble."""
    config = parser.full_config()
    if any("preset" in overrides for overrides in config["ensemble"]):
        raise InputError("An ensemble's members share one preset. In each, set the option under `model`.")
    return [
        RunParser("fit", layer([config, {"seed_everything": config["seed_everything"] + number}, overrides]))
        for number, overrides in enumerate(config["ensemble"])
    ] or [parser]


def make_task(parser: RunParser) -> MultiLabelTask:
    """A fresh task, not yet built, which starts from the same weights each time."""
    if (seed := parser.config.seed_everything) is not False:
        seed_everything(seed, workers=True, verbose=False)
    task: MultiLabelTask = parser.make("model")
    head = task.scorer.head
    is_labelwise = "LabelwiseAdamW" in str(parser.config.model.init_args.get("optimizer"))
    if is_labelwise and not (hasattr(head, "labelwise") or isinstance(head, DirectHead)):
        log.warning(
            "This recipe's optimiser and epochs are made for SparseLinearHead, and will train %s poorly. "
            "Use it with configs/text.yaml, or set --model.optimizer and --trainer.max_epochs.",
            type(head).__name__,
        )
    return task
