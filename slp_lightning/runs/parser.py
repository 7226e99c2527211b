"""From a layered config and command-line options to objects, through LightningCLI."""

import json
import re
import sys
import warnings
from argparse import SUPPRESS
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, ClassVar, Literal
from unittest.mock import patch

import yaml
from jsonargparse import Namespace, _typehints
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

# A class can be given by its short name only once it has been imported.
import slp_lightning.data.benchmarks
import slp_lightning.data.digits
import slp_lightning.data.files
import slp_lightning.evaluation.balanced_f1  # noqa: F401
from slp_lightning.callbacks.checkpointing import Selection
from slp_lightning.callbacks.slp import SLPCallback
from slp_lightning.data.formats import Rows
from slp_lightning.data.module import MultiLabelDataModule
from slp_lightning.data.samplers import Sampler
from slp_lightning.errors import InputError
from slp_lightning.evaluation.thresholds import ThresholdRule
from slp_lightning.losses import LossPart, MultiLabelLoss
from slp_lightning.models.encoders import Encoder
from slp_lightning.models.heads import Head
from slp_lightning.models.name_evidence import NameEvidence
from slp_lightning.reports.contents import ReportOptions
from slp_lightning.reranking.fitting import Reranking
from slp_lightning.reranking.sources import Source
from slp_lightning.runs.config import Config, class_name, flatten, nest, parse_value, preview
from slp_lightning.runtime.options import PredictOptions
from slp_lightning.tasks import MultiLabelTask, Schedule
from slp_lightning.utils.class_paths import import_class, is_trusted
from slp_lightning.utils.files import protect_inputs_of
from slp_lightning.utils.options import (
    PARSER_SETTINGS,
    Option,
    instantiating,
    parsing,
    split_options,
    wants_help,
)

_DATA_FILES = ("train", "val", "test", "extra", "labels", "predict")
_PATH_OPTIONS = {
    ("data",): (*_DATA_FILES, "root", "image_root", "label_aliases", "keep_splits_of"),
    ("model",): ("init_from",),
    ("model", "head"): ("label_vectors",),
    ("model", "name_evidence"): ("descriptions",),
}
_LOSS_PARTS = ("model.loss.base", "model.loss.weighting", "model.loss.perturbation")
# What a stored config may name. Not Lightning's loggers and callbacks: their arguments can call any function.
_PARTS = (
    *(MultiLabelDataModule, Sampler, MultiLabelTask, Encoder, Head, NameEvidence, MultiLabelLoss, LossPart),
    *(Optimizer, LRScheduler, Schedule, ThresholdRule, Reranking, Source, SLPCallback),
)


def _without_replaced_rule(config: Config, options: Sequence[str]) -> Config:
    """jsonargparse would hand one rule's arguments to the next, where the same names mean something else."""
    old, new = config.get("thresholds"), preview({}, options).get("thresholds") or {}
    is_replaced = isinstance(old, dict) and isinstance(new, dict) and "class_path" in new
    if is_replaced and class_name({"class_path": "PerLabel", **(old or {})}) != class_name(new):
        return {key: value for key, value in config.items() if key != "thresholds"}
    return config


def _respelt(option: Option) -> list[str]:
    """The two spellings that work in a file, and that jsonargparse does not take as an option."""
    if option.name in _LOSS_PARTS and option.value == "null":
        return ["--model.loss", json.dumps({"init_args": {option.name.rpartition(".")[2]: None}})]
    has_flat_class = "class_path" in option.value and "init_args" not in option.value
    if has_flat_class and isinstance(value := parse_value(option.value), dict | list):
        return [f"--{option.name}={json.dumps(nest(value), default=str)}"]
    return option.words


def _without_rows_in_memory(config: Config) -> tuple[Config, Config]:
    """The config without the DataFrames or `Rows` that stand in for its files, and those by option."""
    if not isinstance(data := config.get("data"), dict):
        return config, {}
    rows = {key: value for key, value in data.items() if hasattr(value, "columns") or isinstance(value, Rows)}
    return {**config, "data": data | dict.fromkeys(rows)}, rows


def _fit_options(
    ckpt_path: str | None = None,
    resume: Literal["auto"] | None = None,
    preset: dict = {},  # noqa: B006
    ensemble: list[dict] = [],  # noqa: B006
    threshold_folds: int = 0,
    rerank: bool | Reranking = False,
    time_budget: str | None = None,
    keep_rows: bool = False,
) -> None:
    """The options of `fit` that belong to no class.

    Args:
        ckpt_path: A run's last.ckpt, to resume it.
        resume: Go on if --run_dir holds this run, or start it.
        preset: Values for ${preset.NAME}. Set one with --preset.NAME.
        ensemble: Train one member with each set of overrides.
        threshold_folds: Train on the validation rows too, and fit the thresholds on this many folds.
        rerank: Add a second stage that shortlists labels and scores them again: true, or its options.
        time_budget: With auto.yaml: try slower additions for this long, such as 30m, and keep what gains.
        keep_rows: Let the model hold rare words, and its training rows' vectors, ids and paths.
    """


class _Parser(LightningArgumentParser):
    """Skips work that jsonargparse repeats at each level of nested classes."""

    def get_defaults(self, *args: Any, **options: Any) -> Namespace:
        if "_known_defaults" not in vars(self):
            self._known_defaults = super().get_defaults(*args, **options)
        return self._known_defaults.clone()

    def parse_object(self, obj: Any, namespace: Any = None, **options: Any) -> Any:
        return super().parse_object(obj, None if namespace == obj else namespace, **options)


class RunParser(LightningCLI):
    """LightningCLI's parser and seeding for one command. The run builds the trainer, once it has a folder."""

    _built: ClassVar[dict[tuple[str, bool], LightningArgumentParser]] = {}

    def __init__(self, command: str, config: Config, options: Sequence[str] = ()) -> None:
        self.command, self._for_help = command, wants_help(options)
        self.layered, self._in_memory = _without_rows_in_memory(_without_replaced_rule(config, options))
        with warnings.catch_warnings():
            # They concern jsonargparse 5, and that `args` is given beside `sys.argv`.
            warnings.filterwarnings("ignore", category=DeprecationWarning)
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            super().__init__(
                seed_everything_default=0,
                parser_kwargs={
                    "prog": f"slp-lightning {command}",
                    "usage": "%(prog)s [OPTIONS]",
                    "description": f"Every option of `{command}`.",
                    **PARSER_SETTINGS,
                },
                parser_class=_Parser,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                args=[word for option in split_options(options) for word in _respelt(option)],
                run=False,
            )

    def setup_parser(self, *args: Any) -> None:
        if (key := (self.command, self._for_help)) not in self._built:
            super().setup_parser(*args)
            self._built[key] = self.parser
        self.parser = copy(self._built[key])

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({"trainer.num_sanity_val_steps": 0, "trainer.enable_model_summary": False})
        parser.set_defaults({"trainer.sync_batchnorm": True, "trainer.use_distributed_sampler": False})
        parser.add_lightning_class_args(MultiLabelDataModule, "data", subclass_mode=True)
        if self.command == "fit":
            parser.add_lightning_class_args(MultiLabelTask, "model", subclass_mode=True, required=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self.command == "predict":
            # Accepted so that the config of a run can be given to `predict` as it is.
            parser.add_argument("--report", type=dict, help=SUPPRESS)
        else:
            parser.add_argument("--run_dir", type=str | None, help="Where to write. By default, under runs/.")
            parser.add_class_arguments(ReportOptions, "report")
        if self.command == "fit":
            parser.add_function_arguments(_fit_options, as_group=False)
            parser.add_class_arguments(Selection, "selection")
            parser.add_subclass_arguments(ThresholdRule, "thresholds", default={"class_path": "PerLabel"})
            return
        parser.add_argument("--ckpt_path", type=str | None, help="A run's best.ckpt.")
        if self.command == "predict":
            parser.add_argument("--output", type=str, default="predictions.csv", help="Where to write.")
            parser.add_class_arguments(PredictOptions, as_group=False, instantiate=False)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        with parsing(parser):
            layered = parser.parse_object(nest(self.layered), defaults=False, _skip_validation=True)
            self.config = parser.parse_args(args, namespace=layered)
        protect_inputs_of(self.config.as_dict())

    def instantiate_classes(self) -> None:
        """Put off: see `make`."""

    def make(self, key: str) -> Any:
        """Instantiate one top-level block of the config."""
        with instantiating(key):
            made = self.parser.instantiate(Namespace({key: self.config[key]}))[key]
        if key == "data":
            vars(made).update(self._in_memory)
        return made

    def full_config(self) -> Config:
        """Every setting, with absolute paths, and without what belongs to this call alone."""
        return deepcopy(self._full_config)

    @cached_property
    def _full_config(self) -> Config:
        with parsing(self.parser):
            text = self.parser.dump(self.config, skip_unset=False, skip_validation=True)
        config = flatten(yaml.safe_load(text))
        for names, keys in _PATH_OPTIONS.items():
            block = reduce(lambda outer, name: outer.get(name) or {}, names, config)
            for key in keys:
                if isinstance(path := block.get(key), str):
                    block[key] = str(Path(path).expanduser().absolute())
        of_this_call = ("run_dir", "ckpt_path", "resume", "time_budget")
        return {key: value for key, value in config.items() if key not in of_this_call}


@contextmanager
def parsing_stored_config(*own_settings: object) -> Iterator[None]:
    """Within the block, the parser imports only what `import_class` allows or the user's settings name.

    Only the parser knows which strings and files it takes for import paths, so its importer is guarded.
    """
    named, import_object = set(re.findall(r"[\w.]+", str(own_settings))), _typehints.import_object
    refusals: list[InputError] = []

    def guarded(path: Any, **options: Any) -> Any:
        module, _, name = str(path).rpartition(".")
        is_short_name = name in named and name[0].isupper() and module in sys.modules
        if not module or path in named or is_short_name or is_trusted.get():
            return import_object(path, **options)
        try:
            return import_class(path, *_PARTS)
        except InputError as error:
            # Kept, since the parser passes over it to the next type of a union.
            refusals.append(error)
            raise

    try:
        with patch.object(_typehints, "import_object", guarded):
            yield
    finally:
        if refusals:
            raise refusals[0]
